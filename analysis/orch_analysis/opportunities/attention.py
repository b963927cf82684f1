"""Attention runs as two products and a softmax, which write and read its whole matrix of scores."""

from math import prod

from orch_analysis.opportunities.base import (
    ATTENTION_SHARE,
    Opportunity,
    Proposal,
    Work,
    scaled,
    taking,
    time_ms,
)
from orch_analysis.reduce.digest import Operation, Shape

# Fused kernels take heads of up to this size.
_MAX_HEAD = 256
# They compute the scores again in backward: seven products for six.
_MORE_PRODUCTS = 7 / 6

_Scores = tuple[int, int, int]
"""A matrix of scores: its elements over all heads, and its two sides in order of size."""


def _scores(shape: Shape) -> _Scores:
    return prod(shape), min(shape[-2:], default=0), max(shape[-2:], default=0)


def _result(product: Operation) -> Shape:
    left, right = product.shapes
    return *left[:-1], right[-1]


def _propose(work: Work) -> Proposal | None:
    products = [
        o for o in work.operations if o.sort == "product" and o.flops and len(o.shapes) == 2
    ]
    made = {
        _scores(_result(o))
        for o in products
        if len(o.shapes[0]) > 2 and o.shapes[0][-1] <= _MAX_HEAD
    }
    used = {_scores(one.shapes[0]) for one in products}
    softmaxes = [one for one in work.operations if "softmax" in one.name and one.time_ns]
    found = made & used & {_scores(shape) for one in softmaxes for shape in one.shapes}

    def is_part(one: Operation) -> bool:
        tensors = (*one.shapes, _result(one)) if one in products else one.shapes
        return not found.isdisjoint(map(_scores, tensors))

    def fused(one: Operation) -> Operation:
        if not is_part(one):
            return one
        if one not in products:
            return scaled(one, 0)
        precision = one.precision or "fp32"
        time_ns = work.least_ns(
            taking(one, 0, bytes=0), precision, ATTENTION_SHARE / _MORE_PRODUCTS
        )
        return taking(one, time_ns, sort="attention", bytes=0, launches=one.launches / 3)

    if not found:
        return None
    parts = list(filter(is_part, work.operations))
    shape = next(s for one in softmaxes for s in one.shapes if _scores(s) in found)
    how = (
        'Load the model with `attn_implementation="sdpa"`, or call '
        if "transformers" in work.packages
        else "Replace the two products and the softmax with "
    )
    return Proposal(
        left=work.changed(fused),
        title="Attention runs as two products and a softmax.",
        evidence=[
            f"Work on its scores, of {list(shape)}, takes {time_ms(parts)}. A fused kernel never "
            f"stores them, and is taken to run at {ATTENTION_SHARE:.0%} of a product's rate."
        ],
        advice=f"{how}`F.scaled_dot_product_attention`. If that is in use, give it 4-D inputs "
        "of one type, and `is_causal=True` in place of a mask. Results change only by rounding.",
    )


ATTENTION = Opportunity("attention", _propose)
