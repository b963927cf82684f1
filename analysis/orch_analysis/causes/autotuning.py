"""cuDNN or Triton times its algorithms again for each new shape."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, everywhere, in_pattern, no_lines
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import WORK, Ledger, only, ratio, share_out
from orch_analysis.ledger.loss import Loss


def _triton(ledger: Ledger) -> Cells | None:
    """Find the time in Triton's autotuner. A trace does not mark it, so it is from samples."""
    lost_ms = ledger.hinted_ms("autotuning")
    if not lost_ms.any():
        return None
    excess = share_out(lost_ms, only(ledger.time, WORK))
    cells = everywhere(ledger, WORK, excess, ledger.own * ratio(excess, ledger.time), "no_sync")
    cells.struck &= lost_ms > 0
    cells.is_proven = False
    return cells


def _tuner(ledger: Ledger, cells: Cells) -> Iterator[str]:
    if cells.pattern:
        yield "Convolutions keep timing their algorithms, as cuDNN does for each new input shape."
    else:
        yield "Stack samples show Triton's autotuner at work, as it is for each new key."


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if loss.cells and loss.cells.pattern:
        return "Set `torch.backends.cudnn.benchmark = False`, or pad inputs to a few fixed shapes."
    return None


AUTOTUNING = Cause(
    name="autotuning",
    activity="tuning kernels for new shapes",
    advice="Pad inputs to a few fixed shapes, or take the sizes that vary out of the `key` of "
    "`triton.autotune`.",
    advice_from=_advice,
    finders=[in_pattern("tuning", "no_sync", "no_frees"), _triton],
    evidence=_tuner,
    lines=no_lines,
    resource="host",
)
