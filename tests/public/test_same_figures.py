"""On every GPU recording, the terminal, the report and the JSON agree, and each total adds up."""

import html
import io
import json
import re
from statistics import fmean, median
from types import SimpleNamespace

import msgspec
import pytest
from pytest import approx
from rich.console import Console

import orch
from orch.present.terminal import print_summary
from orch_analysis.wording import number
from tests.support.reports import OWN, SHARED, recording

OURS, THEIRS = ({path.parent.name for path in root.glob("*/session")} for root in (OWN, SHARED))
NAMES = [*sorted(OURS), *(pytest.param(n, marks=pytest.mark.slow) for n in sorted(THEIRS - OURS))]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


@pytest.fixture(scope="module", params=NAMES)
def shown(request, tmp_path_factory):
    path, out = tmp_path_factory.mktemp("report") / "report.html", io.StringIO()
    summary = orch.analyze(recording(request.param), report=path)
    print_summary(summary, Console(file=out, width=120), verbose=True)
    body, _, scripts = path.read_text().partition("<main>")[2].partition("</main>")
    return SimpleNamespace(
        json=json.loads(msgspec.json.encode(summary)),
        terminal=" ".join(out.getvalue().split()),
        markup=body,
        report=words(body),
        drawn=json.loads(re.search(r'id="data">(.*?)</script>', scripts)[1]),
    )


def test_the_headline_figures_are_the_same(shown):
    summary = shown.json
    step, own = number(summary["step_ms"]), number(summary["unprofiled_step_ms"])
    pairs = [
        (f"{step} ms a step while profiled and {own} ms", f"{own} ms {step} ms while profiled")
    ]
    if (pct := summary["gpu_busy_pct"]) is not None:
        pairs.append((f"GPU {pct:.0f}% busy", f"GPU busy {pct:.0f} %"))
    if (pct := (summary["flops"] or {}).get("peak_pct")) is not None:
        pairs.append((f"MFU {pct:.1f}%", f"MFU {pct:.1f} %"))
    used, total = (number(summary["gpu_headroom"][f"{k}_bytes"] / 1e9) for k in ("used", "total"))
    pairs.append((f"GPU memory {used} of {total} GB", f"GPU memory {used} GB of {total} GB"))

    for in_terminal, in_report in pairs:
        assert in_terminal in shown.terminal and in_report in shown.report


def test_each_finding_and_fix_has_the_same_price(shown):
    texts = []
    for one in shown.json["findings"]:
        texts += [one["title"], one["location"] or ""]
        if one["predicted_step_ms"] is not None:
            texts.append(f"{number(one['cost_ms'])} ms a step")
            texts.append(f"should take {number(one['predicted_step_ms'])} ms")
            texts.append(f"down from {number(shown.json['unprofiled_step_ms'])}.")
    for one in shown.json["opportunities"]:
        texts.append(f"{number(one['predicted_step_ms'])} ms {one['title']}")

    for text in texts:
        assert text in shown.terminal and text in shown.report


def test_the_tables_have_the_same_rows(shown):
    rows = []
    for rank in shown.json["ranks"]:
        if phases := rank["phases"]:
            rows.append([rank["step_ms"], *phases.values()])
        if gpu := rank["gpu"]:
            rows.append([gpu[f"{k}_us"] / 1000 for k in ("span", "compute", "non_compute", "idle")])
    for one in shown.json["kernels"][:8] + shown.json["operators"][:8]:
        rows.append([one["self_ms"]["median"], one["total_ms"]])

    for row in rows:
        text = " ".join(map(number, row))
        assert text in shown.terminal and text in shown.report


def test_a_mean_step_adds_up_to_the_step_that_is_named(shown):
    summary = shown.json
    if not summary["accounting"]:
        assert shown.drawn["breakdown"] is None and "A mean step of" not in shown.terminal
        return
    title, drawn, _ = shown.drawn["breakdown"]
    own_ms = summary["unprofiled_step_ms"]

    assert drawn == [share for share in summary["accounting"] if share["name"] != "profiling"]
    assert sum(share["ms"] for share in drawn) == approx(own_ms, abs=0.05)
    assert min(share["ms"] for share in summary["accounting"]) >= 0
    assert f"{number(own_ms)} ms" in title and title in shown.terminal
    for share in drawn:
        assert f"{share['name'].replace('_', ' ')} {number(share['ms'])}" in shown.terminal


def test_each_ranks_time_adds_up(shown):
    ranks = shown.json["ranks"]

    assert shown.json["step_ms"] == approx(median(rank["step_ms"] for rank in ranks), abs=0.01)
    for rank, drawn in zip(ranks, shown.drawn["steps"]["ranks"], strict=True):
        step_ms = approx(rank["step_ms"], abs=0.01)
        assert fmean(rank["step_times_ms"]) == step_ms and fmean(drawn["heat"][-1]) == step_ms
        assert sum(drawn["phases"]) == step_ms
        if phases := rank["phases"]:
            assert sum(phases.values()) == step_ms
            blocked_ms = fmean(rank["step_communication_ms"] or [0])
            assert blocked_ms == approx(phases["communication_ms"], abs=0.01)
            assert (rank["wait_ms"] or 0) <= phases["communication_ms"]
        if gpu := rank["gpu"]:
            parts_us = gpu["compute_us"] + gpu["non_compute_us"] + gpu["idle_us"]
            assert parts_us == approx(gpu["span_us"])
            assert sum(rank["gpu_idle"].values()) == approx(gpu["idle_us"], abs=0.01)


def test_no_part_is_larger_than_its_whole(shown):
    summary = shown.json
    own_ms, fixes = summary["unprofiled_step_ms"], summary["findings"] + summary["opportunities"]

    for one in (one for one in fixes if one["predicted_step_ms"] is not None):
        assert summary["best_step_ms"] <= one["predicted_step_ms"] <= own_ms
        assert own_ms - one["predicted_step_ms"] - 0.02 <= one["cost_ms"] <= own_ms
    if summary["flops"] and summary["flops"]["peak_pct"] is not None:
        assert summary["flops"]["peak_pct"] <= summary["gpu_busy_pct"] <= 100
    room = summary["gpu_headroom"]
    points = summary["history"]["points"] if summary["history"] else []
    between_steps = max((point["gpu_bytes"] or 0 for point in points), default=0)
    assert between_steps <= room["used_bytes"] <= room["total_bytes"]
    for flame in shown.drawn["flames"]:
        assert flame["samples"] and sum(box[2] for box in flame["boxes"] if box[0] == 1) <= 1.001
    above = {}
    for module in summary["modules"]:
        above[module["depth"]] = module["forward_ms"]
        if module["depth"]:
            above[module["depth"] - 1] -= module["forward_ms"]
            assert above[module["depth"] - 1] >= -0.02


def test_the_captures_steps_are_those_of_the_trace(shown):
    for rank in shown.json["ranks"]:
        if (during_ms := rank["overhead"]["step_ms_during"]) is not None:
            assert during_ms == approx(rank["step_ms"], rel=0.15)
