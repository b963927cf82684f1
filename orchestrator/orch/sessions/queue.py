"""How a session on a running job waits for its start, and for the sessions ahead of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orch.errors import OrchError
from orch.sessions.cluster import Cluster
from orch.sessions.lifecycle import Clock, SessionRun
from orch.sessions.runs import Selection
from orch_storage.archive import Archive
from orch_storage.manifest import Manifest
from orch_workers.spec import SessionSpec

_LEAVE_QUEUE_BEFORE_STEP_S = 3
_SELECT_AGAIN_EVERY_S = 30


@dataclass(frozen=True)
class Context:
    """What a controller lends to the sessions that it runs."""

    archive: Archive
    cluster: Cluster
    clock: Clock
    select: Callable[[SessionSpec], Selection]
    """Finds a spec's ranks afresh."""
    waiting_for: Callable[["QueuedRun"], str | None]
    """Says why a session may not take its ranks yet, if so."""


class QueuedRun(SessionRun):
    """A session that a controller runs on a job that it has found."""

    def __init__(self, context: Context, manifest: Manifest, selection: Selection) -> None:
        super().__init__(manifest, context.archive, context.cluster.tasks, context.clock)
        self.spec = spec_of(manifest)
        self._context, self._cluster, self._selection = context, context.cluster, selection

    def session_ahead(self, others: Iterable["QueuedRun"]) -> str | None:
        """Return the id of a waiting session that was due first and wants the same processes."""
        own = self._wanted_processes()
        earlier = [
            other.manifest.id
            for other in others
            if other.progress.status == "queued"
            and other._place() < self._place()
            and own & other._wanted_processes()
        ]
        return max(earlier, default=None)

    def _place(self) -> tuple[int, str]:
        return due_ns(self.manifest, self.spec), self.manifest.id

    def _wanted_processes(self) -> set[tuple[str | None, int]]:
        # A session for a given step cannot wait, so it takes no place in the line.
        ranks = (
            self.manifest.ranks if self.spec.start_step is None and self.spec.locks_ranks else []
        )
        return {(rank.node, rank.pid) for rank in ranks if rank.pid is not None}

    def _wait_for_start(self) -> None:
        """Wait without holding the ranks, so that other sessions can use them meanwhile."""
        while (wait_s := self._time_to_start_s()) > 0:
            self._enter("queued", "waiting for its start")
            self._sleep(min(wait_s, _SELECT_AGAIN_EVERY_S))
            self._select_again()

    def _time_to_start_s(self) -> float:
        if self.spec.start_time is not None:
            return (due_ns(self.manifest, self.spec) - self._clock.time_ns()) / 1e9
        job = self._selection.run.describe()
        if self.spec.start_step is None or job.step is None or job.step_ms is None:
            return 0
        steps_left = self.spec.start_step - job.step - self.spec.warmup_steps - 4
        wait_s = steps_left * job.step_ms / 1000 - _LEAVE_QUEUE_BEFORE_STEP_S
        # Half, in case the job speeds up.
        return wait_s / 2 if wait_s > 1 else 0

    def _select_again(self) -> None:
        try:
            self._selection = self._context.select(self.spec)
        except OrchError:
            # A job that is restarting may well be back by the session's time.
            if due_ns(self.manifest, self.spec) <= self._clock.time_ns():
                raise


def spec_of(manifest: Manifest) -> SessionSpec:
    """Return a session's spec, tied to its scope, where alone it may look for its job again."""
    return SessionSpec.model_validate(manifest.spec | {"scope": manifest.scope})


def due_ns(manifest: Manifest, spec: SessionSpec) -> int:
    """Return the Unix time from which the session may run."""
    start_ns = round(spec.start_time.timestamp() * 1e9) if spec.start_time else 0
    return max(manifest.created_ns, start_ns)
