"""Test: whether an excess stands out from its own scatter from step to step."""

from statistics import NormalDist

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.spans import Floats, Mask

MIN_SAMPLES = 3
_LONGEST_PERIOD = 8
# The other ranks' scatter counts for at most this many steps of a rank's own.
_BORROWED_STEPS = 8


def threshold(tests: int) -> float:
    """Return the score that the largest of this many tests passes by chance only rarely."""
    return -NormalDist().inv_cdf(limits.FALSE_ALARM_RATE / tests)


def scores(excess: Floats, healthy: Mask | None = None) -> Floats:
    """Return, for each rank, how many standard deviations its mean excess is above zero.

    This is Student's test over steps. A fault that strikes every few steps is steady over blocks
    of that many, so each block length is tried. A short trace says little about a rank's scatter,
    so that of the `healthy` ranks is pooled with it.
    """
    ranks, steps = excess.shape
    best = np.zeros(ranks)
    for period in range(1, min(steps // MIN_SAMPLES, _LONGEST_PERIOD) + 1):
        count = steps // period
        blocks = capped(excess[:, : count * period].reshape(ranks, count, period).mean(axis=2))
        variance, freedom = blocks.var(axis=1, ddof=1), count - 1
        if healthy is not None and healthy.sum() > MIN_SAMPLES:
            pooled = excess[healthy].var(axis=1, ddof=1).mean() / period
            variance = (variance * freedom + pooled * _BORROWED_STEPS) / (freedom + _BORROWED_STEPS)
            freedom += _BORROWED_STEPS
        t = blocks.mean(axis=1).clip(min=0) / np.sqrt(variance / count + 1e-18)
        # Wallace's approximation turns Student's t into a normal deviate.
        best = np.maximum(best, np.sqrt((freedom - 0.5) * np.log1p(t**2 / freedom)))
    return best


def capped(by_step: Floats) -> Floats:
    """Sort the values and lower the largest to the next, so that no one step decides."""
    ordered = np.sort(by_step, axis=-1)
    if ordered.shape[-1] > 1:
        ordered[..., -1] = ordered[..., -2]
    return ordered


def scatter(values: Floats) -> float:
    """Return a standard deviation that outliers do not inflate."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))
