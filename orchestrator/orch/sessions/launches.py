"""Tells the launches of a job apart, among running ranks and among the stored records of nodes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from orch.sessions.runs import run_key
from orch_analysis.schema.watch import Ending, KeptHistories, KeptRank
from orch_storage import layout, watching
from orch_storage.layout import Scopes
from orch_storage.store import Store
from orch_workers.monitor.reports import RankReport

# A worker or `orch run` copies a running job's history every minute.
STILL_WRITTEN_S = 180
# Two who follow one process can disagree on its start by this much.
_SAME_START_NS = 1_500_000_000


class PruneRequest(NamedTuple):
    job: str | None
    keep: int
    older_than_s: float | None
    dry_run: bool


def generations(reports: Iterable[RankReport]) -> list[list[RankReport]]:
    """Divide the processes of each run id. One that starts after another's end is a new launch."""
    found: list[list[RankReport]] = []
    latest: dict[object, tuple[list[RankReport], float]] = {}
    for report in sorted(reports, key=lambda report: report.started_ns):
        members, over_ns = latest.get(run_key(report.process), ([], 0))
        if report.started_ns > over_ns:
            members, over_ns = [], float("inf")
            found.append(members)
        members.append(report)
        # A job may end and replace its helpers as it goes.
        if (ending := report.ending) and not ending.is_helper:
            last_seen_ns = ending.pulse.time_ns if ending.pulse else report.started_ns
            over_ns = min(over_ns, ending.time_ns if ending.was_seen else last_seen_ns)
        latest[run_key(report.process)] = members, over_ns
    return found


@dataclass
class StoredLaunch:
    """The records of one launch. With no service each node names a folder by its own clock."""

    store: Store
    folders: list[str]
    firsts: list[KeptHistories]
    """One file of each folder, so that a large job costs no more to list than a small one."""

    @property
    def name(self) -> str:
        return min(map(layout.launch_of, self.folders))

    @cached_property
    def files(self) -> list[KeptHistories]:
        found = (
            kept for folder in self.folders for kept in watching.load_histories(self.store, folder)
        )
        return sorted(found, key=lambda kept: kept.saved_ns)

    @property
    def started_ns(self) -> int:
        return min(kept.started_ns for kept in self.firsts)

    @property
    def ended_ns(self) -> int:
        return max(map(_ended_ns, self.firsts))

    @property
    def alive_ns(self) -> int:
        """Return when it is last known to have run. A restart can begin before an end is seen."""
        ends = (one.ending for kept in self.firsts for one in kept.ranks)
        ended_ns = self.ended_ns
        seen_ns = (end.pulse.time_ns if end and end.pulse else ended_ns for end in ends)
        return max(seen_ns, default=ended_ns)

    def is_named(self, run: str | None) -> bool:
        return any(layout.is_launch(folder, run) for folder in self.folders)

    def holds(self, other: KeptHistories) -> bool:
        """Return whether a node's record has this launch's rendezvous, at the same time."""
        if (
            other.rendezvous is None
            or other.started_ns > self.ended_ns
            or _ended_ns(other) < self.started_ns
        ):
            return False
        ranks = {one.rank for one in other.ranks}
        return all(
            (kept.scope, kept.job, kept.rendezvous) == (other.scope, other.job, other.rendezvous)
            and (
                ranks.isdisjoint(one.rank for one in kept.ranks)
                or abs(kept.started_ns - other.started_ns) < _SAME_START_NS
            )
            for kept in self.firsts
        )


def stored_launches(store: Store, folders: Iterable[str]) -> Iterator[StoredLaunch]:
    """Yield the launches in these folders, which come newest first."""
    launch: StoredLaunch | None = None
    for folder in folders:
        for kept in watching.load_histories(store, folder, limit=1):
            if launch and launch.holds(kept):
                launch.folders.append(folder)
                launch.firsts.append(kept)
            else:
                yield from [launch] if launch else []
                launch = StoredLaunch(store, [folder], [kept])
    yield from [launch] if launch else []


def prune_launches(store: Store, request: PruneRequest, scopes: Scopes = None) -> list[str]:
    """Delete the records past an age and past each job's `keep` newest, and list them."""
    by_job: dict[str, list[str]] = defaultdict(list)
    for folder in watching.history_folders(store, request.job, scopes):
        by_job[folder.rpartition("/")[0]].append(folder)
    pruned = []
    for folders in by_job.values():
        for launch in islice(stored_launches(store, folders), request.keep, None):
            has_ended = all(one.ending for kept in launch.firsts for one in kept.ranks)
            least_s = max(request.older_than_s or 0, 0 if has_ended else STILL_WRITTEN_S)
            if time.time_ns() - launch.ended_ns > least_s * 1e9:
                pruned += launch.folders
    for folder in () if request.dry_run else reversed(pruned):
        store.delete_folder(folder)
    return [folder.removeprefix(f"{layout.HISTORIES}/") for folder in pruned]


def ranks_of(files: Iterable[KeptHistories]) -> dict[int, KeptRank]:
    """Return each rank's latest record, or the one that has its end."""
    ranks = (one for kept in files for one in kept.ranks)
    return {one.rank: one for one in sorted(ranks, key=lambda one: one.ending is not None)}


def endings_of(files: Iterable[KeptHistories]) -> dict[int, Ending]:
    """Return how each rank ended, or how it was last seen."""
    return {r: end for r, one in ranks_of(files).items() if (end := one.ending or one.last_seen)}


def nodes_of(files: Iterable[KeptHistories]) -> dict[int, str]:
    return {one.rank: kept.node for kept in files for one in kept.ranks}


def _ended_ns(kept: KeptHistories) -> int:
    ends_ns = (one.ending.time_ns if one.ending else kept.saved_ns for one in kept.ranks)
    return max(ends_ns, default=kept.saved_ns)
