"""Takes requests for sessions, and runs each on a thread of its own."""

import contextlib
import copy
import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, Protocol, Self, TypeVar

from orch.errors import InputError, OrchError
from orch.sessions.cluster import CALL_TIMEOUT_S, Args, Cluster
from orch.sessions.hang import HangRun, watch_for_hang
from orch.sessions.history import Histories
from orch.sessions.lifecycle import Clock
from orch.sessions.memory import Memories
from orch.sessions.profile import ProfileRun
from orch.sessions.publish import new_manifest
from orch.sessions.queue import Context, QueuedRun
from orch.sessions.recovery import Recovery
from orch.sessions.runs import Run, Selection, by_node, group_runs, select
from orch_analysis.schema.hang import HangCheck
from orch_analysis.schema.service import Job, Progress
from orch_storage.archive import Archive
from orch_storage.errors import StoreError
from orch_storage.layout import Scopes, is_within
from orch_storage.manifest import Manifest
from orch_workers.discovery import RankProcess
from orch_workers.monitor.memory import WAIT_S
from orch_workers.spec import SessionSpec
from orch_workers.worker import Worker

T = TypeVar("T")
log = logging.getLogger(__name__)

RECOVER_EVERY_S = 5
_KINDS: dict[str, type[QueuedRun]] = {"profile": ProfileRun, "hang": HangRun}
_MAX_OPEN_SESSIONS = 100
_FINISHED_SESSIONS_KEPT = 100
_DISCOVERY_TIMEOUT_S, _KNOWN_TIMEOUT_S = 30, 5
_WORKER_RESTART_S = 15


class Registry(Protocol):
    """What a lasting controller knows of its nodes without asking them."""

    def nodes_of(self, job: str | None, run: str | None) -> set[str]: ...

    def uploads(self) -> dict[str, int]: ...


