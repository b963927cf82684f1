"""Gives the step time that a job would have, unprofiled, with some fixes applied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix
from orch_analysis.ledger.ledger import HOST_PARTS, Ledger, only, ratio, total
from orch_analysis.ledger.pace import Pace
from orch_analysis.reduce.digest import DEVICE_WORK, Part
from orch_analysis.replay.replay import Replay
from orch_analysis.replay.replicas import replayed_ranks

# Tracing added 2 to 6 us to each event on an H100's host. It is taken to add at most this much, and
# at most this share of a phase, on top of what a slower core explains.
_MOST_MS_AN_EVENT, _MOST_SHARE = 0.008, 0.8
# How much of that it is taken to have added, where the job's own steps do not say.
_USUAL_SHRINK = 0.35
# A replay within this share of a measured step differs by the window's edges, and fits it.
_MISFIT = 0.02
_HALVINGS = 5


class Prices:
    """Replays on the scale of the job's own steps.

    Profiling slows the host's work, and takes cores from the job. So waits for a core and the
    host's healthy work are shrunk until a replay takes as long as the job's own steps do. Files
    have no such steps, and there the profiler's cost stays in.
    """

    def __init__(
        self, ledger: Ledger, rare: Fix, uneven: Sequence[Cells], rest: Ledger, pace: Pace | None
    ) -> None:
        """`rare` is always fixed, as `pace` has none of it. `rest` lacks it, and `uneven` too."""
        self._ledger, self._rare = ledger, rare
        self._replay = Replay(ledger, replayed_ranks(ledger, uneven, rest))
        self.is_exact = self._replay.is_exact
        self._known: dict[frozenset[Cells], float] = {}
        self._core_share, self._healthy = ratio(rest.core, rest.time), rest.own
        host = only(rest.own, HOST_PARTS) * (1 - self._core_share)
        computing = host * ledger.computing[:, None, None]
        most = ledger.calls * _MOST_MS_AN_EVENT + computing * limits.CPU_TOLERANCE
        self._traced = np.minimum(most, computing * _MOST_SHARE)
        self._shrink, self._loader_ms = 0.0, np.zeros(len(ledger.digests))

        recorded_ms = self._replay.step_ms(Fix())
        # A replay that is not exact leaves out waits that could not be matched.
        left_out_ms = 0 if self.is_exact else max(ledger.step_ms - recorded_ms, 0)
        misfit = ledger.step_ms / max(recorded_ms + left_out_ms, 1e-9)
        self._scale = misfit / float(np.clip(misfit, 1 - _MISFIT, 1 + _MISFIT))
        self._unexplained_ms = ledger.step_ms - recorded_ms * self._scale
        self.profiled_ms = self._replayed_ms(Fix(), 0) if np.any(rare.removed) else ledger.step_ms
        self.passing: list[Cells] = []
        """The stalls that the window met, and that the job's usual step does not have."""
        if pace:
            self.passing = [c for c in uneven if c.baseline == "steps" and len(c.struck_steps) == 1]
            self._fit(pace, uneven)
        else:
            self._known[frozenset()] = self.profiled_ms
        self.usual_ms = self.step_ms(self.passing)

    def step_ms(self, fixed: Iterable[Cells]) -> float:
        if (key := frozenset(fixed)) not in self._known:
            fix = _together(key)
            self._known[key] = max(self._replayed_ms(fix, self._shrink), self._least_ms(fix, key))
        return self._known[key]

    def saving_ms(self, cells: Cells, fixed: Sequence[Cells] = ()) -> float:
        """Return what fixing `cells` saves once those in `fixed` have been fixed."""
        return max(self.step_ms(fixed) - self.step_ms([*fixed, cells]), 0)

    def gpu_work_ms(self, fix: Fix) -> float:
        """Return the work that a fix leaves for the busiest GPU, in a usual step."""
        left = (self._ledger.own - (fix + self._rare).removed).clip(min=0)
        return float(total(left, DEVICE_WORK).mean(axis=1).max())

    def _replayed_ms(self, fix: Fix, shrink: float) -> float:
        fix += self._rare
        left = (self._ledger.own - fix.removed).clip(min=0)
        called = ratio((self._healthy - fix.uncalled).clip(min=0), self._healthy)
        profiling = left * self._core_share + self._traced * called
        step_ms = self._replay.step_ms(fix + Fix(shrink * profiling), quiet=shrink)
        return step_ms * self._scale + self._unexplained_ms

    def _fit(self, pace: Pace, uneven: Sequence[Cells]) -> None:
        """Make a replay with no fix as long as the job's own step, unless that is out of date."""
        ledger, absent = self._ledger, _together(self.passing)
        least_ms = self._replayed_ms(absent, 1)
        by_chance_ms = limits.FREAK * pace.scatter_ms / len(ledger.steps) ** 0.5
        is_out_of_date = least_ms - pace.ms > limits.LARGE * pace.ms + by_chance_ms
        if is_out_of_date:
            # The job has slowed since, so its earlier steps can only be those of a healthy one.
            absent = _together(uneven)
        busiest_ms = ledger.loader_ms.max() * max(pace.ms / ledger.step_ms, 1)
        if is_paced_by_loader := not is_out_of_date and busiest_ms >= limits.SATURATED * pace.ms:
            self._loader_ms = ledger.loader_ms * pace.ms / ledger.loader_ms.max()
            # Such steps say nothing of the rest, so take the middle.
            self._shrink = 0.5
        else:
            self._shrink = _shrink_for(pace.ms, lambda shrink: self._replayed_ms(absent, shrink))
        if is_out_of_date:
            return
        fitted_ms = self._replayed_ms(absent, self._shrink)
        if fitted_ms > pace.ms:
            self._scale *= pace.ms / fitted_ms
            self._unexplained_ms *= pace.ms / fitted_ms
        elif not is_paced_by_loader:
            self._unexplained_ms += pace.ms - fitted_ms

    def _least_ms(self, fix: Fix, fixed: frozenset[Cells]) -> float:
        """Return the lowest step time that the loaders, the GPUs and the nodes' cores allow."""
        loader_ms = self._loader_ms.copy()
        for cells in fixed:
            loader_ms[cells.culprits & (Part.DATA_LOADING in cells.parts)] = 0
        if fixed <= set(self.passing):
            return float(loader_ms.max())
        least_ms = self.gpu_work_ms(fix) if self._ledger.on_gpu else self._cores_ms(fix)
        return max(float(loader_ms.max()), min(least_ms, self.usual_ms))

    def _cores_ms(self, fix: Fix) -> float:
        """Return the time that the busiest node's cores need for what a fix leaves."""
        ledger = self._ledger
        # Whether the time removed was computing or asleep shows in the CPU time left unexplained.
        removed = total(np.broadcast_to((fix + self._rare).removed, ledger.own.shape), HOST_PARTS)
        left_ms = total(ledger.own - ledger.core, HOST_PARTS) - removed
        saved_ms = np.nan_to_num(ledger.cpu - left_ms).clip(0, removed.clip(min=0))
        saved_ms += self._shrink * self._traced.sum(axis=2)
        demand_ms: dict[str | None, float] = defaultdict(float)
        for digest, own_ms in zip(ledger.digests, saved_ms.mean(axis=1).tolist(), strict=True):
            if digest.process and digest.process.cpu_pct:
                demand_ms[digest.node] += digest.process.cpu_pct / 100 * ledger.step_ms - own_ms
        nodes = ledger.job.nodes.values()
        return max((demand_ms[n.node] / n.cpu_count for n in nodes if n.cpu_count), default=0.0)


def _together(found: Iterable[Cells]) -> Fix:
    return sum((cells.fix for cells in found), Fix())


def _shrink_for(target_ms: float, step_ms: Callable[[float], float]) -> float:
    """Return the shrink, from 0 to 1, that is nearest to the usual one and gives that step.

    Where the GPU sets the pace, many give the same.
    """
    side = 1 if step_ms(_USUAL_SHRINK) > target_ms else -1
    misses, fits = _USUAL_SHRINK, float(side > 0)
    # The nearest that any shrink comes.
    goal_ms = max(side * target_ms, side * step_ms(fits)) + _MISFIT * target_ms / 2
    if side * step_ms(misses) <= goal_ms:
        return misses
    for _ in range(_HALVINGS):
        middle = (misses + fits) / 2
        misses, fits = (misses, middle) if side * step_ms(middle) <= goal_ms else (middle, fits)
    return fits
