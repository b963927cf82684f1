"""A product has a size that the tensor cores' fast kernels cannot take."""

from math import ceil

from orch_analysis.opportunities.base import (
    Opportunity,
    Proposal,
    Work,
    described,
    odd_sizes,
    taking,
)
from orch_analysis.reduce.digest import Operation

# A size that is padded to a multiple of this fills whole tiles too.
_TILE = 64
# A product with a smaller side is slow for that reason, and a quicker one has found a fast kernel.
_LEAST_SIZE, _LEAST_SLOWDOWN = 2 * _TILE, 1.5


def _propose(work: Work) -> Proposal | None:
    def padded(one: Operation) -> Operation:
        if (
            one.sort != "product"
            or not one.precision
            or max(odd_sizes(one), default=0) < _LEAST_SIZE
        ):
            return one
        time_ns = work.least_ns(one, one.precision)
        return taking(
            one, time_ns if time_ns and one.time_ns >= _LEAST_SLOWDOWN * time_ns else None
        )

    slow = [one for one in work.operations if padded(one) is not one]
    if not slow:
        return None
    worst = max(slow, key=lambda one: one.time_ns)
    size, rate = max(odd_sizes(worst)), work.compute[worst.precision or "16-bit"]
    return Proposal(
        left=work.changed(padded),
        title=f"A matrix size of {size:,} misses the GPU's fast kernels.",
        evidence=[
            f"{described(worst)} runs at {worst.flops / worst.time_ns / 1e3:,.0f} TFLOP/s. "
            f"Padded, it is taken to run at {rate.described('TFLOP/s')}."
        ],
        advice=f"Pad that size from {size:,} to {ceil(size / _TILE) * _TILE:,}. For a "
        "vocabulary, the added tokens never occur, and a checkpoint's embedding must be resized.",
    )


ALIGNMENT = Opportunity("alignment", _propose)
