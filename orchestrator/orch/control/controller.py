"""Takes requests for sessions and runs each on a thread of its own."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from orch.control import recovery
from orch.control.cluster import Cluster
from orch.control.hang import look_for_hang
from orch.control.runs import Selection, group_runs, select
from orch.control.session import SessionRun, expected_ranks
from orch.errors import InputError, OrchError
from orch.jobs import Job
from orch.progress import Progress
from orch.publish import new_manifest
from orch_storage import leases
from orch_storage.archive import Archive
from orch_storage.errors import StoreError
from orch_storage.spec import SessionSpec
from orch_workers.discovery import RankProcess

log = logging.getLogger(__name__)

_RECOVER_EVERY_S = 5
_MAX_OPEN_SESSIONS = 100
_FINISHED_SESSIONS_KEPT = 100
_DISCOVERY_TIMEOUT_S = 30


class Controller:
    def __init__(self, archive: Archive, cluster: Cluster, *, any_process: bool) -> None:
        """`any_process` lets a session name processes by pid or pattern."""
        self.archive, self.cluster = archive, cluster
        self._any_process = any_process
        self._sessions: dict[str, SessionRun] = {}
        self._open: dict[str, SessionRun] = {}
        self._closing = threading.Event()
        self._recovered = threading.Event()
        self._repeat(self._renew_leases, leases.RENEW_EVERY_S)
        self._repeat(self._recover, _RECOVER_EVERY_S)

    @property
    def open_sessions(self) -> list[SessionRun]:
        return list(self._open.values())

    def jobs(self) -> list[Job]:
        return [run.describe() for run in group_runs(self._ask("ranks"))]

    def select(self, spec: SessionSpec) -> Selection:
        if not spec.names_processes:
            return select(spec, self._ask("ranks"))
        if not self._any_process:
            raise InputError(
                "This controller profiles only training jobs. Its operator can allow --pid and "
                "--match with `orch up --any-process`."
            )
        return select(spec, self._ask("processes", spec.pids, spec.match))

    def submit(self, spec: SessionSpec, schedule: str | None = None) -> Progress:
        """The manifest is written first, which proves the store before the job is touched."""
        if len(self._open) >= _MAX_OPEN_SESSIONS:
            raise OrchError(f"{_MAX_OPEN_SESSIONS} sessions are open. Wait, or cancel some.")
        selection = self.select(spec)
        _check_start_step(spec, selection)
        manifest = new_manifest("profile", selection.run.scope, selection.job)
        manifest.spec = spec.model_dump(mode="json", exclude_defaults=True)
        manifest.run, manifest.schedule = selection.run.id, schedule
        manifest.ranks = expected_ranks(selection)
        run = SessionRun(spec, manifest, self.archive, self.cluster, lambda: self.select(spec))
        self._open[manifest.id] = run
        try:
            self.archive.store.check()
            leases.hold(self.archive.store, manifest.prefix, recovery.own_name())
            self.archive.save(manifest)
        except StoreError:
            del self._open[manifest.id]
            raise
        self._remember(run)
        threading.Thread(target=self._run, args=(run, selection), daemon=True).start()
        return run.progress

    def hang(self, spec: SessionSpec, patience_s: float | None) -> Progress:
        self.archive.store.check()
        manifest = look_for_hang(self.cluster, self.archive, self.select(spec), patience_s)
        return Progress(id=manifest.id, status=manifest.state, detail=manifest.reason)

    def progress(self, session_id: str, wait_s: float = 0) -> Progress:
        """Waits up to `wait_s` for the session to end."""
        if run := self._sessions.get(session_id):
            run.finished.wait(wait_s)
            return run.progress
        manifest = self.archive.find(session_id)
        if not manifest.is_final:
            self._closing.wait(wait_s)
        return Progress(id=manifest.id, status=manifest.state, detail=manifest.reason)

    def stop(self, session_id: str) -> None:
        if run := self._own(session_id):
            run.stop()

    def cancel(self, session_id: str) -> None:
        if run := self._own(session_id):
            run.cancel()

    def close(self, timeout_s: float) -> None:
        """Cancels the open sessions, and lets a first pass of recovery finish."""
        self._closing.set()
        deadline_s = time.monotonic() + timeout_s
        runs = self.open_sessions
        for run in runs:
            run.cancel()
        for finished in (*(run.finished for run in runs), self._recovered):
            finished.wait(max(0, deadline_s - time.monotonic()))

    def _own(self, session_id: str) -> SessionRun | None:
        """None for a session that is already over."""
        if session_id not in self._sessions and not self.archive.find(session_id).is_final:
            raise OrchError(f"Session {session_id} is run by another controller. Ask that one.")
        return self._open.get(session_id)

    def _ask(self, method: str, *args: object) -> list[RankProcess]:
        nodes = self.cluster.nodes()
        replies = self.cluster.call(nodes, method, *args, timeout_s=_DISCOVERY_TIMEOUT_S)
        if not replies.values:
            why = next(iter(replies.errors.values()), "no node has joined")
            raise OrchError(f"No worker answered: {why}. `orch doctor` says more.")
        return [process for node in sorted(replies.values) for process in replies.values[node]]

    def _run(self, run: SessionRun, selection: Selection) -> None:
        run.run(selection)
        del self._open[run.manifest.id]

    def _remember(self, run: SessionRun) -> None:
        finished = [key for key, old in list(self._sessions.items()) if old.finished.is_set()]
        for key in finished[:-_FINISHED_SESSIONS_KEPT]:
            self._sessions.pop(key, None)
        self._sessions[run.manifest.id] = run

    def _renew_leases(self) -> None:
        for run in self.open_sessions:
            leases.hold(self.archive.store, run.manifest.prefix, recovery.own_name())

    def _recover(self) -> None:
        try:
            recovery.recover(self.archive, self.cluster, self._open)
        finally:
            self._recovered.set()

    def _repeat(self, chore: Callable[[], None], every_s: float) -> None:
        def loop() -> None:
            while not self._closing.is_set():
                try:
                    with contextlib.suppress(StoreError):
                        chore()
                except Exception:
                    log.exception("%s failed", chore.__name__)
                self._closing.wait(every_s)

        threading.Thread(target=loop, name=f"orch{chore.__name__}", daemon=True).start()


def _check_start_step(spec: SessionSpec, selection: Selection) -> None:
    if spec.start_step is None:
        return
    job = selection.run.describe()
    if not job.has_agent:
        raise InputError("--start-step needs the agent. Start the job with `orch run`.")
    if (job.step or 0) + spec.warmup_steps + 2 > spec.start_step:
        raise InputError(f"The job is at step {job.step or 0}. Give a later --start-step.")
