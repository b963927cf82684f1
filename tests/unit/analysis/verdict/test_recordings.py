"""Verdicts on our own recordings of jobs on an H100."""

import json
from pathlib import Path

import pytest

import orch

RECORDINGS = Path(__file__).parents[3] / "recordings"


def test_a_trace_whose_kernels_have_no_times_judges_nothing():
    summary = orch.analyze(RECORDINGS / "kernels-without-times" / "session")

    assert (summary.findings, summary.checked) == ([], None)
    assert [(rank.status, "no kernel" in rank.reason) for rank in summary.ranks] == [
        ("partial", True)
    ]


@pytest.mark.parametrize("name", ["mlp-runs-ahead", "mlp-whole-step-graph"])
def test_a_host_that_queues_many_steps_and_then_waits_is_healthy(name):
    summary = orch.analyze(RECORDINGS / name / "session")

    measured_ms = json.loads((RECORDINGS / name / "measured.json").read_text())["step_ms"]
    assert summary.findings == []
    assert summary.unprofiled_step_ms == pytest.approx(measured_ms, rel=0.03)
    assert summary.history.lost_pct < 1


def test_tf32_is_an_opportunity_with_the_price_that_its_fix_had():
    summary = orch.analyze(RECORDINGS / "mlp-tf32" / "session")

    first = summary.opportunities[0]
    assert (summary.findings, first.cause) == ([], "precision")
    assert summary.unprofiled_step_ms - first.predicted_step_ms == pytest.approx(37 - 17, rel=0.3)
