"""Closes a worker's open recordings and delivers them, when its node is about to end."""

import contextlib
import time

from orch_storage import leases
from orch_storage.errors import StoreError
from orch_storage.store import Store
from orch_workers.capture.task import NodeTask
from orch_workers.worker import Worker

_POLL_S = 0.1


class OpenRecordings:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._tasks: dict[str, NodeTask] = {}

    def add(self, task: NodeTask) -> None:
        for session_id in filter(self._is_over, list(self._tasks)):
            self._tasks.pop(session_id, None)
        self._tasks[task.session_id] = task

    def deliver(self) -> None:
        """Return once each is in the store, or else sealed in the spool for the next worker."""
        tasks = [task for task in list(self._tasks.values()) if not self._is_over(task.session_id)]
        for task in tasks:
            has_begun = self._states(task.session_id) != {"waiting"}
            (self._worker.stop if has_begun else self._worker.cancel)(task.session_id)
        for task in tasks:
            while not self._is_over(task.session_id):
                time.sleep(_POLL_S)
            # A controller may have given this node up, and would not look for its files again.
            with contextlib.suppress(StoreError):
                leases.hold(Store(task.store_url), task.prefix, None)

    def _is_over(self, session_id: str) -> bool:
        return self._states(session_id) <= {"done"}

    def _states(self, session_id: str) -> set[str]:
        with contextlib.suppress(LookupError):
            return {rank.state for rank in self._worker.progress(session_id, 0).ranks}
        return set()
