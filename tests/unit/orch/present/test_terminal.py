import io

import pytest
from rich.console import Console

from orch.present.terminal import print_summary
from orch_analysis.merge import merge
from orch_analysis.schema import metrics
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import (
    OperatorSummary,
    Phases,
    RankSummary,
    SessionInfo,
    Spread,
    StackGroup,
    Summary,
)
from orch_analysis.wording import number, ranges
from tests.support.large_session import large_session

SLOW_LOADER = Finding(
    cause="data_loading",
    cost_ms=41,
    ranks=[700],
    location="data.py:52 in decode",
    predicted_step_ms=17.5,
    title="Rank 700 loads its data slowly.",
    evidence=["It spends 43 ms a step in the loader, and its peers 2 ms. " * 2],
    advice="Add loader workers.",
)


def printed(summary, width=80, verbose=True):
    out = io.StringIO()
    print_summary(summary, Console(file=out, width=width), verbose=verbose)
    return out.getvalue()


def timed(rank):
    phases = Phases(**dict.fromkeys(Phases.__struct_fields__, 12345.6))
    return RankSummary(rank=rank, steps=[5, 6], step_ms=58.2, wait_ms=3.0, phases=phases)


def operator(name):
    spread = Spread(min=1, median=2, max=3, outliers=list(range(0, 1024, 3)))
    return OperatorSummary(name=name, rank_count=2, count=9, total_ms=4, self_ms=spread)


def test_a_thousand_ranks_fit_one_screen_with_the_verdict_first():
    summary = Summary(
        findings=[SLOW_LOADER],
        ranks=[timed(rank) for rank in range(1024)],
        kernels=[operator("void at::native::" + "k" * 500)],
        phases={"forward_ms": Spread(min=1, median=2, max=3, outliers=[9])},
    )
    lines = printed(summary).splitlines()
    assert lines[:3] == [
        "Rank 700 loads its data slowly.",
        "   Where  data.py:52 in decode",
        "   Cost   41.0 ms a step. Fixed, a step should take 17.5 ms.",
    ]
    assert len(lines) < 30 and max(map(len, lines)) <= 80
    shown = [line.split()[0] for line in lines if "58.2" in line]
    assert {"0", "9", "700", "1023"} < set(shown) and len(shown) == 6


def test_a_narrow_terminal_cuts_names_but_never_figures():
    text = printed(Summary(ranks=[timed(0)], operators=[operator("k" * 500)]), width=30)
    assert text.count("12,346") == len(Phases.__struct_fields__)
    assert "k" * 11 in text and "k" * 13 not in text
    assert not any(line.endswith(" ") for line in text.splitlines())


def test_names_are_never_markup_or_escapes():
    name = "[red]x[/b] :smile: \x1b[2J\x9b\r\u202e"
    summary = Summary(
        session=SessionInfo(id="1", job=name, status="complete", url=name),
        findings=[Finding(cause="hang", cost_ms=None, ranks=[0], title=name, location=name)],
        stack_groups=[StackGroup(ranks=[0], stack=[name])],
        operators=[operator(name)],
        warnings=[name],
    )
    assert printed(summary).count(r"[red]x[/b] :smile: \x1b[2J\x9b\r\u202e") == 7


def test_step_times_alone_do_not_clear_a_job():
    ranks = [RankSummary(rank=rank, step_ms=5.0) for rank in (0, 1)]
    assert printed(Summary(ranks=ranks)).startswith("No finding, but without a torch trace")


def test_what_was_not_measured_is_not_shown_or_vouched_for():
    gone = [RankSummary(rank=rank, status="missing", reason="No answer.") for rank in (1, 2, 3)]
    text = printed(Summary(ranks=[RankSummary(rank=0, step_ms=5.0), *gone]))
    assert text.startswith("Nothing stands out in the ranks that were measured.\n1 of 4 ranks.")
    assert "- Ranks 1-3 (missing): No answer." in text
    assert "forward" not in text and "GPU" not in text


def test_a_hang_shows_the_smallest_groups_and_the_largest():
    groups = [StackGroup(ranks=[rank], stack=[f"f{rank}"]) for rank in range(20)]
    groups.append(StackGroup(ranks=list(range(20, 1024)), stack=["wait"] * 30, location="t.py:9"))
    text = printed(Summary(stack_groups=groups))
    assert "Rank 0\n   f0" in text and "Ranks 20-1023 at t.py:9" in text
    assert "22 more frames" in text and "15 more stacks" in text


def test_a_deep_stack_keeps_the_users_own_line():
    stack = [*["wait"] * 30, "t.py:9 in load", "t.py:20 in main"]
    text = printed(Summary(stack_groups=[StackGroup(ranks=[0], stack=stack, location=stack[30])]))
    assert "   wait\n   and 26 more frames\n   t.py:9 in load\n   t.py:20 in main" in text


def test_figures_and_ranges():
    assert [number(v) for v in (None, 0, 0.0123, 1.234, 58.24, 12345.6)] == (
        ["-", "0", "0.012", "1.23", "58.2", "12,346"]
    )
    assert ranges([8, 0, 1, 2, 3]) == "0-3, 8"
    assert ranges(range(0, 20, 2), limit=2) == "0, 2 +8 more"


def test_nodes_and_gpus_show_what_was_read_and_the_throttled_come_first():
    def gpu(rank, throttled_pct):
        readings = {"utilization_pct": metrics.MetricStats(97.0, 90, 100), "power_w": None}
        return metrics.GpuSummary(
            uuid=f"GPU-{rank}",
            name="NVIDIA H100 80GB HBM3",
            ranks=[rank],
            metrics=readings,
            energy_wh=None,
            throttled_pct=throttled_pct,
            unavailable={},
        )

    node = metrics.NodeSummary(
        node="node-a",
        cpu_count=8,
        duration_s=1,
        metrics={"cpu_pct": metrics.MetricStats(41.0, 1, 99)},
        gpus=[gpu(0, None), gpu(1, {"hw_slowdown": 80.0})],
        busiest=[],
    )
    cells = [line.split() for line in printed(Summary(nodes=[node])).splitlines()]
    assert ["node-a", "41.0"] in cells
    assert [row[-3:] for row in cells[-2:]] == [["1", "97.0", "80.0"], ["0", "97.0", "-"]]


@pytest.mark.parametrize("culprit", [None, 3])
def test_one_screen_has_the_verdict_its_limits_the_accounting_and_the_way_on(culprit):
    summary = merge(*large_session(8, culprit))
    summary.warnings = ["A limit."]
    summary.session = SessionInfo(id="1", job="train", status="complete", url="/store/1")

    text = printed(summary, verbose=False)

    assert len(text.splitlines()) <= 25
    order = [text.index(part) for part in ("A limit.", "useful work", "/store/1", "--verbose")]
    assert order == sorted(order)
    assert "Kernels" not in text and "Kernels" in printed(summary)


def test_with_nothing_traced_the_brief_answer_is_the_table_of_functions():
    functions = merge(*large_session(8, None)).python_functions

    assert "data.py in decode" in printed(Summary(python_functions=functions), verbose=False)
