"""Measures a job's usual step."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from orch_analysis.spans import Floats

# A batch is long enough for work that comes every dozen steps or so to average out.
_BATCH_STEPS, _BATCHES = 24, 5


class Pace(NamedTuple):
    """The job's own step, from steps that no capture touched, without stalls and what recurs."""

    ms: float
    error_ms: float
    """The standard error of `ms`."""
    scatter_ms: float
    """The standard deviation of one step."""

    @classmethod
    def of(cls, blocks: Sequence[tuple[int, float]]) -> Self:
        """Return the pace of consecutive blocks, each a number of steps with their mean ms.

        It is the median of long batches' means, which holds what is frequent and not what is rare.
        """
        counts, means_ms = np.array(blocks, dtype=float).T
        batches = int(np.clip(counts.sum() // _BATCH_STEPS, 1, min(len(blocks), _BATCHES)))
        batches_ms = batch_means(counts, means_ms, batches)
        ms = float(np.median(batches_ms))
        scatter_ms = float(np.sqrt(np.mean(counts * (means_ms - ms) ** 2)))
        error_ms = float(batches_ms.std()) if batches > 1 else scatter_ms / counts.sum() ** 0.5
        return cls(ms, error_ms, scatter_ms)


def batch_means(counts: Floats, means_ms: Floats, batches: int) -> Floats:
    """Return the mean step of each of that many equal batches of consecutive blocks."""
    edges = np.linspace(0, counts.sum(), batches + 1)
    steps, totals_ms = (np.append(0, column.cumsum()) for column in (counts, counts * means_ms))
    return np.asarray(np.diff(np.interp(edges, steps, totals_ms)) / np.diff(edges))
