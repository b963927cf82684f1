"""`orch history` as a terminal shows it."""

import io

import pytest
from msgspec.structs import asdict
from rich.console import Console

from orch.present.history import print_history
from orch_analysis.schema.history import JobHistory
from tests.support import simulated_run as sim


def printed(steps, width=72, encoding="utf-8", job="train", **options):
    account = sim.SimulatedRun(noise=0.001, **options).advance(steps).account()
    history = JobHistory(**asdict(account.past.history()), job=job, findings=account.findings())
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    print_history(history, Console(file=file, width=width))
    file.seek(0)
    return file.read()


def test_the_chart_shows_a_change_and_a_stall_where_they_happened():
    stall = sim.between(150, 151, sim.LOAD, 12_000, [1])
    lines = printed(600, extra=sim.together(stall, sim.between(300, 999, sim.UPLOAD, 100, [0])))
    lines = lines.splitlines()

    first = lines.index("Usual step time") + 1
    top, *_, bottom, marks = (line[12:] for line in lines[first : first + 7])
    assert lines[first].split()[0].startswith("200.")
    assert top.index("█") == pytest.approx(30, abs=3)
    assert set(bottom[1:]) == {"█"}
    assert (marks.index("!"), marks.index("^")) == pytest.approx((15, 30), abs=1)
    assert "Steps have been 100% slower since step 30" in lines[0]
    assert any(line.endswith("step 150: 12.0 s lost (data loading)") for line in lines)
    assert "Host memory, the most on any rank" in lines
    assert max(map(len, lines)) <= 72


def test_a_healthy_run_claims_only_what_a_history_can_show():
    text = " ".join(printed(300).split())

    assert text.startswith("No lasting slowdown, costly stall or leak")
    assert "What is slow in every step needs `orch profile`." in text


def test_a_run_that_is_warming_up_gets_no_verdict():
    assert printed(3).startswith("No verdict")


def test_a_narrow_ascii_terminal_gets_a_chart_and_names_stay_text():
    text = printed(300, width=15, encoding="ascii", job="\x1b[2J[red]")

    assert "#" * 9 in text
    assert r"\x1b[2J[red]" in text
