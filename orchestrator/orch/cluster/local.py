"""A cluster of this machine alone. Its worker and the merge run on threads of this process."""

import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from orch.sessions.cluster import CALL_TIMEOUT_S, CALLS_AT_ONCE, Args, Cluster, Replies, T
from orch_workers.monitor.news import News, Request
from orch_workers.worker import Worker


class LocalCluster(Cluster):
    """One node has nothing to schedule, and starting Ray would delay its verdict by seconds."""

    def __init__(self, spool: Path, node: str | None = None) -> None:
        self._node = node or socket.gethostname()
        self.worker = Worker(self._node, spool)
        self.tasks = ThreadPoolExecutor(thread_name_prefix="orch-merge")
        self._calls = ThreadPoolExecutor(CALLS_AT_ONCE, "orch-worker")

    def nodes(self) -> list[str]:
        return [self._node]

    def departed(self) -> list[str]:
        return []

    def listen(self, node: str, request: Request) -> Future[News]:
        return self._calls.submit(self.worker.news, request)

    def call_each(
        self,
        method: Callable[[Worker, *Args], T],
        args_by_node: Mapping[str, tuple[*Args]],
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> Replies[T]:
        replies = Replies[T]()
        for node, args in args_by_node.items():
            call = self._calls.submit(method, self.worker, *args)
            if not wait([call], timeout_s).done:
                replies.errors[node] = f"the worker on {node} did not answer in {timeout_s:.0f} s"
            elif error := call.exception():
                replies.add_exception(node, error)
            else:
                replies.values[node] = call.result()
        return replies
