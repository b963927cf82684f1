"""Says what fills a job's GPUs now, or what did when it ran out of memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from orch.errors import InputError
from orch.sessions.history import FoundRun, find_run
from orch.sessions.launches import StoredLaunch, endings_of
from orch.sessions.runs import Selection
from orch_analysis.memory.verdict import joined, of_endings
from orch_analysis.schema.memory import GpuMemory, RankVerdict
from orch_analysis.wording import capitalised, name_ranks
from orch_storage import layout
from orch_storage.layout import Scopes
from orch_storage.store import Store
from orch_workers.discovery import RankProcess
from orch_workers.spec import SessionSpec

Memories = Mapping[int, RankVerdict | str]
"""Each rank's verdict, or the reason why it has none."""


def job_memory(
    store: Store,
    spec: SessionSpec,
    select: Callable[[SessionSpec], Selection],
    read: Callable[[dict[int, RankProcess]], Memories],
    scopes: Scopes = None,
) -> GpuMemory:
    memories: dict[int, RankVerdict | str] = {}

    def ask(ranks: dict[int, RankProcess]) -> dict[int, str]:
        memories.update(read(ranks))
        return {}

    found = find_run(store, spec, select, ask, scopes)
    return _at_its_end(found.job, found.stored) if found.stored else _now(found, memories)


def _now(found: FoundRun, memories: Memories) -> GpuMemory:
    reasons: dict[str, list[int]] = defaultdict(list)
    for rank in range(max(found.world_size or 0, max(found.nodes) + 1)):
        if isinstance(why := memories.get(rank, "it is on no node that answered"), str):
            reasons[why].append(rank)
    gaps = [
        f"{capitalised(name_ranks(r))}: No snapshot, because {why}." for why, r in reasons.items()
    ]
    memory = joined({rank: own for rank, own in memories.items() if not isinstance(own, str)})
    if not memory.ranks:
        raise InputError(f"{gaps[0]} `orch history` shows the host's memory.")
    memory.warnings[:0] = gaps
    return memory


def _at_its_end(job: str, launch: StoredLaunch) -> GpuMemory:
    if (memory := of_endings(endings_of(launch.files))) is None:
        raise InputError(
            f"Job {job!r} has ended, and no snapshot from an out-of-memory error is on "
            "record. `orch history` says how it ended."
        )
    names = {layout.snapshot_name(one.rank) for one in memory.ranks}
    keys = (
        f"{f}/{name}" for f in launch.folders for name in launch.store.names(f) if name in names
    )
    memory.snapshots = list(map(launch.store.url_of, keys))
    return memory
