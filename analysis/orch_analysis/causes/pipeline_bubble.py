"""A pipeline's stages wait for each other more than those of a full one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orch_analysis.causes.base import Cause, everywhere, no_lines
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.reduce.digest import Part
from orch_analysis.wording import ms


def _stages_share_cores(ledger: Ledger) -> bool:
    """Return whether a stage that waits gives its core to another, so that nothing is lost."""
    is_crowded = any(ledger.job.crowding(node) for node in ledger.job.nodes)
    return is_crowded and not ledger.on_gpu and bool(np.median(ledger.computing) > 0.5)


def _emptiness(ledger: Ledger) -> Cells | None:
    if not (ledger.sees_transfers and ledger.roles.any()) or _stages_share_cores(ledger):
        return None
    none = 0 * ledger.time
    return replace(
        everywhere(ledger, [Part.COMMUNICATION], none, none, "no_bubble"), is_proven=False
    )


def _bubble(ledger: Ledger, cells: Cells) -> Iterator[str]:
    idle_ms = ledger.time[:, :, Part.COMMUNICATION].mean(axis=1).min()
    yield (
        f"Even the busiest of {len(np.unique(ledger.roles))} stages stands still for {ms(idle_ms)} "
        f"of {ms(ledger.step_ms)}. Four microbatches for each stage would leave about a fifth."
    )


PIPELINE_BUBBLE = Cause(
    name="pipeline_bubble",
    activity="waiting for other stages",
    advice="Use more microbatches, at least four for each stage, or an interleaved schedule.",
    title="The pipeline's stages wait for each other: a fuller one would save {share} of each "
    "step.",
    finders=[_emptiness],
    evidence=_bubble,
    lines=no_lines,
    resource=None,
)
