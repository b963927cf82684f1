"""Verdicts on our own recordings of jobs on an H100."""

from pathlib import Path

import orch

RECORDINGS = Path(__file__).parents[3] / "recordings"


def test_a_trace_whose_kernels_have_no_times_judges_nothing():
    summary = orch.analyze(RECORDINGS / "kernels-without-times" / "session")

    assert (summary.findings, summary.checked) == ([], None)
    assert [(rank.status, "no kernel" in rank.reason) for rank in summary.ranks] == [
        ("partial", True)
    ]
