"""The controller's registry of every job that has an agent, which the workers keep up to date."""

import contextlib
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from orch.sessions.controller import Controller
from orch.sessions.launches import generations
from orch.sessions.runs import Run, group_runs, run_key
from orch_analysis.history.run import moment
from orch_analysis.schema.watch import Ending
from orch_storage import layout
from orch_workers.monitor.news import Brief, News, Request
from orch_workers.monitor.reports import Key, Orders, Placement, RankReport
from orch_workers.monitor.vitals import Vitals

RunKey = tuple[object, ...]

# A node with nothing to tell still answers this often, which keeps the metrics fresh. Each answer
# takes about 1 ms of the controller's one core.
_HOLD_S, _IDLE_HOLD_S, _LONGEST_HOLD_S, _HOLD_S_PER_NODE = 2, 10, 30, 0.015
_LATE_S, _ROLL_CALL_S_PER_NODE = 5, 0.0025
# A launch is named after its rank 0, which may be on a node that is yet to report.
_WAIT_FOR_RANK_0_S = 30
_FORGET_SILENT_NODE_S = 900


@dataclass
class Launch:
    """One start of a run's processes, ended or not."""

    name: str
    run: Run
    started_ns: int = 0
    endings: dict[int, Ending] = field(default_factory=dict)
    vitals: dict[str, Vitals] = field(default_factory=dict)
    """By node, of those that answer."""

    @property
    def job(self) -> str:
        return self.run.names[0]

    @property
    def has_ended(self) -> bool:
        return len(self.endings) == len(self.run.ranks)

    @property
    def ended_ns(self) -> int:
        return max((ending.time_ns for ending in self.endings.values()), default=0)

    @property
    def running(self) -> list[int]:
        ranks = self.run.ranks.items()
        return [r for r, one in ranks if one.node in self.vitals and r not in self.endings]

    @property
    def stepping(self) -> list[int]:
        """Return the running ranks of the leading role that have made steps."""
        return sorted(rank for one in self.vitals.values() for rank in one.stepping)

    @property
    def step(self) -> int:
        steps = [one.step for one in self.vitals.values()]
        return max(steps or [ending.step for ending in self.endings.values()], default=0)

    @property
    def step_s(self) -> float | None:
        return self.most(lambda one: one.step_s)

    @property
    def is_idle(self) -> bool:
        """Return whether it serves, and waits for work."""
        return self.run.serves and any(one.is_idle for one in self.vitals.values())

    @property
    def idle_s(self) -> float:
        """Return the longest that a rank has made no step, leaving out any that never makes one."""
        if self.run.serves:
            # While one rank waits for a request, its peers wait for that one.
            peers_s = 0 if self.is_idle else self.most(lambda one: one.peers_idle_s)
            return max(self.most(lambda one: one.idle_s) or 0, peers_s or 0)
        nodes = [one for one in self.vitals.values() if one.stepping] or self.vitals.values()
        return max((one.idle_s for one in nodes), default=0)

    def most(self, read: Callable[[Vitals], float | None]) -> float | None:
        """Return a figure's highest value on any node that has it."""
        values = map(read, list(self.vitals.values()))
        return max((value for value in values if value is not None), default=None)


@dataclass
class _Node:
    reports: dict[Key, RankReport] = field(default_factory=dict)
    places: dict[Key, Placement] = field(default_factory=dict)
    news: News | None = None
    """Its latest, unless it is silent."""
    heard_s: float = 0
    request: Request | None = None
    """The one that it has yet to answer."""
    due_s: float = 0


