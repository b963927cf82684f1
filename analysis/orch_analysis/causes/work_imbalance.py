"""Some ranks get more work than the others, always or in turn."""

from dataclasses import replace

from orch_analysis.causes.base import (
    Cause,
    both_passes_grew,
    no_lines,
)
from orch_analysis.ledger.cells import Cells, spread_evenly
from orch_analysis.ledger.ledger import Ledger


def _has_more_work(ledger: Ledger, cells: Cells) -> bool:
    """Return whether both passes grew: on a GPU in their kernels, and not only on the host."""
    return both_passes_grew(ledger, cells) and cells.is_on_device == ledger.on_gpu


WORK_IMBALANCE = Cause(
    name="work_imbalance",
    activity="the model",
    advice="Balance batches by cost, not by count: bucket or pack sequences by length, "
    "so that every rank gets about the same number of tokens in each step.",
    title="The job waits for {who}: both passes take longer there.",
    lines=no_lines,
    signs=[_has_more_work],
    refined=lambda _, cells: replace(cells, other_fix=spread_evenly(cells)),
)
