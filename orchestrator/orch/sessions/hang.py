"""The kind of session that watches a job's ranks, and stores whether and where it hangs."""

import threading
from collections.abc import Callable, Iterator

import msgspec

from orch.sessions.cluster import Cluster
from orch.sessions.lifecycle import Clock
from orch.sessions.publish import put_files
from orch.sessions.queue import QueuedRun
from orch.sessions.runs import Run, by_node
from orch_analysis.hang.diagnose import diagnose
from orch_analysis.schema.hang import WATCH_RECORD, HangCheck, RankSnapshot
from orch_workers.worker import Worker

_FIRST_GAP_S = 1.0
_DEFAULT_LIMIT_S = 30.0
# The gaps grow with the limit, so that a long check stores no more snapshots than a short one.
_MAX_SNAPSHOTS = 15
_POLL_S = 0.2
_SNAPSHOT_TIMEOUT_S = 30
_UPLOAD_TIMEOUT_S = 30


def watch_for_hang(
    cluster: Cluster,
    run: Run,
    patience_s: float | None,
    clock: Clock,
    sleep: Callable[[float], object],
    stopping: threading.Event,
) -> HangCheck:
    """Take snapshots of a run until it is clear whether it is hung, or `stopping` is set."""
    limit_s, snapshots = patience_s or _DEFAULT_LIMIT_S, _snapshots(cluster, run)
    check = HangCheck(world_size=run.world_size, looks=[next(snapshots)], patience_s=patience_s)
    deadline_s, gap_s = clock.monotonic_s() + limit_s, _FIRST_GAP_S
    # A stop does not cut this gap short: it takes two snapshots to show that nothing moves.
    sleep(gap_s)
    while True:
        is_last = clock.monotonic_s() >= deadline_s or stopping.is_set()
        check.looks.append(next(snapshots))
        if is_last or diagnose(check).settled:
            return check
        gap_s = min(2 * gap_s, max(_FIRST_GAP_S, limit_s / _MAX_SNAPSHOTS))
        next_s = min(clock.monotonic_s() + gap_s, deadline_s)
        while clock.monotonic_s() < next_s and not stopping.is_set():
            sleep(_POLL_S)


def _snapshots(cluster: Cluster, run: Run) -> Iterator[list[RankSnapshot]]:
    """Yield snapshots of every rank, selected or not: one left out would pass for missing.

    A node that fails is not asked again, since each try could take the whole timeout.
    """
    reachable = by_node(run.ranks)
    lost: list[RankSnapshot] = []
    while True:
        calls = {node: (ranks,) for node, ranks in reachable.items()}
        replies = cluster.call_each(Worker.take_snapshots, calls, _SNAPSHOT_TIMEOUT_S)
        lost += [
            RankSnapshot(rank=rank, node=node, pid=p.pid, state="unreachable", problems=[why])
            for node, why in replies.errors.items()
            for rank, p in reachable.pop(node).items()
        ]
        yield [snapshot for some in replies.values.values() for snapshot in some] + lost


class WatchingRun(QueuedRun):
    """A session that can check its job for a hang."""

    def _check(self) -> HangCheck:
        run, patience_s = self._selection.run, self.manifest.patience_s
        return watch_for_hang(
            self._cluster, run, patience_s, self._clock, self._sleep, self._stopping
        )

    def _store_check(self, check: HangCheck) -> None:
        put_files(self._archive, self.manifest, {WATCH_RECORD: msgspec.json.encode(check)})


class HangRun(WatchingRun):
    """Only watches. It locks no rank, so it never waits behind a profile that is stuck too."""

    def _record(self) -> None:
        self._wait_for_start()
        self.manifest.warnings = list(self._selection.run.warnings)
        self._enter("running", "watching the job")
        check = self._check()
        self._store_check(check)
        self._store_dumps(check)

    def _store_dumps(self, check: HangCheck) -> None:
        """Have the nodes upload their ranks' flight-recorder dumps, for PyTorch's own tools."""
        ranks, manifest = self._selection.run.ranks, self.manifest
        recorded = {seen.rank: ranks[seen.rank] for seen in check.looks[-1] if seen.recorder}
        where = self._archive.store.url, manifest.prefix
        calls = {node: (some, *where) for node, some in by_node(recorded).items()}
        replies = self._cluster.call_each(Worker.save_dumps, calls, _UPLOAD_TIMEOUT_S)
        manifest.add([artifact for artifacts in replies.values.values() for artifact in artifacts])
        manifest.warnings += [f"Raw dumps were not stored: {e}" for e in replies.errors.values()]