class Launches:
    """`brief` says what to ask a launch's nodes for."""

    def __init__(self, controller: Controller, brief: Callable[[Launch], Brief]) -> None:
        self.all: dict[str, Launch] = {}
        self._controller, self._clock, self._brief = controller, controller.clock, brief
        self._nodes: dict[str, _Node] = {}
        self._inbox: queue.SimpleQueue[tuple[str, Request, Future[News]]] = queue.SimpleQueue()
        self._nodes_of: dict[RunKey, set[str]] = defaultdict(set)
        self._names_of: dict[RunKey, list[str]] = {}
        self._unnamed_since_s: dict[RunKey, float] = {}
        self._briefs: dict[str, Brief] = {}
        self._settled: set[str] = set()
        self._stale: set[str] = set()
        """The nodes that have answered, or whose orders have changed."""
        self._roll_call_at_s = 0.0

    @property
    def answering(self) -> list[str]:
        return [name for name, node in list(self._nodes.items()) if node.news]

    @property
    def silent(self) -> list[str]:
        return [name for name, node in list(self._nodes.items()) if not node.news]

    @property
    def behind(self) -> list[str]:
        """Return the nodes that cannot store their histories."""
        return [
            name for name, node in list(self._nodes.items()) if node.news and node.news.is_behind
        ]

    def uploads(self) -> dict[str, int]:
        nodes = list(self._nodes.items())
        return {name: node.news.uploads for name, node in nodes if node.news}

    def nodes_of(self, job: str | None, run: str | None) -> set[str]:
        """Return the nodes on which the runs of that name or id are known to be."""
        runs = (one.run for one in self.all.values() if not one.has_ended)
        named = (one for one in runs if (job in one.names if job else one.id == run))
        return {process.node for one in named for process in one.ranks.values()}

    def take_news(self) -> set[str]:
        """Take in what the nodes have sent, and return the launches that it concerns."""
        now_s, moved, changed = self._clock.monotonic_s(), set(self._unnamed_since_s), set[str]()
        for name, news in self._answers():
            node = self._nodes[name]
            node.news = news
            if news:
                node.heard_s = now_s
                self._stale.add(name)
                moved |= self._take_ranks(name, news)
            changed |= self._take_vitals(name)
        if now_s >= self._roll_call_at_s:
            self._roll_call_at_s = now_s + max(_HOLD_S, len(self._nodes) * _ROLL_CALL_S_PER_NODE)
            for name in self._call_the_roll(now_s):
                if now_s - self._nodes[name].heard_s > _FORGET_SILENT_NODE_S:
                    moved |= self._replace_reports(name, {})
                changed |= self._take_vitals(name)
        return changed | self._regroup(moved) if moved else changed

    def ask(self, settled: set[str], rebriefed: set[str]) -> None:
        """Ask the nodes for their next news. They forget `settled` launches, once stored."""
        for name in (rebriefed | (settled ^ self._settled)) & self.all.keys():
            brief = self._brief(self.all[name])
            if brief != self._briefs.get(name) or (name in settled) != (name in self._settled):
                self._briefs[name] = brief
                self._stale |= {process.node for process in self.all[name].run.ranks.values()}
        self._settled, due, self._stale = settled, self._stale, set()
        for name in due & self._nodes.keys():
            self._send(name, self._nodes[name])

    def _call_the_roll(self, now_s: float) -> list[str]:
        """Note the nodes that have come, gone or failed to answer, and return the silent ones."""
        present = set(self._controller.cluster.nodes())
        self._nodes |= {name: _Node() for name in present - self._nodes.keys()}
        for name, node in list(self._nodes.items()):
            if name not in present and not node.reports:
                del self._nodes[name]
            elif node.request is None:
                self._stale.add(name)
            elif now_s > node.due_s:
                # It is not asked again, so that calls do not pile up before a node that has frozen.
                node.news = None
        return self.silent

    def _send(self, name: str, node: _Node) -> None:
        briefs = {
            launch: replace(
                self._briefs.get(launch, Brief()), has_lead=self._lead_node(launch) == name
            )
            for launch in {place.launch for place in node.places.values()}
        }
        url = self._controller.archive.store.url
        hold_s = max(
            _HOLD_S if node.reports else _IDLE_HOLD_S,
            min(len(self._nodes) * _HOLD_S_PER_NODE, _LONGEST_HOLD_S),
        )
        node.request = request = Request(
            orders=Orders(
                store_url=url, places=dict(node.places), settled=self._settled & briefs.keys()
            ),
            briefs=briefs,
            edition=node.news.edition if node.news else None,
            hold_s=hold_s,
        )
        node.due_s = self._clock.monotonic_s() + hold_s + _LATE_S
        call = self._controller.cluster.listen(name, request)
        call.add_done_callback(lambda done: self._inbox.put((name, request, done)))

    def _lead_node(self, name: str) -> str | None:
        if (launch := self.all.get(name)) is None:
            return None
        return next(
            (p.node for r, p in launch.run.leaders.items() if r not in launch.endings), None
        )

    def _answers(self) -> Iterator[tuple[str, News | None]]:
        """Yield each node that has answered, or with None, failed to."""
        with contextlib.suppress(queue.Empty):
            while True:
                name, request, call = self._inbox.get_nowait()
                if (node := self._nodes.get(name)) and node.request is request:
                    node.request = None
                    yield name, None if call.exception() else call.result()

    def _take_ranks(self, name: str, news: News) -> set[RunKey]:
        known = self._nodes[name].reports
        unseen = {
            k: known[k] for k in news.gone if k in known and known[k].launch not in self._settled
        }
        is_same = news.ranks is None and all(
            key in unseen and unseen[key].ending for key in news.gone
        )
        if is_same:
            return set()
        for report in (one for one in unseen.values() if one.ending is None):
            launch, pulse = self.all.get(report.launch or ""), report.pulse
            if launch and pulse and pulse.step:
                pulse = replace(pulse, step=max(launch.step, pulse.step))
            report.ending = Ending(time_ns=self._clock.time_ns(), pulse=pulse, was_seen=False)
        ranks = news.ranks
        if ranks is None:
            ranks = {key: one for key, one in known.items() if key not in news.gone}
        for key in ranks.keys() & known:
            ranks[key].launch = ranks[key].launch or known[key].launch
        return self._replace_reports(name, ranks | unseen)

    def _replace_reports(self, name: str, reports: dict[Key, RankReport]) -> set[RunKey]:
        node = self._nodes[name]
        before, after = (
            {run_key(one.process) for one in some.values()} for some in (node.reports, reports)
        )
        node.reports = reports
        node.places = {key: place for key, place in node.places.items() if key in reports}
        for key in before - after:
            self._nodes_of[key].discard(name)
        for key in after:
            self._nodes_of[key].add(name)
        return before | after

    def _take_vitals(self, name: str) -> set[str]:
        node = self._nodes[name]
        names = {place.launch for place in node.places.values()} & self.all.keys()
        for launch in (self.all[one] for one in names):
            if vitals := node.news and node.news.vitals.get(launch.name):
                # Other threads read it, so its size changes only by replacing it.
                if name not in launch.vitals:
                    launch.vitals = launch.vitals | {name: vitals}
                launch.vitals[name] = vitals
            elif name in launch.vitals:
                launch.vitals = {
                    other: one for other, one in launch.vitals.items() if other != name
                }
        return names

    def _regroup(self, keys: set[RunKey]) -> set[str]:
        """Work out again the launches of the runs whose ranks have changed."""
        old = {name for key in keys for name in self._names_of.pop(key, ())}
        found = {key: list(self._launches(key)) for key in keys}
        new = {launch.name: launch for some in found.values() for launch in some}
        self._names_of |= {key: [one.name for one in some] for key, some in found.items() if some}
        self.all = {name: one for name, one in self.all.items() if name not in old} | new
        for name in old - new.keys():
            self._briefs.pop(name, None)
        for key in (key for key in keys if not self._nodes_of[key]):
            del self._nodes_of[key]
        return set(new)

    def _launches(self, key: RunKey) -> Iterator[Launch]:
        nodes = {name: self._nodes[name] for name in self._nodes_of[key]}
        reports = (one for node in nodes.values() for one in node.reports.values())
        now_s = self._clock.monotonic_s()
        since_s = self._unnamed_since_s.pop(key, now_s)
        for generation in generations(one for one in reports if run_key(one.process) == key):
            by_process = {id(report.process): report for report in generation}
            for run in group_runs(report.process for report in generation):
                own = {rank: by_process[id(process)] for rank, process in run.ranks.items()}
                name = next((report.launch for report in own.values() if report.launch), None)
                if name is None and 0 not in own and now_s - since_s < _WAIT_FOR_RANK_0_S:
                    self._unnamed_since_s[key] = since_s
                    continue
                started_ns = own[min(own)].started_ns
                launch = Launch(
                    name or layout.launch_name(moment(started_ns), run.id), run, started_ns
                )
                launch.endings = {rank: one.ending for rank, one in own.items() if one.ending}
                for rank, process in run.ranks.items():
                    own[rank].launch, node = launch.name, nodes[process.node]
                    place = Placement(launch.name, rank, process.part)
                    if node.places.get((process.pid, process.start_ticks)) != place:
                        node.places[process.pid, process.start_ticks] = place
                        self._stale.add(process.node)
                    if node.news and launch.name in node.news.vitals:
                        launch.vitals[process.node] = node.news.vitals[launch.name]
                yield launch
