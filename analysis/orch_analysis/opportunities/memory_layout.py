"""Convolutions run on tensor cores, which need the channels last, and the data has them first."""

from orch_analysis.opportunities.base import Opportunity, Proposal, Work, taking
from orch_analysis.reduce.digest import Operation
from orch_analysis.wording import ms

# With the channels last, batch norms reach about this share of the rate of pointwise kernels.
_NORM_SHARE = 0.6
# A few changes of layout are needed either way, as for a first layer with three channels.
_LEAST_TRANSPOSING = 0.05


def _propose(work: Work) -> Proposal | None:
    convolutions = [
        one for one in work.operations if one.sort == "convolution" or one.transposing_ns
    ]
    whole_ns = sum(one.time_ns for one in convolutions)
    transposing_ns = sum(one.transposing_ns for one in convolutions)
    first_ns = sum(
        o.time_ns for o in convolutions if o.is_channels_first and o.precision == "16-bit"
    )
    if transposing_ns <= _LEAST_TRANSPOSING * whole_ns and first_ns <= whole_ns / 2:
        return None
    # fp32 convolutions lose by the change.
    if sum(one.time_ns for one in convolutions if one.precision == "fp32") > whole_ns / 2:
        return None

    def last(one: Operation) -> Operation:
        if one.sort == "batch_norm":
            return taking(one, work.moving_ns(one, one.bytes / _NORM_SHARE))
        return taking(one, one.time_ns - one.transposing_ns, transposing_ns=0)

    evidence = [f"Convolutions spend {ms(transposing_ns / 1e6)} on changing their tensors' layout."]
    if any(one.sort == "batch_norm" and one.bytes for one in work.operations):
        evidence.append(
            f"Batch norms are taken to reach {_NORM_SHARE:.0%} of pointwise kernels' rate."
        )
    return Proposal(
        left=work.changed(last),
        title="Convolutions get their data with the channels first.",
        evidence=evidence,
        advice="Convert the model and its inputs with `.to(memory_format=torch.channels_last)`, or "
        "`channels_last_3d` for volumes. Results change only by rounding.",
    )


MEMORY_LAYOUT = Opportunity("memory_layout", _propose)
