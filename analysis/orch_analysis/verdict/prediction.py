"""From a saving in the profiled steps to the step time that the job would have unprofiled."""

from collections import defaultdict

import numpy as np

from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import WORK, Comparison, total
from orch_analysis.verdict.replay import Replay

# Tracing and sampling can account for this share of the healthy work's time. A job that once ran
# faster still did not have the fault then.
_MAX_PROFILER_SHARE = 0.25


class Predictor:
    """Samplers compete for cores, so the job's own speed lies between two replays: the steps as
    recorded, and the same steps with no wait for a core. Its history says where between.

    A trace alone does not tell what its profiler cost, so there that cost stays in.
    """

    def __init__(self, view: Comparison, replay: Replay, faults: Floats) -> None:
        self._view, self._replay = view, replay
        nothing = 0 * view.time
        profiled_ms = replay.step_ms(nothing)
        has_core_waits = bool((view.net < view.time).any())
        calm_ms = self.calm_ms(nothing) if has_core_waits else profiled_ms
        self.unprofiled_ms = profiled_ms
        if len(history := view.history_ms):
            # The quicker stretches, since orch's own start-up slows the latest.
            alike = history[history >= calm_ms - _MAX_PROFILER_SHARE * self.calm_ms(faults)]
            usual_ms = np.quantile(alike, 0.25) if len(alike) else np.median(history[-3:])
            self.unprofiled_ms = min(float(usual_ms), profiled_ms)
        self._crowding = 1.0
        if profiled_ms > calm_ms:
            self._crowding = max(self.unprofiled_ms - calm_ms, 0) / (profiled_ms - calm_ms)
        self._tracing_ms = max(calm_ms - self.unprofiled_ms, 0)

    def calm_ms(self, removed: Floats) -> float:
        """The step time less `removed`, were no rank ever kept from a core."""
        time, net = self._view.time, self._view.net
        kept = 1 - np.divide(removed, time, out=np.zeros_like(time), where=time > 0).clip(max=1)
        return self._replay.step_ms(time - net * kept)

    def replayed_ms(self, removed: Floats) -> float:
        step_ms = self._crowding * self._replay.step_ms(removed) if self._crowding else 0.0
        if self._crowding < 1:
            step_ms += (1 - self._crowding) * self.calm_ms(removed)
        # Tracing's cost lies in the work that remains, and is no more than half of that.
        return max(step_ms - self._tracing_ms, step_ms / 2)

    def bounded_ms(self, replayed_ms: float, removed: Floats) -> float:
        """A rank that stops sleeping may only take cores from its peers."""
        least_ms = _cpu_bound_ms(self._view, removed) * (1 - _MAX_PROFILER_SHARE)
        return min(max(replayed_ms, least_ms), self.unprofiled_ms)


def _cpu_bound_ms(view: Comparison, removed: Floats) -> float:
    """No node can step faster than its cores get through its ranks' work."""
    # Whether the time removed was computing or asleep shows in the CPU time left unexplained.
    left_ms = np.maximum(total(view.net - removed, WORK), 0)
    saved_ms = np.nan_to_num(view.cpu - left_ms).clip(0, removed.sum(axis=2)).mean(axis=1)
    demand_ms: dict[str | None, float] = defaultdict(float)
    for digest, own_ms in zip(view.digests, saved_ms.tolist(), strict=True):
        if digest.process and digest.process.cpu_pct:
            demand_ms[digest.node] += digest.process.cpu_pct / 100 * view.step_ms - own_ms
    nodes = view.job.nodes.values()
    return max((demand_ms[n.node] / n.cpu_count for n in nodes if n.cpu_count), default=0.0)
