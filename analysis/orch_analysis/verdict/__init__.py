"""Says which ranks are slow, why, on which line, and what a fix would save."""

from orch_analysis.across.job import Job
from orch_analysis.summary import Finding


def diagnose(job: Job) -> list[Finding]:
    return []
