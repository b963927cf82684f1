"""Gives a job's FLOP/s, its share of the GPU's peak, and its operators' places on a roofline."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from orch_analysis.peaks import Peaks, Precision, peaks_of
from orch_analysis.reduce.digest import Operation, Phase, RankDigest
from orch_analysis.schema.summary import Flops, OperatorFlops, Roofline, RooflinePoint
from orch_analysis.spans import Floats
from orch_analysis.wording import shapes

_MAX_RANKS = 32
_MAX_OPERATORS, _LEAST_UNCOUNTED_SHARE = 20, 0.01
# The share of a peak needs the precision of at least this share of the operations.
_LEAST_KNOWN_SHARE = 0.95
_MOST_UNCOUNTED = 0.5
_POINTWISE = ("pointwise", "batch_norm")


def flops_of(digests: Sequence[RankDigest], step_ms: float | None) -> Flops | None:
    """Return the mean rank's FLOP/s over a step of that length, if any rank's can be counted.

    The step's figure leaves out what activation checkpointing computes again.
    """
    traced = [digest for digest in digests if digest.has("work")]
    traced = traced[:: -(-len(traced) // _MAX_RANKS) or 1]
    # By operator: operations, seconds, the operations with a known peak, and their seconds at it.
    totals: dict[str, Floats] = defaultdict(lambda: np.zeros(4))
    needed, uncounted_ns = np.zeros(4), 0.0
    for digest in traced:
        peaks = peaks_of(digest.setup.get("GPU"))
        for row in digest.work:
            peak = (
                peaks.flops_per_s.get(precision) if (precision := _precision(row, peaks)) else None
            )
            ideal = (row.flops, row.flops / peak) if peak else (0, 0)
            totals[row.name] += (
                own := np.array([row.flops, row.time_ns / 1e9, *ideal]) / len(traced)
            )
            needed += own * (bool(row.flops) and not row.is_recomputed)
            is_opaque = row.sort not in (*_POINTWISE, "lookup") and row.phase != Phase.OPTIMIZER
            uncounted_ns += row.time_ns / len(traced) * (is_opaque and not row.flops)
    if not (needed[0] and step_ms):
        return None
    # Custom kernels may well hold products too.
    is_whole = uncounted_ns / 1e9 <= _MOST_UNCOUNTED * needed[1]
    least_s = _LEAST_UNCOUNTED_SHARE * sum(own[1] for own in totals.values())
    by_time = sorted(totals.items(), key=lambda item: -item[1][1])
    operators = [
        _operator(*item) for item in by_time if item[1][1] and (item[1][0] or item[1][1] >= least_s)
    ]
    return Flops(
        per_step=round(needed[0]),
        per_second=round(needed[0] / step_ms * 1000),
        peak_pct=_peak_pct(needed, step_ms / 1000) if is_whole else None,
        operators=operators[:_MAX_OPERATORS],
        roofline=_roofline(traced[0]),
    )


def _precision(row: Operation, peaks: Peaks) -> Precision | None:
    """Return its precision. Fused attention on floats uses tensor cores, if there are any."""
    is_float_attention = row.sort == "attention" and row.dtype == "float"
    return row.precision or (
        ("tf32" if "tf32" in peaks.flops_per_s else "fp32") if is_float_attention else None
    )


def _operator(name: str, totals: Floats) -> OperatorFlops:
    count, seconds = totals[:2].tolist()
    return OperatorFlops(
        name=name,
        ms=round(seconds * 1000, 3),
        per_step=round(count) or None,
        per_second=round(count / seconds) or None,
        peak_pct=_peak_pct(totals, seconds),
    )


def _peak_pct(totals: Floats, seconds: float) -> float | None:
    count, _, known, ideal_s = totals.tolist()
    return round(100 * ideal_s / seconds, 1) if known > _LEAST_KNOWN_SHARE * count else None


def _roofline(digest: RankDigest) -> Roofline | None:
    """Return the costliest operations, under the peak for the precision of most of their work."""
    peaks, work = peaks_of(digest.setup.get("GPU")), digest.work
    peak = peaks.flops_per_s.get(_precision(max(work, key=lambda row: row.flops), peaks) or "fp32")
    points = [
        RooflinePoint(
            name=f"{row.name} {shapes(row.shapes)}",
            ms=round(row.time_ns / 1e6, 3),
            per_byte=round(count / row.bytes, 3),
            per_second=round(count / row.time_ns * 1e9),
        )
        for row in work
        if row.shapes and row.bytes and row.time_ns and row.sort not in ("lookup", "other")
        # Pointwise work counts as one operation for each element.
        if (
            count := row.flops
            or row.calls * float(np.prod(row.shapes[0], dtype=float)) * (row.sort in _POINTWISE)
        )
    ]
    if not (peak and peaks.bytes_per_s and points):
        return None
    return Roofline(
        per_second=round(peak),
        bytes_per_second=round(peaks.bytes_per_s),
        points=points[:_MAX_OPERATORS],
    )
