"""Keeps the controller's picture of every job that has an agent, from the workers' reports."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from orch.sessions.controller import Controller
from orch.sessions.launches import generations
from orch.sessions.runs import Run, group_runs
from orch_analysis.align.steps import common_numbers
from orch_analysis.history.run import moment
from orch_analysis.schema.records import finished, step_spans
from orch_analysis.schema.watch import Ending, Pulse
from orch_storage import layout
from orch_workers.monitor.node import Key, Orders, Placement, RankReport
from orch_workers.worker import Worker

_REPORT_TIMEOUT_S = 5
# A launch is named after its rank 0, which may be on a node that is yet to report.
_WAIT_FOR_RANK_0_S = 30
_FORGET_SILENT_NODE_S = 900


@dataclass
class Launch:
    """One start of a run's processes, with the latest report of each rank, ended or not."""

    name: str
    run: Run
    reports: dict[int, RankReport]
    silent: set[int]
    """The ranks whose node did not answer this time."""

    @property
    def job(self) -> str:
        return self.run.names[0]

    @property
    def endings(self) -> dict[int, Ending]:
        return {rank: report.ending for rank, report in self.reports.items() if report.ending}

    @property
    def has_ended(self) -> bool:
        return len(self.endings) == len(self.reports)

    @property
    def ended_ns(self) -> int:
        return max((ending.time_ns for ending in self.endings.values()), default=0)

    @property
    def running(self) -> dict[int, RankReport]:
        reports = self.reports.items()
        return {rank: one for rank, one in reports if not one.ending and rank not in self.silent}

    @property
    def pulses(self) -> dict[int, Pulse]:
        """Return the pulses of the running ranks that have made steps."""
        running = ((r, one) for r, one in self.running.items() if r in self.run.leaders)
        return {rank: one.pulse for rank, one in running if one.pulse and one.pulse.boundaries}

    @property
    def step(self) -> int:
        return max(
            (report.pulse.step for report in self.reports.values() if report.pulse), default=0
        )

    @property
    def step_s(self) -> float | None:
        return max(filter(None, map(median_step_s, self.pulses.values())), default=None)

    @property
    def idle_s(self) -> float:
        """Return the longest that a rank has made no step, leaving out any that never makes one."""
        running = self.running
        if self.run.serves:
            # While one waits for a request, its peers wait for that one.
            is_idle = any(one.awaits == "work" for one in running.values())
            due = (one for one in running.values() if not (is_idle and one.awaits == "peers"))
            return max((one.idle_s for one in due), default=0)
        leaders = self.pulses or running.keys() & self.run.leaders
        return max((running[rank].idle_s for rank in leaders), default=0)

    def lag_s(self) -> float | None:
        """Return how long after the first rank the last one ends a step."""
        boundaries = {rank: finished(pulse.boundaries) for rank, pulse in self.pulses.items()}
        numbers, ends_ns = common_numbers(boundaries), defaultdict(list)
        for rank, own in boundaries.items():
            for boundary in own:
                ends_ns[numbers[rank].get(boundary.step)].append(boundary.finished_ns)
        ends_ns.pop(None, None)
        shared = [times for times in ends_ns.values() if len(times) == len(boundaries)]
        return median(max(times) - min(times) for times in shared) / 1e9 if shared else None


def median_step_s(pulse: Pulse) -> float | None:
    """Return the median of the rank's last few steps."""
    lengths_ms = [span.ms for span in step_spans(pulse.boundaries)]
    return median(lengths_ms) / 1000 if lengths_ms else None


class Launches:
    def __init__(self, controller: Controller) -> None:
        self.all: dict[str, Launch] = {}
        self.answering: list[str] = []
        self.silent: list[str] = []
        self.behind: list[str] = []
        """The nodes that cannot store their histories."""
        self._controller, self._clock = controller, controller.clock
        self._reports: dict[str, dict[Key, RankReport]] = {}
        self._places: dict[str, dict[Key, Placement]] = {}
        self._heard_s: dict[str, float] = {}
        self._unnamed_since_s: dict[str, float] = {}

    @property
    def has_ranks(self) -> bool:
        """Whether any node follows a rank, even one whose launch has no name yet."""
        return any(self._reports.values())

    def refresh(self, settled: set[str]) -> None:
        """Ask the workers. They forget the ranks of `settled` launches, once those are stored."""
        cluster, now_s = self._controller.cluster, self._clock.monotonic_s()
        url = self._controller.archive.store.url
        orders = {
            node: (Orders(store_url=url, places=self._places.get(node, {}), settled=settled),)
            for node in cluster.nodes()
        }
        replies = cluster.call_each(Worker.monitor, orders, _REPORT_TIMEOUT_S)
        for node, reply in replies.values.items():
            known = self._reports.get(node, {})
            unseen = {key: known[key] for key in reply.gone if known[key].launch not in settled}
            for report in unseen.values():
                report.ending = report.ending or Ending(
                    time_ns=self._clock.time_ns(), pulse=report.pulse, was_seen=False
                )
            for key in reply.ranks.keys() & known:
                reply.ranks[key].launch = reply.ranks[key].launch or known[key].launch
            self._reports[node], self._heard_s[node] = reply.ranks | unseen, now_s
        for node in [n for n, s in self._heard_s.items() if now_s - s > _FORGET_SILENT_NODE_S]:
            del self._reports[node], self._heard_s[node]
        self.answering = sorted(replies.values)
        self.silent = sorted((orders.keys() | self._reports.keys()) - replies.values.keys())
        self.behind = [node for node, reply in replies.values.items() if reply.is_behind]
        self.all = {launch.name: launch for launch in self._launches()}

    def _launches(self) -> Iterator[Launch]:
        reports = [report for own in self._reports.values() for report in own.values()]
        now_s, unnamed, silent = self._clock.monotonic_s(), {}, set(self.silent)
        self._places = defaultdict(dict)
        for generation in generations(reports):
            by_process = {id(report.process): report for report in generation}
            for run in group_runs(report.process for report in generation):
                own = {rank: by_process[id(process)] for rank, process in run.ranks.items()}
                name = next((report.launch for report in own.values() if report.launch), None)
                since_s = self._unnamed_since_s.get(run.id, now_s)
                if name is None and 0 not in own and now_s - since_s < _WAIT_FOR_RANK_0_S:
                    unnamed[run.id] = since_s
                    continue
                name = name or layout.launch_name(moment(own[min(own)].started_ns), run.id)
                for rank, process in run.ranks.items():
                    own[rank].launch = name
                    self._places[process.node][process.pid, process.start_ticks] = Placement(
                        name, rank, process.part
                    )
                yield Launch(name, run, own, {r for r, p in run.ranks.items() if p.node in silent})
        self._unnamed_since_s = unnamed
