"""From a saving in the profiled steps to the step time that the job would have unprofiled."""

import numpy as np

from orch_analysis.verdict.comparison import Comparison
from orch_analysis.verdict.replay import Replay

# Tracing slows operators by about this much at most, so a job that ran faster still than its
# profiled work allows was doing something else.
_TRACING_SLOWDOWN = 1.12


class Predictor:
    """A trace alone does not tell what its profiler cost, so there that cost stays in."""

    def __init__(self, view: Comparison, replay: Replay) -> None:
        self.profiled_ms = replay.step_ms(0 * view.time)
        self.unprofiled_ms = min(_unprofiled_ms(view, replay), self.profiled_ms)

    def step_ms(self, saving_ms: float) -> float:
        # The profiler's cost lies in the work that remains, and is no more than half of that.
        return max(self.unprofiled_ms - saving_ms, (self.profiled_ms - saving_ms) / 2)


def _unprofiled_ms(view: Comparison, replay: Replay) -> float:
    """The quicker stretches of the job's history, since orch's own start-up slows the latest."""
    histories = [digest.history_ms for digest in view.digests if digest.history_ms]
    if not histories:
        return np.inf
    count = min(map(len, histories))
    stretches = np.median([history[-count:] for history in histories], axis=0)
    least_ms = replay.step_ms(view.time - view.net) / _TRACING_SLOWDOWN
    alike = stretches[stretches >= least_ms]
    return float(np.quantile(alike, 0.25) if len(alike) else np.median(stretches[-3:]))
