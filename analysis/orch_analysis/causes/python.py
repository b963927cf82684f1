"""The job's own code takes long, outside the model."""

import numpy as np

from orch_analysis.causes.base import Cause, everywhere
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger, only, ratio, share_out, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import Part
from orch_analysis.window.significance import capped

LOOP_MS = 8.0
"""What a healthy training loop may spend on each step outside the model."""

_BY_HINT = {
    "logging": "Take logging and metrics off the training thread, or run them less often{logging}.",
    "network": "That line talks to another service. Do that on another thread, or less often.",
    "subprocess": "That line starts a process. Do not wait for it, or start it less often.",
    "waiting": "That line waits for another thread or process. Speed that up, or let it run ahead.",
    "files": "That line reads, writes or encodes data. Do that in the background, or less often.",
}


def _script(ledger: Ledger) -> Cells | None:
    """Find interpreter time outside the model. Operators there may well be the model's own."""
    interpreting = (total(ledger.net, [Part.PYTHON]) - ledger.operator_ms).clip(min=0)
    least_ms = LOOP_MS + limits.LARGE * ledger.step_ms
    if ledger.sampling_error_ms or np.median(capped(interpreting).mean(axis=1)) < least_ms:
        return None
    excess = share_out(interpreting, only(ledger.time, [Part.PYTHON]))
    removed = ledger.own * ratio(excess, ledger.time)
    return everywhere(ledger, [Part.PYTHON], excess, removed)


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if loss.line is None:
        return None
    if loss.line.hint in _BY_HINT:
        return _BY_HINT[loss.line.hint]
    # Only without a GPU, on which a thread that waits spins.
    if ledger and loss.cells and not ledger.on_gpu and not np.isnan(ledger.cpu).any():
        culprits = loss.cells.culprits
        if ledger.cpu[culprits].mean() < loss.cells.excess[culprits].sum(axis=2).mean() / 2:
            return "That line sleeps or waits for I/O. Do that on another thread, or less often."
    return "Make that line quicker, run it less often, or take it off the training thread."


PYTHON = Cause(
    name="python",
    activity="code outside the model",
    advice="No line is known. `orch flame` shows what runs between the model's calls, if the "
    "stacks were sampled.",
    advice_from=_advice,
    finders=[_script],
    is_measurable=lambda ledger: not ledger.on_gpu,
    allowed_ms=LOOP_MS,
)
