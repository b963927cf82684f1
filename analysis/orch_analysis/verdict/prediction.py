"""From a saving in the profiled steps to the step time that the job would have unprofiled."""

from collections import defaultdict

import numpy as np

from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import WORK, Comparison, total
from orch_analysis.verdict.replay import Replay
from orch_analysis.verdict.tracing import MAX_PROFILER_SHARE, tracing_cost

# The quicker stretches of a history, since orch's own start-up slows the latest.
_HISTORY_QUANTILE = 0.1


class Predictor:
    """Samplers compete for cores, so the job's own speed lies between two replays: the steps less
    tracing's CPU time, and the same with no wait for a core. Its history says where between.

    A trace alone does not tell what its profiler cost, so there that cost stays in.
    """

    def __init__(self, view: Comparison, replay: Replay, faults: Floats) -> None:
        self._view, self._replay = view, replay
        self._tracing = tracing_cost(view, faults)
        crowded_ms = replay.step_ms(self._tracing)
        has_core_waits = bool((view.net < view.time).any())
        calm_ms = self.calm_ms(0 * view.time) if has_core_waits else crowded_ms
        self.unprofiled_ms = crowded_ms
        if len(history := view.history_ms):
            least_ms = calm_ms - MAX_PROFILER_SHARE * self.calm_ms(faults)
            self.unprofiled_ms = min(_usual_ms(history, least_ms), replay.step_ms(0 * view.time))
        self._crowding = 1.0
        if crowded_ms > calm_ms:
            self._crowding = float(np.interp(self.unprofiled_ms, [calm_ms, crowded_ms], [0, 1]))
        self._unexplained_ms = max(calm_ms - self.unprofiled_ms, 0)

    def calm_ms(self, removed: Floats, *, brisk: bool = False) -> float:
        """The step time less `removed`, were no rank ever kept from a core."""
        time, net = self._view.time, self._view.net
        kept = 1 - np.divide(removed, time, out=np.zeros_like(time), where=time > 0).clip(max=1)
        return self._replay.step_ms(time - net * kept + self._tracing, brisk=brisk)

    def replayed_ms(self, removed: Floats) -> float:
        step_ms = 0.0
        if self._crowding > 0:
            step_ms += self._crowding * self._replay.step_ms(removed + self._tracing)
        if self._crowding < 1:
            step_ms += (1 - self._crowding) * self.calm_ms(removed)
        return self._less_unexplained(step_ms)

    def uncontended_ms(self, removed: Floats) -> float:
        """gloo's threads need cores too, so a hog slows the transfers as well as the work."""
        return self._less_unexplained(self.calm_ms(removed, brisk=True))

    def bounded_ms(self, replayed_ms: float, removed: Floats) -> float:
        """A rank that stops sleeping may only take cores from its peers."""
        least_ms = _cpu_bound_ms(self._view, removed) * (1 - MAX_PROFILER_SHARE)
        least_ms *= min(self.unprofiled_ms / self._view.step_ms, 1)
        return min(max(replayed_ms, least_ms), self.unprofiled_ms)

    def _less_unexplained(self, step_ms: float) -> float:
        """The rest of the profiler's cost lies in the work that remains, and is at most half."""
        return max(step_ms - self._unexplained_ms, step_ms / 2)


def _usual_ms(history: Floats, least_ms: float) -> float:
    """A job that once ran faster than `least_ms` did not have the fault then."""
    alike = history[history >= least_ms]
    if not len(alike):
        return float(np.median(history[-3:]))
    # The fault may have begun within the oldest stretch.
    settled = alike[1:] if len(alike) > 2 else alike
    return float(np.quantile(settled, _HISTORY_QUANTILE, method="lower"))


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
