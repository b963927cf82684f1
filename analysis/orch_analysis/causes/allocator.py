"""The GPU stands idle while its memory is allocated and freed."""

from orch_analysis.causes.base import Cause, all_of
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.reduce.digest import Part
from orch_analysis.stacks.line import Line
from orch_analysis.window.lines import contrast_of


def _lines(ledger: Ledger, cells: Cells) -> list[Line]:
    contrast = contrast_of(ledger, cells)
    return contrast.with_hint("empty_cache") or contrast.during("allocator")


ALLOCATOR = Cause(
    name="allocator",
    activity="allocating and freeing GPU memory",
    advice="Remove calls to `torch.cuda.empty_cache()`. If memory is nearly full, set "
    "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` or use a smaller batch.",
    finders=[all_of(Part.ALLOCATOR, "no_frees")],
    is_measurable=lambda ledger: ledger.on_gpu,
    lines=_lines,
)
