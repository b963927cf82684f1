"""Another process computes on the rank's GPU, and the two take turns."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, all_of
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.reduce.digest import Part
from orch_analysis.wording import name_process, name_ranks


def _turns(ledger: Ledger) -> Cells | None:
    if (cells := all_of(Part.INTERRUPTED)(ledger)) is None:
        return None
    hit = cells.excess.sum(axis=(1, 2)) > 0
    # Ranks on one GPU interrupt each other, whichever of them shows it.
    shared = {gpu.uuid for gpu, is_hit in zip(ledger.gpus, hit, strict=True) if gpu and is_hit}
    cells.struck &= (hit | [bool(gpu and gpu.uuid in shared) for gpu in ledger.gpus])[:, None]
    cells.floor = limits.LARGE if cells.culprits.all() else limits.FLOOR
    return cells


def _rivals(ledger: Ledger, cells: Cells) -> Iterator[str]:
    yield "Kernels of many kinds stop for the same length of time, which is another process's turn."
    if (gpu := ledger.gpus[int(cells.culprits.argmax())]) is None:
        return
    if len(gpu.ranks) > 1:
        yield f"That GPU is shared by {name_ranks(gpu.ranks)}."
    for process in (gpu.other_processes or [])[:3]:
        yield f"{name_process(process.name, process.pid)} uses that GPU too."


GPU_SHARING = Cause(
    name="gpu_sharing",
    activity="waiting for a turn on the GPU",
    advice="Give each rank a GPU of its own: `nvidia-smi` lists the processes on each. Check "
    "`CUDA_VISIBLE_DEVICES`, and that every rank selects its own device.",
    title="Another process computes on the GPU of {who}, which costs {share} of each step.",
    finders=[_turns],
    evidence=_rivals,
)
