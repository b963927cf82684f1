"""The controller's own detector, watching a simulated run."""

import math
from types import SimpleNamespace

from orch.sessions.runs import group_runs
from orch.triggers.detector import Detector, follow_up_s
from orch.triggers.launches import Launch
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.hang import HangCheck
from orch_analysis.schema.records import Boundary
from orch_analysis.schema.watch import Pulse
from orch_workers.discovery import RankProcess
from orch_workers.monitor.news import Brief, Newsroom, Request
from orch_workers.monitor.reports import NodeReport, Orders, Placement, RankReport
from tests.support.simulated_run import START_NS


def rank_process(rank, world_size, **changes):
    fields = dict.fromkeys(RankProcess.__struct_fields__) | {"names": ["train"], "restart": 0}
    fields |= {"rendezvous": "", "step": 0}
    fields |= {"node": "node", "scope": "team", "pid": 100 + rank, "start_ticks": 1}
    return RankProcess(**fields | {"rank": rank, "world_size": world_size} | changes)


class SimulatedWatch:
    """Stands in for the controller and its list of incidents.

    It has no stacks to diagnose a hang from, so it counts the times at which it was asked to.
    """

    def __init__(self, run):
        self.run, self.incidents, self.hang_checks_s, self.reads = run, [], [], 0
        self.clock = self
        size = len(run.records)
        [self._run] = group_runs(rank_process(rank, size) for rank in range(size))
        self._newsroom = Newsroom(self._report, self.histories, self.monotonic_s)
        self.restart()
        run.on_tick = self._tick

    def restart(self):
        self._detector = Detector(self, self)

    def monotonic_s(self):
        return (self.run.tick_ns - START_NS) / 1e9

    def histories(self, ranks):
        self.reads += len(ranks)
        return {rank: reduce_history(self.run.history(rank)) for rank in ranks}

    def watch_for_hang(self, run, patience_s):
        self.hang_checks_s.append((self.run.tick_ns - self.run.now_ns) / 1e9)
        return HangCheck(world_size=run.world_size, looks=[[], []])

    def of(self, launch):
        return self.incidents

    def open(self, launch, alarm, evidence):
        self.incidents.append(
            SimpleNamespace(
                kind=alarm.kind,
                since_step=alarm.finding.since_step,
                seen_step=launch.step,
                first_finding=alarm.finding,
                was_ms=alarm.was_ms,
                closed=alarm.kind == "stall",
            )
        )

    def close(self, incident, note=None):
        incident.closed = True

    def reopen(self, incident):
        incident.closed = False

    def _tick(self):
        places = {(p.pid, 1): Placement("launch", rank) for rank, p in self._run.ranks.items()}
        brief = Brief(is_watched=True, has_lead=True, follow_up_s=follow_up_s(self.incidents))
        orders = Orders(store_url="", places=places, settled=set())
        request = Request(orders=orders, briefs={"launch": brief}, edition=None, hold_s=0)
        self._newsroom.take(request)
        self._newsroom.check()
        # The share of lost time is read every half minute, and no incident depends on it.
        self._newsroom._lookouts["launch"].lost_at_s = math.inf
        vitals = self._newsroom.news(request, is_due=True).vitals["launch"]
        launch = Launch("launch", self._run, vitals={"node": vitals})
        if task := self._detector.next_task(launch):
            task(launch)

    def _report(self, orders):
        run = self.run
        boundaries = [Boundary(*end) for end in run.ends]
        reports = {}
        for rank, process in self._run.ranks.items():
            sizes = run.memory(rank)
            pulse = Pulse(
                time_ns=run.tick_ns,
                step=run.step,
                boundaries=boundaries,
                host_bytes=sizes["host_bytes"] + (sizes.get("loader_bytes") or 0),
                gpu_bytes=sizes["gpu_bytes"],
            )
            reports[process.pid, 1] = RankReport(
                process=process,
                started_ns=START_NS,
                launch="launch",
                pulse=pulse,
                idle_s=(run.tick_ns - run.now_ns) / 1e9,
                still_s=0,
                ending=None,
            )
        return NodeReport(ranks=reports, gone=[], is_behind=False)
