"""Matrix work runs in fp32, on a GPU that has tensor cores."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, no_lines
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.ledger.loss import Loss
from orch_analysis.opportunities.base import described
from orch_analysis.opportunities.precision import without_fp32
from orch_analysis.opportunities.stages import Stages


def _fp32(ledger: Ledger) -> Cells | None:
    before = Stages.of(ledger)
    after = before.after(without_fp32)
    return after.cells_since(before) if after else None


def _operators(ledger: Ledger, cells: Cells) -> Iterator[str]:
    if (after := Stages.of(ledger).after(without_fp32)) and after.proposal and after.operation:
        yield from after.proposal.evidence
        yield f"The costliest is {described(after.operation)}."


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    after = Stages.of(ledger).after(without_fp32) if ledger else None
    return f"{after.proposal.advice} {PRECISION.advice}" if after and after.proposal else None


PRECISION = Cause(
    name="precision",
    activity="fp32 matrix work",
    advice="On Ampere or later, `torch.set_float32_matmul_precision('high')` alone allows TF32.",
    advice_from=_advice,
    title="Matrix work runs in fp32, without tensor cores, which costs {share} of each step.",
    finders=[_fp32],
    evidence=_operators,
    lines=no_lines,
)
