"""Finds the period of steps that recur."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from orch_analysis.spans import Mask

RECENT_STRIKES = 32
# A period must fill this share of its slots. One that is set by the clock wanders a little.
_MIN_FILLED, _PERIOD_TOLERANCE = 0.6, 0.02


def period_of(steps: Sequence[int]) -> tuple[int, set[int]]:
    """Return the gap that most of these ascending steps keep, and the steps that keep it.

    If no gap fills enough of its slots, no step is returned.
    """

    def has_neighbour(some: Sequence[int], gaps: Sequence[int]) -> Mask:
        """Return, for each gap and each of those steps, whether another step lies that far on."""
        aims, slack = np.add.outer(gaps, some), (np.abs(gaps) * _PERIOD_TOLERANCE).astype(int)
        low, high = aims - slack[:, None], aims + slack[:, None]
        return np.asarray(np.searchsorted(steps, low) < np.searchsorted(steps, high, side="right"))

    recent = steps[-2 * RECENT_STRIKES :]
    gaps = {later - step for i, step in enumerate(recent) for later in recent[i + 1 : i + 5]}
    if not (periods := sorted(gaps - {1})):
        return 0, set()
    pairs = has_neighbour(recent, periods).sum(axis=1)
    # Every multiple of a period is one too, with nearly as many pairs.
    period = periods[int(np.argmax(pairs >= _MIN_FILLED * pairs.max()))]
    is_member = has_neighbour(steps, [k * period for k in (-2, -1, 1, 2)]).any(axis=0)
    members = np.array(steps)[is_member].tolist()
    latest = [step for step in members if step >= recent[0]]
    if not _MIN_FILLED <= (len(latest) - 1) * period / (latest[-1] - latest[0]) <= 1 / _MIN_FILLED:
        return 0, set()
    near = [b - a for a, b in pairwise(latest) if abs(b - a - period) <= period * _PERIOD_TOLERANCE]
    return round(median(near or [period])), set(members)
