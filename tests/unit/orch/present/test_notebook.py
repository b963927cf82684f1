"""Results as a notebook shows them, and as Arrow tables."""

import copy
import pickle
import re
import subprocess
import sys
from html import escape

import pyarrow as pa
import pytest
from msgspec.structs import replace

import orch
from tests.support.results import KINDS, results

HOSTILE = "<img src=x onerror=alert(1)> [a](javascript:b) `<script>` | ![c](d) <http://e>\n\n<i>"


@pytest.fixture(scope="module")
def made():
    return results()


def verdict_of(result):
    result = getattr(result, "summary", result)
    return result.title if isinstance(result, orch.Comparison) else result.findings[0].title


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_prints_as_one_line_and_shows_its_verdict_as_html(made, kind):
    result = made[kind]

    assert len(repr(result)) < 300 and "\n" not in repr(result)
    assert kind == "session" or verdict_of(result)[:60] in repr(result)
    assert f"<h3>{escape(verdict_of(result), quote=False)}</h3>" in result._repr_html_()
    assert kind == "history" or "<table>" in result._repr_html_()


@pytest.mark.parametrize("kind", [orch.Summary, orch.JobHistory, orch.GpuMemory])
def test_an_empty_result_has_its_views_and_every_column(kind, made):
    full = next(one for one in made.values() if isinstance(one, kind))

    assert repr(kind()).startswith(f"<{kind.__name__}: No ") and "<h3>" in kind()._repr_html_()
    for name in full.table_names:
        assert kind().table(name) == full.table(name).slice(0, 0)


def test_a_users_text_stays_text(made):
    finding = orch.Finding(
        cause="python",
        cost_ms=1,
        ranks=[0],
        **dict.fromkeys(("title", "location", "advice", "role"), HOSTILE),
        evidence=[HOSTILE],
    )
    summary, comparison = copy.deepcopy(made["summary"]), copy.deepcopy(made["comparison"])
    summary.kernels[0].name = comparison.base.sources[0] = comparison.counts[0].name = HOSTILE
    with_findings = summary, replace(made["history"], job=HOSTILE), made["memory"]

    for result in comparison, *(replace(r, findings=[finding]) for r in with_findings):
        page = replace(result, warnings=[HOSTILE])._repr_html_()
        tags = set(re.findall(r"<(\w+)", page))
        assert "&lt;img" in page and not tags & {"img", "a", "script", "i"}
        assert "\n" not in repr(result)


def test_tables_hold_the_figures_with_their_types(made):
    summary = made["summary"]

    ranks = summary.table("ranks")
    assert ranks["phases.forward_ms"].to_pylist() == [summary.ranks[0].phases.forward_ms]
    assert ranks["stage"].type == pa.int64() and ranks["stage"].null_count == 1
    assert summary.table("phases")["name"].to_pylist() == list(summary.phases)
    assert summary.table("kernels")["self_ms.max"][0].as_py() == summary.kernels[0].self_ms.max
    assert made["history"].table("points")["time"][0].as_py() == made["history"].points[0].time
    assert made["session"].table("ranks")["rank"].to_pylist() == [0, 1]


def test_a_list_within_rows_is_a_table_that_says_whose_each_row_is(made):
    rank, node = made["memory"].ranks[0], made["summary"].nodes[0]

    assert made["memory"].table("ranks.parts").to_pylist() == [
        {"rank": rank.rank, "name": part.name, "bytes": part.bytes} for part in rank.parts
    ]
    readings = made["summary"].table("nodes.gpus.metrics").to_pylist()
    power = next(row for row in readings if row["name"] == "power_w")
    assert (power["node"], power["uuid"]) == (node.node, node.gpus[0].uuid)
    assert power["mean"] == node.gpus[0].metrics["power_w"].mean


@pytest.mark.parametrize("kind", KINDS)
def test_every_table_can_be_made_and_a_wrong_name_lists_them(made, kind):
    result = made[kind]

    assert all(result.table(name).num_columns > 1 for name in result.table_names)
    with pytest.raises(orch.InputError, match=f"Choose from: .*{result.table_names[-1]}"):
        result.table("nothing")


def test_a_result_that_is_unpickled_without_orch_still_prints(made):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"

    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(made["summary"])
    )

    assert printed.startswith(b"Summary(")
