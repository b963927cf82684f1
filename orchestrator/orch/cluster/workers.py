"""The cluster on Ray: a worker actor on each node, and Ray tasks for the merge."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, ParamSpec

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orch.cluster.environment import NO_WORKER_RESOURCE
from orch.cluster.leaving import before_leaving
from orch.cluster.node import nodes_in_use
from orch.cluster.recordings import OpenRecordings
from orch.sessions.cluster import CALL_TIMEOUT_S, CALLS_AT_ONCE, Args, Cluster, Replies, T
from orch.sessions.tasks import RemoteExecutor
from orch_workers.agent_link import AgentStatus
from orch_workers.capture.task import NodeTask
from orch_workers.host import paths
from orch_workers.monitor.news import News, Request
from orch_workers.worker import Worker

P = ParamSpec("P")

_SILENT_S, _REST_AFTER_S = 5, 30
# Ray's list of nodes takes longer to read the longer it is.
_PLACE_S_PER_NODE = 0.01
# The watcher's calls serve as beats. Should they stop, a node still needs one every 15 s.
_BEAT_ALONE_AFTER_S = 8
_OTHER_VERSION = "cannot read the request, so it may run another orch version"


class WorkerActor(Worker):
    def __init__(self, node: str) -> None:
        paths.restore_home()
        super().__init__(node, paths.spool_dir())
        self._recordings = OpenRecordings(self)
        before_leaving(self._recordings.deliver)

    def prepare(self, task: NodeTask) -> dict[int, AgentStatus | None]:
        agents = super().prepare(task)
        self._recordings.add(task)
        return agents


class RayCluster(Cluster):
    """Needs a connected Ray. Workers outlive the controller and finish their uploads.

    An autoscaler never removes a node that has an actor. So on someone else's Ray, `is_guest`, a
    node with nothing to do loses its worker, until it gets work from Ray or a request comes.
    """

    def __init__(self, *, is_guest: bool) -> None:
        self._is_guest = is_guest
        self._lock = threading.Lock()
        self._workers: dict[str, tuple[str, Any]] = {}
        self._beats: dict[Any, tuple[str, float]] = {}
        """The unanswered ones, each with its node's id and the time that it was sent."""
        self._last_beat_s: dict[str, float] = {}
        self._needed_s: dict[str, float] = {}
        self._resting: set[str] = set()
        self._listening: dict[str, Future[News]] = {}
        self._at_work: set[str] = set()
        self._placed_s = time.monotonic()
        self.tasks = _RayTasks()
        self._place_workers()

    def nodes(self) -> list[str]:
        """Return the nodes that lived at the last beat, or at the last request to all."""
        return sorted(self._workers)

    def _place_workers(self) -> None:
        """Forget the dead nodes, and give a worker to any that is new or has a new id."""
        with self._lock:
            alive = _living_nodes()
            self._workers = {
                name: self._workers[name]
                if self._workers.get(name, ("",))[0] == node_id
                else (node_id, self._worker(name, node_id))
                for name, node_id in alive.items()
                if node_id not in self._resting
            }

    def call_each(
        self,
        method: Callable[[Worker, *Args], T],
        args_by_node: Mapping[str, tuple[*Args]],
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> Replies[T]:
        return self._call(method, args_by_node, timeout_s, skips_silent=False)

    def ask_all(
        self, method: Callable[[Worker, *Args], T], *args: *Args, timeout_s: float = CALL_TIMEOUT_S
    ) -> Replies[T]:
        """Wake the nodes that have no worker, and do not wait for those that have gone silent."""
        with self._lock:
            self._resting, self._needed_s = set(), dict.fromkeys(self._needed_s, time.monotonic())
        self._place_workers()
        return self._call(method, dict.fromkeys(self.nodes(), args), timeout_s, skips_silent=True)

    def _call(
        self,
        method: Callable[[Worker, *Args], T],
        args_by_node: Mapping[str, tuple[*Args]],
        timeout_s: float,
        *,
        skips_silent: bool,
    ) -> Replies[T]:
        workers, replies, began_s = self._workers, Replies[T](), time.monotonic()
        replies.errors = {n: f"node {n} left the cluster" for n in args_by_node.keys() - workers}
        calls = {
            node: getattr(workers[node][1], method.__name__).remote(*args_by_node[node])
            for node in args_by_node.keys() & workers
        }
        while (left_s := began_s + timeout_s - time.monotonic()) > 0:
            given_up = self._silent() if skips_silent else set()
            awaited = {
                call: workers[n] for n, call in calls.items() if workers[n][0] not in given_up
            }
            _, late = ray.wait(list(awaited), num_returns=len(awaited) or 1, timeout=min(left_s, 1))
            if not late:
                break
            if skips_silent:
                self._send_beats(awaited[call] for call in late)
        for node, call in calls.items():
            try:
                replies.values[node] = ray.get(call, timeout=0)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, ray.exceptions.RaySystemError):
                    replies.errors[node] = f"the worker on {node} {_OTHER_VERSION}"
                else:
                    replies.add_exception(node, error.cause)
            except ray.exceptions.GetTimeoutError:
                waited_s = timeout_s if left_s <= 0 else _SILENT_S
                replies.errors[node] = f"the worker on {node} did not answer in {waited_s:.0f} s"
            except ray.exceptions.RayError:
                replies.errors[node] = f"the worker on {node} died or was cut off"
        return replies

    def listen(self, node: str, request: Request) -> Future[News]:
        if (found := self._workers.get(node)) is None:
            failed: Future[News] = Future()
            failed.set_exception(LookupError(f"node {node} left the cluster"))
            return failed
        node_id, worker = found
        call: Future[News] = worker.news.remote(request).future()
        self._listening[node_id] = call
        call.add_done_callback(lambda done: self._note_news(node_id, done))
        return call

    def _note_news(self, node_id: str, call: Future[News]) -> None:
        """Count an answer as a beat. After a failure, beats find out what became of the worker."""
        if self._listening.get(node_id) is call:
            del self._listening[node_id]
        if call.exception() is None:
            self._last_beat_s[node_id] = now_s = time.monotonic()
            has_work = call.result().has_work
            (self._at_work.add if has_work else self._at_work.discard)(node_id)
            self._needed_s[node_id] = now_s if has_work else self._needed_s.get(node_id, now_s)

    def _silent(self) -> set[str]:
        """Return the ids of the nodes that used to answer, and have left a beat waiting."""
        now_s = time.monotonic()
        overdue = {
            node for node, sent_s in self._beats.copy().values() if now_s - sent_s > _SILENT_S
        }
        return overdue & self._needed_s.keys()

    def departed(self) -> list[str]:
        nodes = [n for n in ray.nodes() if NO_WORKER_RESOURCE not in n["Resources"]]
        return sorted({_name(n) for n in nodes} - {_name(n) for n in nodes if n["Alive"]})

    def beat(self) -> None:
        """Give new nodes their workers, and see that every worker is told that we live."""
        calls = list(self._beats)
        done, _ = ray.wait(calls, num_returns=len(calls) or 1, timeout=0)
        dead, now_s = set(), time.monotonic()
        for call in done:
            node_id = self._beats.pop(call)[0]
            try:
                if ray.get(call) or node_id not in self._needed_s:
                    self._needed_s[node_id] = now_s
            except ray.exceptions.RayError as error:
                self._needed_s.pop(node_id, None)
                self._last_beat_s.pop(node_id, None)
                # Ray restarts a worker that has crashed, but not one that failed to start.
                dead |= {node_id} if isinstance(error, ray.exceptions.ActorDiedError) else set()
        with self._lock:
            self._workers = {n: w for n, w in self._workers.items() if w[0] not in dead}
            if self._is_guest:
                self._rest_idle_nodes(now_s)
        if dead or now_s - self._placed_s >= len(self._workers) * _PLACE_S_PER_NODE:
            self._placed_s = now_s
            self._place_workers()
        self._send_beats(
            (node_id, worker)
            for node_id, worker in self._workers.values()
            if node_id not in self._listening
            if now_s - self._last_beat_s.get(node_id, -math.inf) > _BEAT_ALONE_AFTER_S
        )

    def _send_beats(self, workers: Iterable[tuple[str, Any]]) -> None:
        # One at a time to each, so that they do not pile up before a silent node.
        busy = {node_id for node_id, _ in self._beats.copy().values()}
        for node_id, worker in workers:
            if node_id not in busy:
                self._note_beat(node_id, worker.beat.remote())

    def _note_beat(self, node_id: str, call: Any) -> None:
        self._last_beat_s[node_id] = sent_s = time.monotonic()
        self._beats[call] = node_id, sent_s

    def _rest_idle_nodes(self, now_s: float) -> None:
        in_use = nodes_in_use() | self._at_work
        self._resting -= in_use
        for node_id, worker in self._workers.values():
            if node_id in in_use and node_id in self._needed_s:
                self._needed_s[node_id] = now_s
            elif now_s - self._needed_s.get(node_id, now_s) > _REST_AFTER_S:
                ray.kill(worker)
                self._resting.add(node_id)
                del self._needed_s[node_id]

    def dismiss_workers(self) -> None:
        """End the workers, for a Ray cluster that goes on without orch."""
        for _, worker in self._workers.values():
            ray.kill(worker)

    def _worker(self, name: str, node_id: str) -> Any:
        options = {
            "name": f"worker-{node_id}",
            "namespace": "orch",
            "get_if_exists": True,
            "lifetime": "detached",
            "num_cpus": 0,
            "max_concurrency": CALLS_AT_ONCE,
            "max_restarts": -1,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        }
        return ray.remote(WorkerActor).options(**options).remote(name)


class _RayTasks(RemoteExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        call = _task.remote(fn, *args, **kwargs)
        future: Future[T] = call.future()
        # Cancelling Ray's future does nothing to its task.
        future.add_done_callback(lambda ended: ended.cancelled() and ray.cancel(call))
        return future


def _run(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    paths.restore_home()
    return function(*args, **kwargs)


_task = ray.remote(max_retries=1)(_run)


def _living_nodes() -> dict[str, str]:
    """Return node ids by name. Nodes that share a name are told apart by their addresses."""
    found: dict[str, str] = {}
    nodes = [n for n in ray.nodes() if n["Alive"] and NO_WORKER_RESOURCE not in n["Resources"]]
    names = Counter(map(_name, nodes))
    for node in nodes:
        name = _name(node)
        unique = name if names[name] == 1 else f"{name}-{node['NodeManagerAddress']}"
        found[unique] = node["NodeID"]
    return found


def _name(node: Mapping[str, Any]) -> str:
    """Return the name that the node was given, or its host's. Ray would use its address."""
    was_named = node["NodeName"] != node["NodeManagerAddress"]
    return str(node["NodeName"] if was_named else node["NodeManagerHostname"])
