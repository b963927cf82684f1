"""A real controller, watcher and newsrooms on a simulated clock, over simulated nodes and runs."""

import itertools
import pickle
import threading
from concurrent.futures import Future

from orch.sessions.cluster import Cluster, Replies
from orch.sessions.controller import Controller
from orch.sessions.lifecycle import Clock
from orch.settings import WatchOptions
from orch.triggers.watch import Watcher
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.hang import Raised
from orch_analysis.schema.records import Boundary
from orch_analysis.schema.watch import Ending, Pulse
from orch_storage.archive import Archive
from orch_storage.errors import StoreError
from orch_storage.store import Store
from orch_workers.capture.task import Unfinished
from orch_workers.monitor.news import Newsroom
from orch_workers.monitor.reports import NodeReport, RankReport
from orch_workers.worker import Worker
from tests.support import simulated_run as sim
from tests.support.simulated_watch import rank_process

TICK_S = 2


class Job:
    """One launch, with a rank on each of `nodes`. Rank 1 is slow while `is_slow` is set."""

    pids = itertools.count(100)

    def __init__(self, name, port, nodes, now_ns):
        self.name, self.port, self.started_ns = name, port, now_ns
        self.is_slow, self.endings = False, {}
        self.run = sim.SimulatedRun(
            ranks=len(nodes),
            step_ms=500,
            seed=now_ns,
            extra=lambda _, rank: [(sim.UPLOAD, 200)] * (self.is_slow and rank == 1),
        )
        self.run.now_ns, self.run._due = now_ns, [(now_ns, False)] * len(nodes)
        where = {"names": [name], "rendezvous": f"head:{port}", "launcher": str(now_ns)}
        self.processes = [
            rank_process(rank, len(nodes), node=node, pid=next(self.pids), **where)
            for rank, node in enumerate(nodes)
        ]

    def pulse(self, now_ns):
        boundaries = [Boundary(*end) for end in self.run.ends]
        return Pulse(time_ns=now_ns, step=self.run.step, boundaries=boundaries)

    def crash(self, now_ns, error="KeyError"):
        for rank in range(len(self.processes)):
            pulse = self.pulse(now_ns)
            if rank == 1:
                pulse.raised = Raised(name=error, message="", frames=list(sim.UPLOAD))
            code, time_ns = (1, now_ns) if rank == 1 else (-15, now_ns + 10**9)
            self.endings[rank] = Ending(time_ns=time_ns, pulse=pulse, exit_code=code)


class Node:
    def __init__(self, world):
        self.ranks, self._world = {}, world
        self.restart()

    def restart(self):
        self.is_up, self.call, self._names = True, None, {}
        self.ranks = {key: one for key, one in self.ranks.items() if not one[0].endings}
        self.newsroom = Newsroom(self.report, self.histories, self._world.monotonic_s)

    def report(self, orders):
        self._names |= {key: place.launch for key, place in orders.places.items()}
        self.ranks = {
            k: v for k, v in self.ranks.items() if self._names.get(k) not in orders.settled
        }
        now_ns = self._world.time_ns()
        ranks = {
            key: RankReport(
                process=job.processes[rank],
                started_ns=job.started_ns,
                launch=self._names.get(key),
                pulse=job.pulse(now_ns),
                idle_s=0,
                still_s=0,
                ending=job.endings.get(rank),
            )
            for key, (job, rank) in self.ranks.items()
        }
        return NodeReport(ranks=ranks, gone=sorted(orders.places.keys() - ranks), is_behind=False)

    def histories(self, processes):
        runs = {r: self.ranks[p.pid, p.start_ticks][0].run for r, p in processes.items()}
        return {rank: reduce_history(run.history(rank)) for rank, run in runs.items()}

    def answer(self):
        if self.is_up and self.call:
            request, due_s, call = self.call
            self.newsroom.check()
            if news := self.newsroom.news(request, is_due=self._world.monotonic_s() >= due_s):
                self.call = None
                call.set_result(pickle.loads(pickle.dumps(news)))


class FailingStore(Store):
    """Refuses every key that holds the text `refused`."""

    refused = None

    def _explained(self, action, key=""):
        if self.refused is not None and self.refused in key:
            raise StoreError("The store is away.")
        return super()._explained(action, key)


class AtOnce:
    def submit(self, function, *args):
        done = Future()
        done.set_result(function(*args))
        return done


class SteppedController(Controller):
    """Runs its chores only when it is told to."""

    def __init__(self, world):
        self._chores = []
        super().__init__(Archive(world.store), world, world, any_process=False, lasting=True)

    def repeat(self, chore, every_s):
        self._chores.append([chore, every_s, 0])

    def run_chores(self):
        for entry in self._chores:
            chore, every_s, due_s = entry
            if self.clock.monotonic_s() >= due_s:
                entry[2] = self.clock.monotonic_s() + every_s
                try:
                    chore()
                except StoreError:
                    continue


class World(Cluster, Clock):
    def __init__(self, folder, node_count, webhook=None):
        self.store, self.jobs, self.tasks, self._now_s = FailingStore(str(folder)), [], None, 0
        self.by_name = {f"node-{number}": Node(self) for number in range(node_count)}
        self._options = WatchOptions(watch=True, webhook=webhook, capture_share=0)
        self.restart_controller()

    def restart_controller(self):
        self.controller = SteppedController(self)
        self.watcher = Watcher(self.controller, self._options, "http://head")
        self.watcher._pool = AtOnce()

    def start(self, name, port, nodes):
        self.jobs.append(job := Job(name, port, nodes, self.time_ns()))
        for rank, process in enumerate(job.processes):
            self.by_name[process.node].ranks[process.pid, process.start_ticks] = job, rank
        return job

    def advance(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self._now_s += TICK_S
            self.jobs = [job for job in self.jobs if not job.endings]
            for job in self.jobs:
                while job.run.now_ns < self.time_ns():
                    job.run.advance(1)
            for node in self.by_name.values():
                node.answer()
            if self.controller:
                self.controller.run_chores()
            for thread in threading.enumerate():
                if thread.name == "orch-incident":
                    thread.join()

    def time_ns(self):
        return sim.START_NS + self._now_s * 10**9

    def monotonic_s(self):
        return self._now_s

    def wait(self, event, seconds):
        return False

    def nodes(self):
        return list(self.by_name)

    def departed(self):
        return []

    def listen(self, node, request):
        own, call = self.by_name[node], Future()
        if own.is_up:
            own.newsroom.take(request)
            own.call = request, self._now_s + request.hold_s, call
        else:
            call.set_exception(LookupError("the worker died"))
        return call

    def stop_worker(self, name):
        node = self.by_name[name]
        node.is_up = False
        if node.call:
            node.call[2].set_exception(LookupError("the worker died"))
            node.call = None

    def call_each(self, method, args_by_node, timeout_s=0):
        replies = Replies()
        for name, args in args_by_node.items():
            node = self.by_name[name]
            if not node.is_up:
                replies.errors[name] = "the worker died"
            elif method is Worker.histories:
                replies.values[name] = node.histories(*args)
            elif method is Worker.ranks:
                running = (one for one in node.ranks.values() if not one[0].endings)
                replies.values[name] = [job.processes[rank] for job, rank in running]
            else:
                replies.values[name] = {Worker.unfinished: Unfinished([], 0)}[method]
        return replies
