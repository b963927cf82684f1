"""Runs a controller on simulated nodes, and prints its CPU time and how many calls it makes.

It also runs on the release that polled, so it imports nothing of the tests'. Calls and answers are
pickled, as Ray's are. Ray's own time for each call is left out, and so is the nodes'.
"""

import contextlib
import json
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from orch.sessions.cluster import Cluster, Replies
from orch.sessions.controller import Controller
from orch.sessions.lifecycle import Clock
from orch.settings import WatchOptions
from orch.triggers.watch import Watcher
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.history import Segment
from orch_analysis.schema.records import Boundary
from orch_analysis.schema.watch import Pulse
from orch_storage.archive import Archive
from orch_storage.store import Store
from orch_workers.capture.task import Unfinished
from orch_workers.discovery import RankProcess
from orch_workers.monitor.node import NodeReport, RankReport
from orch_workers.spec import SessionSpec

RANKS, NODES_A_JOB, SETTLING_S, WATCHED_S = 8, 20, 40, 120
START_NS, SECOND_NS = 1_700_000_000 * 10**9, 10**9


class Node:
    def __init__(self, world: "World", number: int) -> None:
        job, first = number // NODES_A_JOB, number % NODES_A_JOB * RANKS
        same: dict[str, Any] = dict.fromkeys(("script", "cwd", "visible_gpus", "agent"))
        same |= {"node": str(number), "names": [f"job-{job}"], "rendezvous": str(job)}
        same |= {"scope": "team", "start_ticks": 1, "restart": 0, "launcher": "", "has_agent": True}
        self.processes = [
            RankProcess(pid=n, rank=first + n, world_size=RANKS * NODES_A_JOB, **same)
            for n in range(RANKS)
        ]
        self._world = world
        self.newsroom: Any = None
        self.call: Any = None

    def monitor(self, orders: Any) -> NodeReport:
        same: dict[str, Any] = {"idle_s": 0, "still_s": 0, "ending": None, "started_ns": START_NS}
        ranks = {
            (one.pid, 1): RankReport(
                process=one,
                launch=orders.places.get((one.pid, 1), [None])[0],
                pulse=self._world.pulse,
                **same,
            )
            for one in self.processes
        }
        return NodeReport(ranks=ranks, gone=[], is_behind=False)

    def answer(self) -> tuple[Future[Any], bytes] | None:
        if self.call:
            request, due_s, call = self.call
            self.newsroom.check()
            if news := self.newsroom.news(request, is_due=self._world.now_s >= due_s):
                self.call = None
                return call, pickle.dumps(news)
        return None

    def histories(self, ranks: dict[int, RankProcess]) -> dict[int, HistoryDigest]:
        return dict.fromkeys(ranks, self._world.history)

    def lost_pcts(self, processes: dict[str, RankProcess]) -> dict[str, float]:
        return dict.fromkeys(processes, 0.0)

    def ranks(self) -> list[RankProcess]:
        return self.processes

    def unfinished(self) -> Unfinished:
        return Unfinished([], 0)


class World(Cluster, Clock):
    def __init__(self, count: int) -> None:
        self.now_s, self.calls, self.others_s = 0.0, 0, 0.0
        self.by_name = {str(number): Node(self, number) for number in range(count)}

    @contextlib.contextmanager
    def elsewhere(self) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        self.others_s += time.thread_time() - began_s

    def advance(self, seconds: float) -> None:
        self.now_s += seconds
        step = 100 + int(self.now_s)
        ends = [Boundary(n, START_NS + n * SECOND_NS) for n in range(step - 7, step + 1)]
        self.pulse = Pulse(time_ns=ends[-1].time_ns, step=step, boundaries=ends)
        starts = ((n, START_NS + n * SECOND_NS) for n in range(step - 100, step))
        segments = [Segment(n, 1, at_ns, SECOND_NS, 0, 0, 0, []) for n, at_ns in starts]
        self.history = HistoryDigest(time_ns=ends[-1].time_ns, segments=segments, places=[])
        with self.elsewhere():
            answers = [one.answer() for one in self.by_name.values() if self.now_s % 2 == 0]
        for call, data in filter(None, answers):
            call.set_result(pickle.loads(data))

    def listen(self, node: str, request: Any) -> Future[Any]:
        from orch_workers.monitor.news import Newsroom

        own, data = self.by_name[node], pickle.dumps(request)
        self.calls += 1
        with self.elsewhere():
            own.newsroom = own.newsroom or Newsroom(own.monitor, own.histories, self.monotonic_s)
            own.newsroom.take(request := pickle.loads(data))
            own.call = request, self.now_s + request.hold_s, (call := Future[Any]())
        return call

    def call_each(self, method: Any, args_by_node: Any, timeout_s: float = 0) -> Replies[Any]:
        replies = Replies[Any]()
        for node, args in args_by_node.items():
            self.calls += 1
            data = pickle.dumps(args)
            with self.elsewhere():
                data = pickle.dumps(
                    getattr(self.by_name[node], method.__name__)(*pickle.loads(data))
                )
            replies.values[node] = pickle.loads(data)
        return replies

    def nodes(self) -> list[str]:
        return sorted(self.by_name)

    def departed(self) -> list[str]:
        return []

    def monotonic_s(self) -> float:
        return self.now_s

    def time_ns(self) -> int:
        return START_NS + round((100 + self.now_s) * SECOND_NS)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        return False


def main(count: int, folder: str) -> dict[str, float]:
    world, chores = World(count), list[list[Any]]()

    class Stepped(Controller):
        def repeat(self, chore: Callable[[], object], every_s: Any) -> None:
            chores.append([chore, every_s, 0])

    def run_for(seconds: int) -> None:
        for _ in range(2 * seconds):
            world.advance(0.5)
            for entry in (one for one in chores if world.now_s >= one[2]):
                entry[0]()
                entry[2] = world.now_s + (entry[1]() if callable(entry[1]) else entry[1])

    def cost(action: Callable[[], object]) -> tuple[float, int]:
        before_s, calls = time.process_time() - world.others_s, world.calls
        action()
        return time.process_time() - world.others_s - before_s, world.calls - calls

    controller = Stepped(Archive(Store(folder)), world, world, any_process=False, lasting=True)
    watcher = Watcher(controller, WatchOptions(watch=True), "")
    run_for(SETTLING_S)
    assert len(watcher.launches.all) == count // NODES_A_JOB
    watch_s, watch_calls = cost(lambda: run_for(WATCHED_S))
    select_s, select_calls = min(
        cost(lambda: controller.select(SessionSpec(job="job-0"))) for _ in range(5)
    )
    return {
        "watch_share": watch_s / WATCHED_S,
        "calls_per_s": watch_calls / WATCHED_S,
        "select_s": select_s,
        "select_calls": select_calls,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch:
        print(json.dumps(main(int(sys.argv[1]), scratch)))
