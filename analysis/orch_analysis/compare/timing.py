"""Puts an interval on the change in step time.

Neighbouring steps are alike, so a run's error comes from the means of long batches of them. And two
runs of one program differ by more than any number of steps shows, so that is allowed for too.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np

from orch_analysis.compare.runs import Blocks
from orch_analysis.ledger.pace import batch_means

RUN_TO_RUN = 0.01
CORE_TO_CORE = 0.05
"""The standard deviation that runs are taken to have, and what a host that computes adds."""

_BATCHES = 8
_MAX_CORRELATION = 0.6
# With fewer steps than this, each is taken to be off by at least this share.
_FEW_STEPS, _STEP_TO_STEP = 3, 0.1
_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """One run's step time. The variances are of its logarithm."""

    ms: float
    steps: int
    variance: float
    freedom: int
    between_runs: float


class Interval(NamedTuple):
    """The logarithm of the candidate's step time over the base's."""

    change: float
    half_width: float
    least_half_width: float
    """What would remain however many steps the runs had."""

    def pct(self, widths: int = 0) -> float:
        return round(100 * math.expm1(self.change + widths * self.half_width), 2)


def estimate(blocks: Blocks, computing: float) -> Estimate:
    counts, means_ms = np.array(blocks, dtype=float).T
    steps, batches = int(counts.sum()), min(len(blocks), _BATCHES)
    mean_ms = float(counts @ means_ms / steps)
    errors = batch_means(counts, means_ms, batches) / mean_ms - 1
    squares = float(errors @ errors)
    correlation = np.clip(errors[1:] @ errors[:-1] / (squares or 1), 0, _MAX_CORRELATION).item()
    of_mean = squares / max(batches - 1, 1) / batches * (1 + correlation) / (1 - correlation)
    freedom = batches - 1
    if batches < _FEW_STEPS:
        of_mean, freedom = max(of_mean, _STEP_TO_STEP**2 / batches), _BATCHES - 1
    return Estimate(mean_ms, steps, of_mean, freedom, (RUN_TO_RUN + CORE_TO_CORE * computing) ** 2)


def interval(base: Sequence[Estimate], candidate: Sequence[Estimate]) -> Interval:
    sides = base, candidate
    within = [(run.variance / len(side) ** 2, run.freedom) for side in sides for run in side]
    of_steps = sum(part for part, _ in within)
    # Welch's degrees of freedom.
    freedom = of_steps**2 / (sum(part**2 / count for part, count in within) or 1)
    least = _Z * math.sqrt(sum(run.between_runs / len(side) ** 2 for side in sides for run in side))
    # Several runs show how much they really differ, which counts if it is more.
    if count := len(base) + len(candidate) - 2:
        logs = [[math.log(run.ms) for run in side] for side in sides if len(side) > 1]
        pooled = sum(variance(side) * (len(side) - 1) for side in logs) / count
        seen = _student(count) * math.sqrt(pooled * (1 / len(base) + 1 / len(candidate)))
    else:
        seen = 0
    assumed = math.hypot(least, _student(freedom) * math.sqrt(of_steps))
    change = math.log(mean_ms(candidate) / mean_ms(base))
    return Interval(change, max(assumed, seen), max(least, seen))


def mean_ms(side: Sequence[Estimate]) -> float:
    return fmean(run.ms for run in side)


def _student(freedom: float) -> float:
    """Return Student's two-sided 95% point, by Wallace's approximation."""
    freedom = max(freedom, 2)
    return math.sqrt(freedom * math.expm1(_Z**2 / (freedom - 0.5)))
