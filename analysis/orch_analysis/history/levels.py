"""Divides a run's usual step time into levels, and finds where it changed, at once or gradually."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from orch_analysis.history.run import RunHistory
from orch_analysis.ledger import limits
from orch_analysis.spans import Floats, Mask

# What a further level must take off the chi-square: a difference of five standard errors.
_LEVEL_PENALTY = 25
_RAMP_PENALTY = 10
_RAMP_KNOTS = 32
# However many steps are averaged, a job's speed wanders by at least this share.
_LEAST_WANDER = 0.01
# A level shorter than this is no baseline, and no present either.
_MIN_LEVEL_S = 1
_SETTLED_S = 30
# A change of this size begins the present.
_NEW_LEVEL = 0.05
# A comparison drops the steps before a change only once this many have followed it, or in a short
# run this share of all. Fewer would say less about the job than those that they replace.
_STEADY_STEPS, _STEADY_SHARE = 30, 0.25
_MAD_TO_SIGMA = 1.48


class Level(NamedTuple):
    first_step: int
    end_step: int
    ms: float

    @property
    def steps(self) -> int:
        return self.end_step - self.first_step

    @property
    def duration_s(self) -> float:
        return self.steps * self.ms / 1000

    @property
    def is_lasting(self) -> bool:
        return self.steps >= limits.MIN_STEPS and self.duration_s >= _MIN_LEVEL_S


class Shift(NamedTuple):
    step: int
    """The first step that was affected."""
    before: Level
    after: Level
    is_gradual: bool = False

    @property
    def ms(self) -> float:
        return self.after.ms - self.before.ms


class Levels:
    """Leaves out warm-up, long steps, and the steps that orch's captures touched."""

    def __init__(self, run: RunHistory) -> None:
        rows = [(s.first_step, s.steps, s.duration_ns - s.excess_ns) for s in run.segments]
        first, steps, usual_ns = np.array(rows, dtype=float).T
        self.is_undisturbed = run.is_undisturbed(first, first + steps)
        kept = self.is_undisturbed & (first >= limits.WARM_UP_STEPS) & (usual_ns > 0)
        self._first, self._steps = first[kept], steps[kept]
        self._ms = usual_ns[kept] / self._steps / 1e6
        self.shifts: list[Shift] = []
        self.present_ms: float | None = None
        self.noise = 0.0
        """The standard deviation of one step, as a share of it."""
        if not kept.any():
            return
        self._values = np.log(self._ms)
        self._weights = self._precisions()
        edges = self._edges()
        self.shifts = list(self._shifts(edges))
        # The end of a drift is not the mean of its last level.
        ends = [self._level(0, edges[1]), *(change.after for change in self.shifts)]
        self.present_ms = next(
            (e for e in reversed(ends) if e.steps >= limits.MIN_STEPS), ends[-1]
        ).ms

    def standing(self) -> Iterator[Shift]:
        """Yield what remains of each rise that has not been undone."""
        counted_ms = 0.0
        for at, change in enumerate(self.shifts):
            before, after = change.before, change.after
            if self.present_ms is None or after.ms <= before.ms:
                counted_ms = min(counted_ms, after.ms) if after.is_lasting else counted_ms
                continue
            earlier, later = self._first < change.step, self._first >= after.first_step
            if not (self._is_enough(earlier) and self._is_enough(self._first >= change.step - 1)):
                continue
            was_ms = max(before.ms, counted_ms)
            if self._ends_a_dip(change, earlier):
                was_ms = max(was_ms, self._median_ms(earlier))
            is_ms = min(after.ms, self.present_ms, *self._later_levels_ms(at))
            if not change.is_gradual:
                is_ms = min(is_ms, self._median_ms(later))
            if is_ms > was_ms:
                counted_ms = is_ms
                baseline = self._baseline(at)._replace(ms=was_ms)
                yield change._replace(before=baseline, after=after._replace(ms=is_ms))

    def present_step(self, tolerance: float) -> int:
        """Return the step since which the job has had its present speed.

        A level that is within `tolerance` of the one before it counts only once it has stood.
        """
        levels = self._levels()
        starts = [
            level.first_step
            for earlier, level in pairwise(one for one in levels if one.is_lasting)
            if abs(level.ms / earlier.ms - 1)
            >= max(_NEW_LEVEL, tolerance * (level.duration_s < limits.LASTING_S))
        ]
        # Without two lasting levels, what came before the only one is warm-up.
        return max(starts, default=next((one.first_step for one in levels if one.is_lasting), 0))

    def steady_step(self) -> int:
        """Return the step from which a comparison judges the job.

        Unlike `present_step`, it keeps the steps before a brief or slight change, since such
        wandering is the noise that a comparison must allow for.
        """
        levels, least_steps = self._levels(), _STEADY_SHARE * self._steps.sum()

        def has_stood(level: Level) -> bool:
            return level.steps >= _STEADY_STEPS and level.duration_s >= limits.LASTING_S

        def is_new(earlier: Level, level: Level) -> bool:
            least = _NEW_LEVEL if has_stood(level) else limits.CPU_TOLERANCE
            return abs(level.ms / earlier.ms - 1) >= least

        # A drift's levels are only its two ends, so it is never brief.
        drifted = [shift.after for shift in self.shifts if shift.is_gradual]
        steady = [
            level
            for level in levels
            if has_stood(level)
            or (level.is_lasting and (level.steps >= least_steps or level in drifted))
        ]
        # What came before the first steady level is warm-up, if it is unlike that level.
        warm_up = [
            (one, steady[0]) for one in levels if steady and one.end_step <= steady[0].first_step
        ]
        pairs = [*warm_up, *pairwise(steady)]
        return max((level.first_step for one, level in pairs if is_new(one, level)), default=0)

    def _levels(self) -> list[Level]:
        return [shift.before for shift in self.shifts[:1]] + [s.after for s in self.shifts]

    def _ends_a_dip(self, rise: Shift, earlier: Mask) -> bool:
        """Return whether the level before a rise was too brief to be the job's speed."""
        if rise.is_gradual or rise.before.duration_s >= _SETTLED_S:
            return False
        is_back = rise.after.ms <= (1 + limits.LARGE) * self._median_ms(earlier)
        so_far_s = (self._steps * self._ms)[earlier].sum() / 1000
        return is_back or rise.before.duration_s < min(limits.LASTING_S, so_far_s / 4)

    def _later_levels_ms(self, at: int) -> Iterator[float]:
        """Yield the levels that lasted long enough to have undone a rise, whatever came next."""
        rise = self.shifts[at]
        for later in self.shifts[at + 1 :]:
            stood_s = (later.step - rise.step) * rise.after.ms / 1000
            if later.after.duration_s >= min(_SETTLED_S, stood_s / 2):
                yield later.after.ms

    def _baseline(self, at: int) -> Level:
        """Return the level before a rise. A brief one has few samples, so it is widened."""
        rise = self.shifts[at]
        level = rise.before
        for earlier in reversed(self.shifts[:at]):
            is_alike = abs(earlier.before.ms - level.ms) < (rise.after.ms - level.ms) / 4
            if level.duration_s >= _SETTLED_S or not is_alike:
                break
            level = level._replace(first_step=earlier.before.first_step)
        return level

    def _is_enough(self, rows: Mask) -> bool:
        duration_s = (self._steps * self._ms)[rows].sum() / 1000
        return bool(self._steps[rows].sum() >= limits.MIN_STEPS and duration_s >= _MIN_LEVEL_S)

    def _median_ms(self, rows: Mask) -> float:
        weights = self._steps[rows]
        return float(np.quantile(self._ms[rows], 0.5, weights=weights, method="inverted_cdf"))

    def _precisions(self) -> Floats:
        """Return one over each segment's variance, which has a part that averaging removes."""
        if len(self._ms) < 3:
            return np.zeros(len(self._ms)) + 1e-9
        gaps = np.abs(np.diff(self._values))
        spreads = np.sqrt(1 / self._steps[1:] + 1 / self._steps[:-1])
        fine, coarse = spreads >= np.median(spreads), spreads <= np.quantile(spreads, 1 / 3)
        self.noise = per_step = _MAD_TO_SIGMA * np.median((gaps / spreads)[fine])
        expected = (per_step * np.median(spreads[coarse])) ** 2
        wander = max((_MAD_TO_SIGMA * np.median(gaps[coarse])) ** 2 - expected, 0) / 2
        return np.asarray(1 / (per_step**2 / self._steps + max(wander, _LEAST_WANDER**2)))

    def _edges(self) -> list[int]:
        """Return the division into levels that has the least chi-square, with its penalties."""
        values = self._values - self._values.mean()
        w, wy, wyy = (np.append(0, np.cumsum(self._weights * values**power)) for power in range(3))
        least, starts = np.zeros(len(w)), [0]
        for end in range(1, len(w)):
            misfits = wyy[end] - wyy[:end] - (wy[end] - wy[:end]) ** 2 / (w[end] - w[:end])
            starts.append(int((least[:end] + misfits).argmin()))
            least[end] = least[starts[-1]] + misfits[starts[-1]] + _LEVEL_PENALTY
        edges = [len(w) - 1]
        while edges[0]:
            edges.insert(0, starts[edges[0]])
        return edges

    def _shifts(self, edges: list[int]) -> Iterator[Shift]:
        """Yield the changes between levels. Several in one direction may be one drift."""
        levels = list(pairwise(edges))

        def rises(pair: tuple[tuple[int, int], ...]) -> bool:
            return self._level(*pair[1]).ms > self._level(*pair[0]).ms

        for _, group in groupby(pairwise(levels), rises):
            pairs = list(group)
            first, *middle, last = [pairs[0][0], *(later for _, later in pairs)]
            # A lone segment between two levels is one that the change fell in.
            stairs = [first, *(level for level in middle if level[1] - level[0] > 1), last]
            if drift := self._drift([first, *middle, last], len(stairs) - 1):
                yield drift
            else:
                yield from (self._sudden(before, after) for before, after in pairwise(stairs))

    def _sudden(self, before: tuple[int, int], after: tuple[int, int]) -> Shift:
        """Place the change inside the segments around it, by how far their means have moved."""
        old, new = self._level(*before), self._level(*after)
        near = slice(before[1] - 1, after[0] + 1)
        moved = ((self._ms[near] - old.ms) / (new.ms - old.ms)).clip(0, 1)
        step = self._first[after[0]] + self._steps[after[0]] - (self._steps[near] * moved).sum()
        return Shift(round(step), old, new)

    def _drift(self, levels: list[tuple[int, int]], changes: int) -> Shift | None:
        """Return one gradual change, if a straight ramp fits better than the sudden ones do."""
        start, end = levels[0][0], levels[-1][1]
        if end - start < 2 * limits.MIN_STEPS:
            return None
        ms, weights = self._ms[start:end], (self._weights / self._ms**2)[start:end]
        stairs = np.concatenate([np.full(b - a, self._level(a, b).ms) for a, b in levels])
        middles = (self._first + self._steps / 2)[start:end]
        knots = np.unique(np.quantile(middles, np.linspace(0, 1, _RAMP_KNOTS)))
        knots = np.union1d(knots, np.linspace(middles[0], middles[-1], _RAMP_KNOTS))
        low, high = (knots[side][:, None] for side in np.triu_indices(len(knots), 1))
        ramps = ((middles - low) / (high - low)).clip(0, 1)
        shares = weights / weights.sum()
        centred, mean_ms = ramps - (ramps @ shares)[:, None], ms @ shares
        rises_ms = centred @ (shares * ms) / np.maximum(centred**2 @ shares, 1e-12)
        misfits = (ms - mean_ms - rises_ms[:, None] * centred) ** 2 @ weights
        best = int(misfits.argmin())
        allowed = (ms - stairs) ** 2 @ weights + _LEVEL_PENALTY * (changes - 1) - _RAMP_PENALTY
        if (
            misfits[best] > allowed
            or ((ramps[best] > 0) & (ramps[best] < 1)).sum() < limits.MIN_STEPS
        ):
            return None
        whole, began, ended = self._level(start, end), round(low[best, 0]), round(high[best, 0])
        was_ms = float(mean_ms - rises_ms[best] * (ramps[best] @ shares))
        # The levels reach a quarter of the way in, so that a drift from the start has both.
        margin = (ended - began) // 4
        return Shift(
            began,
            Level(whole.first_step, began + margin, was_ms),
            Level(ended - margin, whole.end_step, was_ms + float(rises_ms[best])),
            is_gradual=True,
        )

    def _level(self, start: int, end: int) -> Level:
        mean_ms = np.average(self._ms[start:end], weights=self._weights[start:end])
        end_step = self._first[end - 1] + self._steps[end - 1]
        return Level(int(self._first[start]), int(end_step), float(mean_ms))
