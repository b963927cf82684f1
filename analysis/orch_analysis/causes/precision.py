"""Matrix work runs in fp32, on a GPU that has tensor cores."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, in_kernels
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger, total
from orch_analysis.reduce.digest import KERNELS
from orch_analysis.spans import Floats
from orch_analysis.wording import ms

# An assumption, which the finding states: tensor cores often gain more, and small matrices less.
TENSOR_CORE_SPEEDUP = 2


def _fp32_ms(ledger: Ledger) -> Floats:
    found = ledger.pattern("fp32")
    return total(found[0] if found else 0 * ledger.time, KERNELS)


def _precision(ledger: Ledger) -> Cells | None:
    return in_kernels(ledger, _fp32_ms(ledger) * (1 - 1 / TENSOR_CORE_SPEEDUP))


def _fp32_time(ledger: Ledger, cells: Cells) -> Iterator[str]:
    yield (
        f"fp32 matrix kernels take {ms(_fp32_ms(ledger).mean())} of {ms(ledger.step_ms)}. "
        f"The cost assumes that tensor cores run them {TENSOR_CORE_SPEEDUP} times as fast."
    )


PRECISION = Cause(
    name="precision",
    activity="fp32 matrix work",
    advice="Use {precision}. On Ampere or later, `torch.set_float32_matmul_precision('high')` "
    "alone allows TF32.",
    title="Matrix work runs in fp32, and tensor cores could save about {share} of each step.",
    finders=[_precision],
    evidence=_fp32_time,
)
