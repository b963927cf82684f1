"""Explains GPU memory from files: torch's snapshots, and logs that hold its error."""

from collections.abc import Collection, Sequence
from pathlib import Path

from orch.collector import collector_paused
from orch.errors import InputError
from orch.locations import InputFile
from orch.offline.parallel import map_on_cores
from orch_analysis.memory.verdict import joined, verdict_of, verdict_of_text
from orch_analysis.read import pickles
from orch_analysis.read.files import read_head, read_limited
from orch_analysis.read.logs import Log, is_text
from orch_analysis.read.memory_error import GpuState, memory_error
from orch_analysis.read.snapshot import MAX_BYTES, is_snapshot, read_snapshot
from orch_analysis.read.trace.ranks import rank_at_end, rank_in_name
from orch_analysis.schema.memory import GpuMemory, RankVerdict

_HEAD_BYTES = 1 << 14
_PARALLEL_FROM_BYTES = 1 << 20


def memory_in_files(files: Sequence[InputFile], named: Collection[Path]) -> GpuMemory:
    """Files that are neither are skipped, unless the user `named` them."""
    log, found = Log(), list[InputFile]()
    for file in files:
        head = read_head(file.path, _HEAD_BYTES)
        if is_snapshot(head) or (
            file.path in named and (head.startswith(pickles.MAGIC) or not is_text(head))
        ):
            found.append(file)
        elif is_text(head):
            log.read(file.path)
    errors = {r: e for r, own in log.ranks.items() if (e := memory_error(own.memory_error))}
    warnings: list[str] = []
    snapshots = _by_rank(found, errors, warnings)
    if len(snapshots) == 1 and None in errors:
        errors.setdefault(next(iter(snapshots)), errors.pop(None))
    tasks = [(file, errors.get(rank)) for rank, file in snapshots.items()]
    is_small = sum(file.size_bytes for file in found) < _PARALLEL_FROM_BYTES
    read = dict(
        zip(snapshots, map(_read, tasks) if is_small else map_on_cores(_read, tasks), strict=True)
    )
    verdicts = {rank: own for rank, own in read.items() if not isinstance(own, str)}
    warnings += [why for why in read.values() if isinstance(why, str)]
    for rank, error in errors.items():
        if rank is None and verdicts:
            warnings.append("The log's error names no rank, so it was left out.")
        elif rank not in verdicts and (verdict := verdict_of_text(error)):
            verdicts[rank or 0] = verdict
    if not verdicts:
        raise InputError(
            " ".join(warnings[:3])
            or f"No memory snapshot or out-of-memory error among {len(files)} file(s). Name the "
            "pickles that `torch.cuda.memory._dump_snapshot()` writes, or the job's log."
        )
    memory = joined(verdicts)
    memory.warnings[:0] = warnings
    return memory


def _by_rank(
    files: list[InputFile], errors: dict[int | None, GpuState], warnings: list[str]
) -> dict[int, InputFile]:
    """Return one snapshot for each rank. Of several, that is the last in the order of names."""
    ranks = [rank_in_name(Path(file.name)) for file in files]
    at_end = [rank_at_end(Path(file.name)) for file in files]
    # Numbers that count steps or seconds seldom begin at 0.
    if None in ranks and len(files) > 1 and None not in at_end and 0 in at_end:
        ranks = at_end
    only = next(iter(errors)) if len(errors) == 1 else None
    numbers = [(only or 0) if rank is None else rank for rank in ranks]
    chosen = dict(zip(numbers, files, strict=True))
    if left_out := [f.name for rank, f in zip(numbers, files, strict=True) if chosen[rank] != f]:
        warnings.append(
            f"Left out {len(left_out):,} more snapshot(s) of the same ranks, such as "
            f"{left_out[0]}. If they are of other ranks, name them as in rank3.pickle."
        )
    return chosen


@collector_paused()
def _read(task: tuple[InputFile, GpuState | None]) -> RankVerdict | str:
    file, error = task
    try:
        return verdict_of(read_snapshot(read_limited(file.path, MAX_BYTES), file.name, error))
    except InputError as problem:
        return str(problem)
