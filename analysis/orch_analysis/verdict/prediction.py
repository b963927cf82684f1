"""From a saving in the profiled steps to the step time that the job would have unprofiled."""

from itertools import pairwise

import numpy as np

from orch_analysis.records import AgentRecord
from orch_analysis.verdict.comparison import Comparison

# A job's speed drifts, so only its latest steps say how fast it runs now.
RECENT_STEPS = 24
MIN_RECENT_STEPS = 3


def recent_steps(agent: AgentRecord) -> list[tuple[int, int]]:
    """The start and end of the last steps before any profiler ran."""
    if agent.lead_in_step is None:
        return []
    return [
        (start.time_ns, end.time_ns)
        for start, end in pairwise(agent.boundaries)
        if end.step == start.step + 1 and start.step < agent.lead_in_step
    ][-RECENT_STEPS:]


def unprofiled_step_ms(view: Comparison) -> float | None:
    means = []
    for digest in view.digests:
        steps = recent_steps(digest.agent) if digest.agent else []
        if len(steps) >= MIN_RECENT_STEPS:
            lengths = np.sort(np.diff(steps)[:, 0])
            # One stall, such as a checkpoint, is not the job's speed.
            means.append(np.minimum(lengths, lengths[-2]).mean() / 1e6)
    return float(np.median(means)) if means else None


def predicted_step_ms(view: Comparison, profiled_ms: float, saving_ms: float) -> float:
    """A trace alone does not tell what its profiler cost, so there that cost stays in."""
    now_ms = unprofiled_step_ms(view) or profiled_ms
    # The profiler's cost lies in the work that remains, and is no more than half of that.
    return max(now_ms - saving_ms, (profiled_ms - saving_ms) * min(now_ms / profiled_ms, 1) / 2)
