"""Copies between host and GPU that no kernel overlaps."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, all_of
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import OperatorTime, Part
from orch_analysis.reduce.kernels import CROSSES_THE_BUS, PAGEABLE, TO_THE_HOST
from orch_analysis.window.lines import contrast_of
from orch_analysis.wording import ms


def _copy(ledger: Ledger, cells: Cells) -> OperatorTime | None:
    """Return the kind of copy that takes longest on the first culprit."""
    kernels = ledger.digests[int(cells.culprits.argmax())].kernels
    return next((row for row in kernels if CROSSES_THE_BUS.search(row.name)), None)


def _copies(ledger: Ledger, cells: Cells) -> Iterator[str]:
    if copy := _copy(ledger, cells):
        yield f"{copy.name} takes {ms(copy.total_ns / copy.count / 1e6)} a call."


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if (copy := _copy(ledger, loss.cells) if ledger and loss.cells else None) is None:
        return None
    if TO_THE_HOST.search(copy.name):
        return (
            "Do that work on the GPU, or less often. If the data must leave the GPU, copy it into "
            "pinned memory with `non_blocking=True`, on a second stream."
        )
    if not PAGEABLE.search(copy.name):
        return "Prefetch the next batch on a second stream, or send it in a smaller type."
    return None


MEMORY_COPY = Cause(
    name="memory_copy",
    activity="copying between host and GPU",
    advice="Pin the batches with {pin}, copy them with `non_blocking=True`, and prefetch the next "
    "one on a second stream.",
    finders=[all_of(Part.COPY)],
    is_measurable=lambda ledger: ledger.on_gpu,
    evidence=_copies,
    advice_from=_advice,
    lines=lambda ledger, cells: contrast_of(ledger, cells).during("memory_copy"),
)