class Controller:
    def __init__(
        self,
        archive: Archive,
        cluster: Cluster,
        clock: Clock,
        *,
        any_process: bool,
        lasting: bool,
        allow_inject: bool = False,
    ) -> None:
        """`any_process` lets a session name processes by pid or pattern, and `allow_inject` lets
        it load the agent into ranks.

        A `lasting` controller also runs the sessions that an earlier one left waiting.
        """
        self.archive, self.cluster, self.clock = archive, cluster, clock
        self.on_finished: list[Callable[[Manifest], None]] = []
        self.registry: Registry | None = None
        self._any_process, self._allow_inject = any_process, allow_inject
        self._sessions: dict[str, QueuedRun] = {}
        self._open: dict[str, QueuedRun] = {}
        self._admitting = threading.Lock()
        self._closing = threading.Event()
        self._recovered = threading.Event()
        self._context = Context(archive, cluster, clock, self.select, self._waiting_for)
        self._recovery = Recovery(self._context, self._open, self._start if lasting else None)
        self.repeat(self._recover, RECOVER_EVERY_S)

    def within(self, scopes: Scopes) -> Self:
        """Return the same controller as one who may see only those scopes finds it."""
        view = copy.copy(self)
        view.archive = self.archive.within(scopes)
        return view

    @property
    def open_sessions(self) -> list[QueuedRun]:
        return [run for run in list(self._open.values()) if self._sees(run)]

    @property
    def inherited_sessions(self) -> list[Manifest]:
        """The sessions that nodes are still recording for an earlier controller."""
        found = self._recovery.inherited.values()
        return [manifest for manifest in found if is_within(manifest.scope, self.archive.scopes)]

    def own_session(self, session_id: str) -> QueuedRun | None:
        """Return a session that this controller runs, or has lately run."""
        run = self._sessions.get(session_id)
        return run if run and self._sees(run) else None

    def runs(self) -> list[Run]:
        return group_runs(self._discover(Worker.ranks))

    def jobs(self) -> list[Job]:
        runs = self.runs()
        leads: dict[str, dict[str, RankProcess]] = defaultdict(dict)
        for run in runs:
            if run.lead:
                leads[run.lead.node][run.id] = run.lead
        replies = self.cluster.call_each(Worker.lost_pcts, {n: (own,) for n, own in leads.items()})
        lost = {run: pct for some in replies.values.values() for run, pct in some.items()}
        return [run.describe(lost.get(run.id)) for run in runs]

    def histories(self, ranks: dict[int, RankProcess]) -> Histories:
        """Ask the ranks' agents for their histories."""
        return self._ask_ranks(Worker.histories, ranks, CALL_TIMEOUT_S)

    def memories(self, ranks: dict[int, RankProcess]) -> Memories:
        """Ask the ranks' agents what fills their GPUs."""
        return self._ask_ranks(Worker.memories, ranks, CALL_TIMEOUT_S + WAIT_S)

    def watch_for_hang(self, run: Run, patience_s: float) -> HangCheck:
        """Look for a hang outside any session, which needs no store."""
        sleep = functools.partial(self.clock.wait, self._closing)
        return watch_for_hang(self.cluster, run, patience_s, self.clock, sleep, self._closing)

    def select(self, spec: SessionSpec) -> Selection:
        """Find the ranks that a spec names."""
        if spec.inject and not self._allow_inject:
            raise InputError(
                "This controller does not load code into jobs. Its operator can allow --inject "
                "with `orch up --allow-inject`, or the chart's controller.allowInject."
            )
        if not spec.names_processes:
            return self._select_known(spec) or select(spec, self._discover(Worker.ranks))
        if not self._any_process:
            raise InputError(
                "This controller profiles only training jobs. Its operator can allow --pid and "
                "--match with `orch up --any-process`."
            )
        return select(spec, self._discover(Worker.processes, spec.pids, spec.match))

    def submit(
        self,
        spec: SessionSpec,
        kind: Literal["profile", "hang"] = "profile",
        *,
        patience_s: float | None = None,
        schedule: str | None = None,
        incident: str | None = None,
    ) -> QueuedRun:
        """Queue a session. `patience_s` is how long a stall must last to be a hang."""
        self._check_room()
        self.archive.store.check()
        selection = self.select(spec)
        _check_start_step(spec, selection)
        manifest = new_manifest(kind, selection.run.scope, selection.job, self.clock.time_ns())
        manifest.spec = spec.model_dump(mode="json", exclude_defaults=True)
        manifest.run, manifest.schedule = selection.run.id, schedule
        manifest.patience_s, manifest.incident = patience_s, incident
        return self._start(manifest, selection)

    def progress(self, session_id: str, wait_s: float = 0) -> Progress:
        """Wait up to `wait_s` for the session to end, and return how far it is."""
        if run := self.own_session(session_id):
            run.finished.wait(wait_s)
            return run.progress
        manifest = self.archive.find(session_id)
        if not manifest.is_final:
            self._closing.wait(wait_s)
        return Progress(id=manifest.id, status=manifest.state, detail=manifest.reason)

    def stop(self, session_id: str) -> None:
        if run := self.own_session(session_id):
            run.stop()
        else:
            self._recovery.stop(self.archive.find(session_id))

    def cancel(self, session_id: str) -> None:
        if run := self.own_session(session_id):
            run.cancel()
        else:
            self._recovery.cancel(self.archive.find(session_id))

    def suspend(self, timeout_s: float) -> None:
        """Keep what running sessions have recorded, and leave waiting ones to a successor."""
        self._closing.set()
        waiting = [run for run in self.open_sessions if run.progress.status == "queued"]
        running = [run for run in self.open_sessions if run not in waiting]
        for run in running:
            run.stop()
        for run in waiting:
            run.hand_over()
        self._wait_for_all((run.finished for run in running), timeout_s)

    def close(self, timeout_s: float) -> None:
        """Cancel the open sessions, and let a first pass of recovery finish."""
        self._closing.set()
        runs = self.open_sessions
        for run in runs:
            run.cancel()
        self._wait_for_all([*(run.finished for run in runs), self._recovered], timeout_s)

    def repeat(self, chore: Callable[[], object], every_s: float) -> None:
        """Run a chore on a thread of its own, now and then again, until the controller closes."""

        def loop() -> None:
            while not self._closing.is_set():
                try:
                    with contextlib.suppress(StoreError):
                        chore()
                except Exception:
                    log.exception("%s failed", chore.__name__)
                self.clock.wait(self._closing, every_s)

        threading.Thread(target=loop, name=f"orch-{chore.__name__}", daemon=True).start()

    def _select_known(self, spec: SessionSpec) -> Selection | None:
        """Ask only the nodes that are known to have the job. Return None unless it is all there."""
        if not (nodes := self.registry and self.registry.nodes_of(spec.job, spec.run)):
            return None
        replies = self.cluster.call(sorted(nodes), Worker.ranks, timeout_s=_KNOWN_TIMEOUT_S)
        found = (one for some in replies.values.values() for one in some)
        with contextlib.suppress(InputError):
            selection = select(spec, [p for p in found if is_within(p.scope, self.archive.scopes)])
            size = selection.run.world_size or 0
            return (
                None
                if replies.errors or set(range(size)) - selection.run.ranks.keys()
                else selection
            )
        return None

    def _ask_ranks(
        self,
        method: Callable[[Worker, dict[int, RankProcess]], dict[int, T | str]],
        ranks: dict[int, RankProcess],
        timeout_s: float,
    ) -> dict[int, T | str]:
        """Return each rank's answer, or the reason why it gave none."""
        nodes = by_node(ranks)
        replies = self.cluster.call_each(method, {n: (own,) for n, own in nodes.items()}, timeout_s)
        lost = {rank: why for node, why in replies.errors.items() for rank in nodes[node]}
        return lost | {r: one for some in replies.values.values() for r, one in some.items()}

    def _start(self, manifest: Manifest, selection: Selection) -> QueuedRun:
        run = _KINDS[manifest.kind](self._context, manifest, selection)
        # Listed before its lease exists, or recovery could take it for abandoned.
        with self._admitting:
            self._check_room()
            self._open[manifest.id] = run
        try:
            run.open()
        except StoreError:
            del self._open[manifest.id]
            self._recovery.expect_leases()
            raise
        finished = [key for key, old in list(self._sessions.items()) if old.finished.is_set()]
        for key in finished[:-_FINISHED_SESSIONS_KEPT]:
            self._sessions.pop(key, None)
        self._sessions[manifest.id] = run
        threading.Thread(target=self._run, args=(run,), daemon=True).start()
        return run

    def _check_room(self) -> None:
        if len(self._open) >= _MAX_OPEN_SESSIONS:
            raise OrchError(f"{_MAX_OPEN_SESSIONS} sessions are open. Wait, or cancel some.")

    def _sees(self, run: QueuedRun) -> bool:
        return is_within(run.manifest.scope, self.archive.scopes)

    def _run(self, run: QueuedRun) -> None:
        run.run()
        del self._open[run.manifest.id]
        self._recovery.expect_leases()
        for callback in self.on_finished:
            callback(run.manifest)

    def _waiting_for(self, run: QueuedRun) -> str | None:
        if self._closing.is_set():
            return "waiting for the controller to restart"
        ahead = run.session_ahead(self.open_sessions)
        return ahead and f"session {ahead} is ahead of it"

    def _discover(
        self, method: Callable[[Worker, *Args], list[RankProcess]], *args: *Args
    ) -> list[RankProcess]:
        """Ask every node for its processes. If none answers, give the workers time to restart."""
        deadline_s = self.clock.monotonic_s() + _WORKER_RESTART_S
        while True:
            replies = self.cluster.ask_all(method, *args, timeout_s=_DISCOVERY_TIMEOUT_S)
            if replies.values:
                found = (one for node in sorted(replies.values) for one in replies.values[node])
                return [one for one in found if is_within(one.scope, self.archive.scopes)]
            if self.clock.monotonic_s() > deadline_s or self.clock.wait(self._closing, 0.25):
                why = next(iter(replies.errors.values()), "no node has joined")
                raise OrchError(f"No worker answered: {why}. `orch doctor` says more.")

    def _recover(self) -> None:
        try:
            self._recovery.finish_abandoned(self.registry.uploads() if self.registry else {})
        finally:
            self._recovered.set()

    def _wait_for_all(self, events: Iterable[threading.Event], timeout_s: float) -> None:
        deadline_s = self.clock.monotonic_s() + timeout_s
        for event in events:
            self.clock.wait(event, max(0, deadline_s - self.clock.monotonic_s()))


def _check_start_step(spec: SessionSpec, selection: Selection) -> None:
    if spec.start_step is None:
        return
    job = selection.run.describe()
    if not job.has_agent:
        raise InputError(
            "--start-step needs the agent. Use --inject once without it, or `orch run`."
        )
    if (job.step or 0) + spec.warmup_steps + 2 > spec.start_step:
        raise InputError(f"The job is at step {job.step or 0}. Give a later --start-step.")
