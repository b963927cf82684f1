"""The life of a session of any kind: queued, running, merging, and then a final state.

Each state is stored in the manifest. Until the last, a lease in the store says who runs the
session, so that another controller can finish it if that process dies.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from orch.errors import OrchError
from orch.sessions.merge import is_judged_in_a_task, merge_session, warm_up
from orch.sessions.tasks import result_of
from orch_analysis.schema.service import Progress, State
from orch_storage import leases
from orch_storage.archive import Archive
from orch_storage.errors import StoreError
from orch_storage.manifest import Manifest
from orch_workers.host.proc import is_running, read_stat

log = logging.getLogger(__name__)

CANCELLED = "The session was cancelled."
# Ray ends a process that has had no task for a second.
_WARM_UP_EVERY_S = 0.5


class Clock:
    """The time as sessions and schedules see it. Tests pass one that they can move forward."""

    def time_ns(self) -> int:
        return time.time_ns()

    def monotonic_s(self) -> float:
        return time.monotonic()

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Wait for the event, at most that long, and return whether it is set."""
        return event.wait(seconds)


class _Cancelled(Exception):
    pass


class SessionRun(ABC):
    """Takes one session through its states. A kind of session supplies only `_record`."""

    def __init__(self, manifest: Manifest, archive: Archive, tasks: Executor, clock: Clock) -> None:
        self.manifest = manifest
        self.progress = Progress(id=manifest.id, status="queued")
        self.finished = threading.Event()
        self.waiters: set[Callable[[], None]] = set()
        """Each is called when it has its verdict, and when it has finished."""
        self.store_error: StoreError | None = None
        self._archive, self._tasks, self._clock = archive, tasks, clock
        self._stopping = threading.Event()
        self._cancelled = threading.Event()
        self._lease_ended = threading.Event()
        self._lease_lock = threading.Lock()

    def open(self) -> None:
        """Take the lease and store the manifest, which proves the store before a job is touched."""
        self._hold_lease(own_name())
        self._archive.save(self.manifest)
        threading.Thread(target=self._renew_lease, name="orch-lease", daemon=True).start()

    def run(self) -> None:
        """Record and merge an open session. However it ends, `progress` then says how."""
        try:
            self._record()
            self._enter("merging")
            merge_session(self._archive, self.manifest, self._tasks, self._announce_verdict)
            self._stop_renewing()
            leases.drop(self._archive.store, self.manifest.id)
            self._show(self.manifest.state, self.manifest.reason)
        except _Cancelled:
            self._give_up("cancelled", CANCELLED)
        except StoreError as error:
            # The lease stays in the store, so recovery finishes the session once that is back.
            self._release()
            self.store_error, self.progress.is_stored = error, False
            self._show(
                "failed", f"{error} What was recorded is kept, and uploaded when it is back."
            )
        except OrchError as error:
            self._give_up("failed", str(error))
        except Exception as error:
            log.exception("session %s failed", self.manifest.id)
            self._give_up("failed", f"orch failed unexpectedly: {error!r}.")
        finally:
            self._lease_ended.set()
            self.finished.set()
            self._wake_waiters()

    def stop(self) -> None:
        """End the recording now, and keep it. A session that has not begun is cancelled."""
        self._stopping.set()
        if self.progress.status == "queued":
            self.cancel()

    def cancel(self) -> None:
        self._cancelled.set()

    def hand_over(self) -> None:
        """Leave the session to whichever controller finds its lease next."""
        self._stop_renewing()
        with contextlib.suppress(StoreError):
            self._hold_lease(None)

    @property
    def nodes(self) -> list[str]:
        """The nodes whose workers are sampling for this session."""
        return []

    @abstractmethod
    def _record(self) -> None:
        """Enter `running`, store the raw files, and list them in the manifest."""

    def _release(self) -> None:  # noqa: B027  (most kinds hold nothing)
        """Let go of the job after a failure or a cancel."""

    def _enter(self, state: State, detail: str | None = None) -> None:
        """Move to a state, and store it if it is new. `detail` says what is being waited for."""
        if state != self.manifest.state:
            self.manifest.state = state
            if state == "running":
                self.manifest.started_ns = self._clock.time_ns()
                if is_judged_in_a_task(self.manifest, self._tasks):
                    threading.Thread(target=self._keep_merge_ready, daemon=True).start()
            self._archive.save(self.manifest)
        self._show(state, detail)

    def _keep_merge_ready(self) -> None:
        """Keep a process busy while the session records, so that its verdict waits for none."""
        with contextlib.suppress(OrchError):
            while self.manifest.state == "running":
                result_of(self._tasks.submit(warm_up, self._archive))
                if self._clock.wait(self._lease_ended, _WARM_UP_EVERY_S):
                    return

    def _sleep(self, seconds: float) -> None:
        """Wait, and leave `_record` if the session is cancelled."""
        if self._clock.wait(self._cancelled, seconds):
            raise _Cancelled

    def _show(self, state: State, detail: str | None) -> None:
        if state != self.progress.status:
            log.info("session %s is %s. %s", self.manifest.id, state, detail or "")
        self.progress.detail, self.progress.status = detail, state

    def _announce_verdict(self) -> None:
        self.progress.has_verdict = True
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        for wake in list(self.waiters):
            wake()

    def _give_up(self, state: State, reason: str) -> None:
        self._release()
        self._stop_renewing()
        try:
            end_session(self._archive, self.manifest, state, reason, self._clock)
        except StoreError:
            self.progress.is_stored = False
        self._show(state, reason)

    def _hold_lease(self, owner: str | None) -> None:
        leases.hold(self._archive.store, self.manifest.prefix, owner, self._clock.time_ns())

    def _renew_lease(self) -> None:
        while not self._clock.wait(self._lease_ended, leases.RENEW_EVERY_S):
            with self._lease_lock, contextlib.suppress(StoreError):
                if not self._lease_ended.is_set():
                    self._hold_lease(own_name())

    def _stop_renewing(self) -> None:
        """Wait out a renewal that is under way, which would bring back a dropped lease."""
        self._lease_ended.set()
        with self._lease_lock:
            pass


def end_session(
    archive: Archive, manifest: Manifest, state: State, reason: str, clock: Clock
) -> None:
    """Store a session as over, with no summary."""
    manifest.state, manifest.reason, manifest.finished_ns = state, reason, clock.time_ns()
    archive.save(manifest)
    leases.drop(archive.store, manifest.id)


def own_name() -> str:
    """Return this process's name in a lease: its machine, pid and start time."""
    return f"{_machine()} {os.getpid()} {read_stat(os.getpid()).start_ticks}"


def has_died(owner: str) -> bool:
    """Return whether a lease's owner is known to be gone, as only one on this machine can be."""
    match owner.split():
        case [machine, pid, ticks] if machine == _machine() and (pid + ticks).isdecimal():
            return not is_running(int(pid), int(ticks))
    return False


def _machine() -> str:
    return f"{socket.gethostname()}/{Path('/proc/self/ns/pid').stat().st_ino}"
