"""One of a pipeline's stages has more of the model than the others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orch_analysis.causes.base import BACKWARD_PARTS, FORWARD_PARTS, Cause, both_passes_grew
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix, spread_evenly
from orch_analysis.ledger.ledger import Ledger, total
from orch_analysis.stacks.line import Line
from orch_analysis.window.lines import lines_in_phase


def _is_whole_stage(ledger: Ledger, cells: Cells) -> bool:
    """Return whether the model is slow on every replica of the culprits' stages."""
    if cells.baseline != "peers" or not ledger.roles.any():
        return False
    # A host that holds up its GPU would do so with fewer layers too.
    if cells.is_on_device != ledger.on_gpu:
        return False
    in_model = total(cells.by_part, FORWARD_PARTS + BACKWARD_PARTS) > cells.by_part.sum() / 2
    return (
        bool(in_model)
        and not np.isin(ledger.roles[~cells.culprits], ledger.roles[cells.culprits]).any()
    )


def _evened(ledger: Ledger, cells: Cells) -> Cells:
    """Share the stage's extra work among all stages, since its layers do not vanish."""
    gone = Fix(cells.removed - cells.removed.min(axis=0))
    return replace(cells, fix=spread_evenly(cells), other_fix=gone, floor=limits.FLOOR / 2)


def _lines(ledger: Ledger, cells: Cells) -> list[Line]:
    """Name no line for a stage that has more layers, of which every line would be a symptom."""
    return [] if both_passes_grew(ledger, cells) else lines_in_phase(ledger, cells)


def _stage(ledger: Ledger, cells: Cells) -> Iterator[str]:
    yield "The prediction shares that stage's extra work evenly among all stages."


STAGE_IMBALANCE = Cause(
    name="stage_imbalance",
    activity="the model",
    advice="Move layers from that stage to its neighbours. "
    "The first and last stages also carry the embedding and the loss.",
    title="The pipeline waits for its heaviest stage, on {who}.",
    signs=[_is_whole_stage],
    refined=_evened,
    lines=_lines,
    evidence=_stage,
)
