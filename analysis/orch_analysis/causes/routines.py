"""The job stops training for a while, to save or to evaluate."""

from collections.abc import Callable

import numpy as np

from orch_analysis.causes.base import BACKWARD_PARTS, FORWARD_PARTS, Cause
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger, total
from orch_analysis.reduce.digest import Part
from orch_analysis.stacks.hints import called


def _is_in_range(name: str) -> Callable[[Ledger, Cells], bool]:
    """Return a sign that fits if most of a stall lies in a range that the job has named so."""

    def fits(ledger: Ledger, cells: Cells) -> bool:
        if not cells.is_intermittent or cells.main_part in (Part.GC, Part.COMPILATION):
            return False
        position = int(cells.excess.sum(axis=(1, 2)).argmax())
        rows = ledger.digests[position].operators
        named_ns = max((row.total_ns for row in rows if called(row.name) == name), default=0)
        return bool(named_ns > cells.excess[position].sum() * 1e6 / 2)

    return fits


def _only_runs_forward(ledger: Ledger, cells: Cells) -> bool:
    """Return whether the slow steps run extra forward passes with no backward pass."""
    if (
        not cells.is_intermittent
        or total(cells.by_part, BACKWARD_PARTS) > total(cells.by_part, FORWARD_PARTS) / 4
    ):
        return False
    calls, struck = ledger.calls[cells.culprits, :, Part.FORWARD], cells.struck_steps
    usual = np.median(np.delete(calls, struck, axis=1))
    return bool(calls[:, struck].mean() > 1.5 * usual > 0)


CHECKPOINT = Cause(
    name="checkpoint",
    activity="saving a checkpoint",
    advice="Save less often{saving}, or in the background with "
    "`torch.distributed.checkpoint.async_save`.",
    signs=[_is_in_range("checkpoint")],
)


EVALUATION = Cause(
    name="evaluation",
    activity="evaluation",
    advice="Evaluate less often{evaluating} or on fewer batches, shared among all ranks.",
    signs=[_is_in_range("evaluation"), _only_runs_forward],
)
