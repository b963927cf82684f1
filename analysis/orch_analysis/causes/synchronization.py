"""The host waits for the GPU, which then runs dry."""

from collections.abc import Iterator
from dataclasses import replace

from orch_analysis.causes.base import Cause, everywhere, in_pattern, most_gpus_idle
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import HOST_PHASES, Ledger, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import Part
from orch_analysis.stacks.line import Line
from orch_analysis.window.lines import contrast_of
from orch_analysis.wording import ms


def _synchronisation(ledger: Ledger) -> Cells | None:
    if not most_gpus_idle(ledger):
        return None
    none = 0 * ledger.time
    return everywhere(ledger, [Part.DEVICE_WAIT], none, none, "no_sync")


def _waits_both_ways(ledger: Ledger, cells: Cells) -> Iterator[str]:
    idle_ms, waiting_ms = (
        total(ledger.time, HOST_PHASES).mean(),
        ledger.own[:, :, Part.DEVICE_WAIT].mean(),
    )
    yield (
        f"In a profiled step the host waits {ms(waiting_ms)} for the GPU, "
        f"and the GPU {ms(idle_ms)} for the host."
    )
    if cells.pattern:
        yield (
            "A loop reads one value at a time from the GPU. The cost is that of the whole loop, "
            "as if it were one operation on a batch, or were gone."
        )


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if loss.cells and loss.cells.pattern:
        return (
            "Replace the loop with operations on whole tensors, and read their results once, as "
            "`torch.stack(values).tolist()` does. If it only logs, run it less often{logging}."
        )
    return None


def _lines(ledger: Ledger, cells: Cells) -> list[Line]:
    return contrast_of(ledger, cells).during(cells.pattern or "synchronization")


SYNCHRONIZATION = Cause(
    name="synchronization",
    activity="waiting for the GPU",
    advice="Keep values on the GPU, and read them once in many steps: `.item()`, `.cpu()`, "
    "`.nonzero()` and printing a tensor all wait for it.",
    title="The host keeps waiting for the GPU, which then runs dry. That costs {share} of each "
    "step.",
    advice_from=_advice,
    finders=[_synchronisation],
    evidence=_waits_both_ways,
    lines=_lines,
    resource="host",
)

READ_LOOPS = replace(SYNCHRONIZATION, finders=[in_pattern("read_loops", "no_sync")])
"""The same cause, where it is specific enough to be looked for before Python's time in general."""
