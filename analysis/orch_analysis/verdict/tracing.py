"""The CPU time that tracing adds to a rank's steps."""

from itertools import pairwise

import numpy as np

from orch_analysis.rank.digest import RankDigest
from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import WORK, Comparison, only, share_out

# Tracing and sampling can account for this share of the healthy work's time.
MAX_PROFILER_SHARE = 0.25
_MIN_UNTRACED_STEPS = 5


def tracing_cost(view: Comparison, faults: Floats) -> Floats:
    """By rank, step and phase. Step times cannot tell it where a slow loader sets the pace."""
    extra_ms = [
        np.median(traced_ms) - np.median(untraced_ms)
        for digest, traced_ms in zip(view.digests, view.cpu, strict=True)
        if len(untraced_ms := _untraced_cpu_ms(digest)) >= _MIN_UNTRACED_STEPS
    ]
    amount = np.full_like(view.cpu, np.nan_to_num(np.median(extra_ms or [0])))
    healthy_work = only(view.net - view.device - faults, WORK).clip(min=0)
    return share_out(amount, MAX_PROFILER_SHARE * healthy_work)


def _untraced_cpu_ms(digest: RankDigest) -> list[float]:
    """The agent reads CPU time for a few steps on either side of a capture."""
    agent = digest.agent
    if agent is None or agent.lead_in_step is None or agent.end_step is None:
        return []
    return [
        (end.cpu_ns - start.cpu_ns) / 1e6
        for start, end in pairwise(agent.boundaries)
        if start.cpu_ns and end.cpu_ns and not agent.lead_in_step <= start.step <= agent.end_step
    ]
