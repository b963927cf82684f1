"""Activation checkpointing runs the forward pass again, on a GPU that has memory to spare."""

from orch_analysis.opportunities.base import Opportunity, Proposal, Work, scaled, time_ms
from orch_analysis.reduce.digest import Operation, Phase
from orch_analysis.wording import byte_size

# Fragments and the batches that are longer than the traced ones need the rest.
_USABLE_SHARE = 0.8
# The memory that an operator's results take, as a share of all that it moves. Most is freed again,
# so this is an upper bound.
_KEPT_SHARE = 0.4


def _propose(work: Work) -> Proposal | None:
    forward = {(o.name, o.shapes): o for o in work.operations if o.phase == Phase.FORWARD}
    again = [
        one for one in work.operations if one.is_recomputed and (one.name, one.shapes) in forward
    ]
    # A pipeline holds several micro-batches at once, so all of a step's are counted.
    needed_bytes = _KEPT_SHARE * sum(one.bytes for one in again)
    if not (needed_bytes and work.free_bytes):
        return None
    share = min(_USABLE_SHARE * work.free_bytes / needed_bytes, 1)

    def once(one: Operation) -> Operation:
        if one not in again:
            return one
        return scaled(one, 1 - share * min(forward[one.name, one.shapes].calls / one.calls, 1))

    is_hugging_face = "transformers" in work.packages
    off = (
        "Call `model.gradient_checkpointing_disable()`, or set `gradient_checkpointing=False`"
        if is_hugging_face
        else "Call the layers directly, and not through `torch.utils.checkpoint`"
    )
    some = f"Stop checkpointing {share:.0%} of the layers that have it"
    return Proposal(
        left=work.changed(once),
        title="Activation checkpointing repeats the forward pass, with memory to spare.",
        evidence=[f"The repeated operators take {time_ms(again)}."],
        advice=f"{off if share == 1 else some}. That needs up to {byte_size(share * needed_bytes)} "
        f"more memory, and {byte_size(work.free_bytes)} are free.",
    )


RECOMPUTATION = Opportunity("recomputation", _propose)
