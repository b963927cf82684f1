"""A node's worker. Its public methods are all that a controller can ask of a node."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.hang import RankSnapshot
from orch_analysis.schema.memory import RankVerdict
from orch_analysis.schema.records import Boundary
from orch_analysis.schema.service import Checkup
from orch_storage import leases
from orch_storage.errors import StoreError
from orch_storage.manifest import Artifact
from orch_storage.store import Store
from orch_workers import checkup, discovery
from orch_workers.agent_link import AgentStatus
from orch_workers.capture import snapshot
from orch_workers.capture.node import NodeSession
from orch_workers.capture.spool import Spool
from orch_workers.capture.task import NodeProgress, NodeTask, StepWindow, Unfinished
from orch_workers.discovery import RankProcess
from orch_workers.host import heartbeat
from orch_workers.injection import node as injection
from orch_workers.monitor import histories, memory
from orch_workers.monitor.news import News, Newsroom, Request
from orch_workers.monitor.node import Monitor

_RETRY_UPLOADS_EVERY_S = 5
_FINISHED_SESSIONS_KEPT = 16
_CANCEL_TIMEOUT_S = 5
_CHECK_EVERY_S, _LOOK_FOR_NEWS_S = 2, 0.5


class Worker:
    def __init__(self, node: str, spool_root: Path) -> None:
        self._node = node
        self._spool_root = spool_root
        self._sessions: dict[str, NodeSession] = {}
        self._uploading = threading.Lock()
        self._late_uploads = 0
        self._monitor: Monitor | None = None
        self._newsroom: Newsroom | None = None
        self._monitoring = threading.Lock()
        threading.Thread(target=self._keep_uploading, name="orch-uploads", daemon=True).start()

    def ranks(self) -> list[RankProcess]:
        return discovery.find_ranks(self._node)

    def processes(self, pids: list[int], pattern: str | None) -> list[RankProcess]:
        return discovery.find_processes(self._node, pids, pattern)

    def take_snapshots(self, ranks: dict[int, RankProcess]) -> list[RankSnapshot]:
        snapshots = snapshot.take_snapshots(ranks)
        errors = self._monitor.hardware_errors() if self._monitor else []
        return [replace(one, hardware=errors) for one in snapshots]

    def save_dumps(self, ranks: dict[int, RankProcess], store: str, prefix: str) -> list[Artifact]:
        return snapshot.save_dumps(ranks, store, prefix)

    def histories(self, ranks: dict[int, RankProcess]) -> dict[int, HistoryDigest | str]:
        return histories.read_histories(ranks)

    def memories(self, ranks: dict[int, RankProcess]) -> dict[int, RankVerdict | str]:
        return memory.read_memories(ranks)

    def lost_pcts(self, processes: dict[str, RankProcess]) -> dict[str, float | None]:
        return histories.lost_pcts(processes)

    def check_injection(self, ranks: dict[int, RankProcess]) -> dict[int, str | None]:
        """Return why each rank cannot be given the agent, or None. No rank is touched."""
        return injection.check(ranks)

    def inject(self, ranks: dict[int, RankProcess], max_pause_s: float) -> dict[int, float | str]:
        """Load the agent into ranks. Return each one's pause in seconds, or why it failed."""
        return injection.inject(ranks, max_pause_s)

    def recent_steps(
        self, ranks: dict[int, RankProcess], wait_s: float
    ) -> dict[int, list[Boundary] | str]:
        return injection.recent_steps(ranks, wait_s)

    def renumber(self, ranks: dict[int, RankProcess], by: dict[int, int]) -> dict[int, str | None]:
        return injection.renumber(ranks, by)

    def news(self, request: Request) -> News:
        """Answer once there is something to tell. From the first call on, ranks are followed."""
        with self._monitoring:
            if self._newsroom is None:
                self._monitor = Monitor(self._node, request.orders)
                self._newsroom = Newsroom(
                    self._monitor.report, histories.read_histories, time.monotonic
                )
                self._monitor.repeat(self._newsroom.check, _CHECK_EVERY_S)
            newsroom, uploads = self._newsroom, self._late_uploads
            newsroom.take(request)
        until_s = time.monotonic() + request.hold_s
        while newsroom.is_latest(request):
            has_work = self.beat()
            is_due = time.monotonic() >= until_s or uploads != self._late_uploads
            if news := newsroom.news(request, is_due=is_due):
                return replace(news, uploads=self._late_uploads, has_work=has_work)
            time.sleep(_LOOK_FOR_NEWS_S)
        raise LookupError("a later request has replaced this one")

    def beat(self) -> bool:
        """Note that the controller was heard, and return whether the worker has work under way."""
        heartbeat.beat()
        is_recording = any(not one.finished.is_set() for one in list(self._sessions.values()))
        is_following = self._monitor is not None and self._monitor.has_ranks
        return is_recording or is_following or bool(Spool.session_ids(self._spool_root))

    def examine(self, store_url: str, probe_key: str | None) -> Checkup:
        return checkup.examine(self._node, store_url, probe_key)

    def prepare(self, task: NodeTask) -> dict[int, AgentStatus | None]:
        """Lock the task's ranks, or raise BusyError. Return their agents' states."""
        self.cancel(task.session_id)
        finished = [key for key, s in list(self._sessions.items()) if s.finished.is_set()]
        for key in finished[:-_FINISHED_SESSIONS_KEPT]:
            self._sessions.pop(key, None)
        self._sessions[task.session_id] = NodeSession(self._node, self._spool_root, task)
        return self.agents(task.session_id, count_forwards=False)

    def agents(self, session_id: str, count_forwards: bool) -> dict[int, AgentStatus | None]:
        return self._session(session_id).agents(count_forwards)

    def start_samplers(self, session_id: str) -> dict[int, AgentStatus | None]:
        """Start the samplers that work from outside, and return the agents' states after that."""
        self._session(session_id).start_samplers()
        return self.agents(session_id, count_forwards=False)

    def arm(self, session_id: str, window: StepWindow) -> bool:
        """Open a window of steps. Return False, and open none, if a rank is too near to it."""
        return self._session(session_id).arm(window)

    def open(self, session_id: str, limit_s: float) -> None:
        """Open a window of time."""
        self._session(session_id).open(limit_s)

    def progress(self, session_id: str, wait_s: float) -> NodeProgress:
        session = self._session(session_id)
        session.finished.wait(wait_s)
        return session.progress()

    def recent_points(self, session_id: str) -> dict[str, list[dict[str, Any]]]:
        return self._session(session_id).recent_points()

    def stop(self, session_id: str) -> None:
        self._session(session_id).stop()

    def cancel(self, session_id: str) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()
            session.finished.wait(_CANCEL_TIMEOUT_S)

    def unfinished(self) -> Unfinished:
        self.upload_spooled()
        running = [key for key, s in list(self._sessions.items()) if not s.finished.is_set()]
        return Unfinished(running + Spool.session_ids(self._spool_root), self._late_uploads)

    def upload_spooled(self) -> None:
        """Upload what an outage or a dead worker left behind, and have its session merged again."""
        with self._uploading:
            for spool in Spool.abandoned(self._spool_root):
                with contextlib.closing(spool), contextlib.suppress(StoreError, OSError):
                    spool.upload()
                    leases.hold(Store(spool.destination.store_url), spool.destination.prefix, None)
                    spool.remove()
                    self._late_uploads += 1

    def _keep_uploading(self) -> None:
        while True:
            self.upload_spooled()
            time.sleep(_RETRY_UPLOADS_EVERY_S)

    def _session(self, session_id: str) -> NodeSession:
        if session_id not in self._sessions:
            raise LookupError(f"the worker on {self._node} was restarted")
        return self._sessions[session_id]
