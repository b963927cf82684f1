"""One node's part of one session, from locking its ranks to uploading their files."""

import contextlib
import itertools
import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from orch_analysis.reduce.metrics import Row
from orch_analysis.schema import records
from orch_analysis.schema.service import RankProgress, RankState
from orch_storage import layout
from orch_storage.errors import StoreError
from orch_storage.manifest import NodeOutcome, RankResult, SamplerResult
from orch_workers.agent_link import AgentStatus
from orch_workers.capture import recording
from orch_workers.capture.rank import RankCapture
from orch_workers.capture.reducer import Reducers
from orch_workers.capture.spool import Destination, Spool
from orch_workers.capture.task import BusyError, NodeProgress, NodeTask, StepWindow
from orch_workers.discovery import RankProcess

T = TypeVar("T")
log = logging.getLogger(__name__)

_RANKS_AT_ONCE = 16
_TICK_S, _LOOK_TICKS = 0.01, 3
_HOUSEKEEPING_EVERY_S = 2
# If the controller says nothing for this long before the window opens, it is gone.
_CONTROLLER_TIMEOUT_S = 60


class NodeSession:
    """Records a task's ranks. Raises BusyError if one of them is in another session.

    Once its window is open it needs no controller: it ends, spools and uploads by itself.
    """

    def __init__(self, node: str, spool_root: Path, task: NodeTask) -> None:
        self._node, self._task = node, task
        self._heard_s = time.monotonic()
        self._opened = threading.Event()
        self._cancelled = threading.Event()
        self._close_at_s = float("inf")
        self._stage: RankState = "waiting"
        self._outcome: NodeOutcome | None = None
        self._upload_error: str | None = None
        self._uploader: threading.Thread | None = None
        self.finished = threading.Event()
        with contextlib.ExitStack() as undo:
            self._locks = undo.enter_context(contextlib.ExitStack())
            for rank, process in sorted(task.ranks.items()) if task.spec.locks_ranks else ():
                _lock_rank(self._locks.enter_context(socket.socket(socket.AF_UNIX)), rank, process)
            name = f"{task.session_id}-{layout.segment(node)}"
            self._spool = Spool.create(spool_root, name, Destination(task.store_url, task.prefix))
            undo.callback(self._spool.remove)
            self._site = recording.make_site(
                node, self._spool.folder, task.spec, task.ranks, task.session_id
            )
            self._captures = {r: RankCapture(task.spec, t) for r, t in self._site.targets.items()}
            for capture in self._captures.values():
                undo.callback(capture.close)
            self._each(RankCapture.connect)
            self._each(RankCapture.save_history)
            undo.pop_all()
        self._outside = recording.OutsideSamplers(self._site)
        threading.Thread(target=self._run, name=f"orch-{task.session_id}", daemon=True).start()

    def agents(self, count_forwards: bool) -> dict[int, AgentStatus | None]:
        self._heard_s = time.monotonic()
        return self._each(lambda capture: capture.status(count_forwards=count_forwards))

    def start_samplers(self) -> None:
        self._heard_s = time.monotonic()
        self._outside.start()

    def arm(self, window: StepWindow) -> bool:
        self._heard_s = time.monotonic()
        if is_in_time := all(self._each(lambda capture: capture.arm(window)).values()):
            self.open(window.deadline_s)
        return is_in_time

    def open(self, limit_s: float) -> None:
        """Open the window. It closes when the armed ranks are done, or else after `limit_s`."""
        self._close_at_s = min(self._close_at_s, time.monotonic() + limit_s)
        self._opened.set()

    def stop(self) -> None:
        self._close_at_s = 0
        for capture in self._captures.values():
            capture.ask_to_end()

    def cancel(self) -> None:
        self._cancelled.set()

    def progress(self) -> NodeProgress:
        return NodeProgress(
            ranks=[self._rank_progress(rank) for rank in self._captures],
            window_closed=self._stage not in ("waiting", "recording"),
            outcome=self._outcome if self.finished.is_set() else None,
            upload_error=self._upload_error,
        )

    def recent_points(self) -> dict[str, list[Row]]:
        """Return the newest rows of each sampler's table, for a live chart."""
        return self._outside.recent_points()

    def _rank_progress(self, rank: int) -> RankProgress:
        capture = self._captures[rank]
        seen, state = capture.progress, self._stage
        if state == "recording" and capture.is_armed:
            state = seen.state if seen else "armed"
        return RankProgress(rank=rank, state=state, steps_done=seen.steps_done if seen else None)

    def _run(self) -> None:
        try:
            with contextlib.closing(Reducers(len(self._captures))) as reducers:
                results = self._record(reducers)
                if results is None:
                    self._spool.remove()
                else:
                    self._deliver(results, reducers)
        except Exception as error:
            log.exception("session %s: node %s failed", self._task.session_id, self._node)
            self._outcome = self._failure(error)
            self._spool.remove()
        self._stage = "done"
        self.finished.set()

    def _record(self, reducers: Reducers) -> list[RankResult] | None:
        """Return the results, or None if cancelled. Either way, nothing stays on the job."""
        try:
            reducers.start()
            if not self._wait_until_open():
                return None
            start_ns = self._site.clock.now_ns()
            armed = [capture for capture in self._captures.values() if capture.is_armed]
            self._stage = "recording"
            for capture in armed:
                capture.follow()
            self._wait_until_closed(armed, reducers)
            end_ns = self._site.clock.now_ns()
            if self._cancelled.is_set():
                return None
            self._stage = "collecting"
            reducers.start()
            with ThreadPoolExecutor(1) as pool:
                stopping = pool.submit(self._outside.stop)
                self._each(RankCapture.collect)
                if not armed:
                    # Nothing ran inside the ranks, so the window's steps are the job's own too.
                    self._each(RankCapture.save_history)
            outside = stopping.result()
            recording.mark_window(self._site, start_ns, end_ns, by_steps=bool(armed))
            recording.begin_digests(self._site, reducers)
            self._each(RankCapture.record_later_steps)
            return [self._result(rank, outside[rank]) for rank in self._captures]
        finally:
            self._each(RankCapture.close)
            self._outside.stop()
            self._locks.close()

    def _wait_until_open(self) -> bool:
        while not self._opened.wait(_TICK_S):
            if self._cancelled.is_set() or time.monotonic() > self._heard_s + _CONTROLLER_TIMEOUT_S:
                return False
        return True

    def _wait_until_closed(self, armed: list[RankCapture], reducers: Reducers) -> None:
        tidied_s, is_quiet = time.monotonic(), False
        looks = itertools.cycle(
            [*self._captures.values(), *[None] * (_LOOK_TICKS - len(self._captures))]
        )
        while not self._cancelled.wait(_TICK_S):
            if capture := next(looks):
                capture.look()
            # Loading their code may disturb the steps that are discarded, but not the others.
            if not is_quiet and (not armed or any(c.has_begun for c in armed)):
                reducers.suspend()
                is_quiet = True
            is_late = time.monotonic() >= self._close_at_s
            if all(c.ended.is_set() for c in armed) if armed else is_late:
                return
            if time.monotonic() - tidied_s > _HOUSEKEEPING_EVERY_S:
                self._housekeep()
                tidied_s = time.monotonic()

    def _housekeep(self) -> None:
        self._each(RankCapture.keep_alive)
        if not any(process.is_running() for process in self._task.ranks.values()):
            self.stop()
        if self._uploader is None or not self._uploader.is_alive():
            self._uploader = threading.Thread(target=self._upload_tables, daemon=True)
            self._uploader.start()

    def _upload_tables(self) -> None:
        """Upload the tables so far. On a thread, a store that hangs cannot hold the window open."""
        with contextlib.suppress(StoreError, OSError):
            self._spool.upload(f"*/{records.table_parts('[!.]*')}")

    def _result(self, rank: int, outside: dict[str, SamplerResult]) -> RankResult:
        capture = self._captures[rank]
        samplers = capture.results() | outside
        result = recording.rank_result(self._task.spec, rank, self._task.ranks[rank], samplers)
        if result.status != "ok":
            step = f" step {capture.progress.step}" if capture.progress else ""
            log.warning(
                "session %s rank %d%s: %s", self._task.session_id, rank, step, result.reason
            )
        return result

    def _deliver(self, results: list[RankResult], reducers: Reducers) -> None:
        self._stage = "reducing"
        recording.finish_digests(self._site, reducers)
        results = [recording.with_digest(self._site, self._task.spec, one) for one in results]
        artifacts = self._spool.artifacts()
        self._outcome = NodeOutcome(node=self._node, ranks=results, artifacts=artifacts)
        self._spool.seal(self._outcome)
        self._stage = "uploading"
        try:
            self._spool.upload()
        except StoreError as error:
            log.warning("session %s stays in the spool: %s", self._task.session_id, error)
            self._upload_error = str(error)
            self._spool.close()
        else:
            self._spool.remove()

    def _failure(self, error: Exception) -> NodeOutcome:
        node = self._node
        reason = f"the worker on {node} failed: {error}"
        if isinstance(error, OSError) and error.strerror:
            reason = f"the spool on {node} cannot be written: {error.strerror}"
        ranks = [
            RankResult(rank=rank, node=node, pid=process.pid, status="failed", reason=reason)
            for rank, process in self._task.ranks.items()
        ]
        return NodeOutcome(node=node, ranks=ranks, artifacts=[])

    def _each(self, action: Callable[[RankCapture], T]) -> dict[int, T]:
        with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
            return dict(zip(self._captures, pool.map(action, self._captures.values()), strict=True))


def _lock_rank(lock: socket.socket, rank: int, process: RankProcess) -> None:
    """Keep other sessions off a rank, whichever controller runs them, until `lock` is closed.

    An abstract socket's name needs no shared folder, and the kernel frees it if its holder dies.
    """
    try:
        lock.bind(f"\0orch-session-{process.pid}-{process.start_ticks}")
    except OSError:
        raise BusyError(f"rank {rank} is in another session") from None
