"""Runs the cheap checks on a node's launches, and tells the controller only what has changed.

Reading every rank's history is costly, so it goes in stages. Pulses say when to read one rank's,
and that says when the controller should read them all.
"""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.ledger.limits import WARM_UP_STEPS
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.verdict import alarms
from orch_workers.discovery import RankProcess
from orch_workers.monitor.reports import Key, NodeReport, Orders, RankReport
from orch_workers.monitor.tripwire import LATEST_S, Tripwire
from orch_workers.monitor.vitals import Vitals, pulses_of, vitals_of

Read = Callable[[dict[int, RankProcess]], Mapping[int, HistoryDigest | str]]

_LOST_TIME_EVERY_S = 30
# How often a launch that makes no steps is reported.
_STALLED_EVERY_S = 2


class Brief(Struct, kw_only=True, omit_defaults=True):
    """What a controller wants to know of one launch."""

    is_watched: bool = False
    has_lead: bool = False
    """This node has the rank whose steps stand for the launch's."""
    follow_up_s: float | None = None
    """While an incident is open: how often its history is to be read, whatever that shows."""


class Request(Struct, kw_only=True):
    orders: Orders
    briefs: dict[str, Brief]
    edition: str | None
    """That of the ranks that the controller knows."""
    hold_s: float
    """For how long the node may wait for something to tell."""


class News(Struct, kw_only=True, omit_defaults=True):
    edition: str
    ranks: dict[Key, RankReport] | None
    """None if the controller knows them."""
    vitals: dict[str, Vitals]
    gone: list[Key] = []
    is_behind: bool = False
    uploads: int = 0
    """How many sessions the node has uploaded late."""
    has_work: bool = False


@dataclass
class _Lookout:
    """What has been checked of one launch."""

    tripwire: Tripwire
    suspicions: int = 0
    growing: int | None = None
    lost_pct: float | None = None
    lost_at_s: float = 0


class Newsroom:
    """`report` is a `Monitor`'s, and `read` asks agents for their histories."""

    def __init__(
        self, report: Callable[[Orders], NodeReport], read: Read, now_s: Callable[[], float]
    ) -> None:
        self._report, self._read, self._now_s = report, read, now_s
        self._own_id = secrets.token_hex(4)
        self._request: Request | None = None
        self._lookouts: dict[str, _Lookout] = {}
        self._told: object = None
        self._checking = threading.Lock()

    def take(self, request: Request) -> None:
        self._request = request

    def is_latest(self, request: Request) -> bool:
        return request is self._request

    def check(self) -> None:
        """Look at the pulses, and read the histories that they call for."""
        if (request := self._request) is None:
            return
        with self._checking:
            launches = _by_launch(self._report(request.orders), request.orders)
            self._lookouts = {
                name: self._lookouts.get(name) or _Lookout(Tripwire(self._now_s()))
                for name in launches
            }
            for name, reports in launches.items():
                self._check(self._lookouts[name], request.briefs.get(name, Brief()), reports)

    def news(self, request: Request, *, is_due: bool) -> News | None:
        """Return the news if it `is_due` or cannot wait."""
        report = self._report(request.orders)
        ranks = sorted((key, *_standing(one)) for key, one in report.ranks.items())
        edition = f"{self._own_id} {hash(tuple(ranks))}"
        launches = _by_launch(report, request.orders)
        lookouts = {name: self._lookouts.get(name) for name in launches}
        stalls = [
            int(one.idle_s / _STALLED_EVERY_S)
            for reports in launches.values()
            for one in reports.values()
            if not one.ending and one.idle_s >= alarms.HANG_S and _may_hang(one)
        ]
        state = (
            [one and one.suspicions for one in lookouts.values()],
            max(stalls, default=0),
            report.gone,
            report.is_behind,
        )
        if not is_due and edition == request.edition and state == self._told:
            return None
        self._told = state
        vitals = {name: vitals_of(reports) for name, reports in launches.items()}
        for name, own in lookouts.items():
            if own:
                vitals[name] = replace(
                    vitals[name],
                    suspicions=own.suspicions,
                    growing=own.growing,
                    lost_pct=own.lost_pct,
                )
        return News(
            edition=edition,
            ranks=None if edition == request.edition else report.ranks,
            vitals=vitals,
            gone=report.gone,
            is_behind=report.is_behind,
        )

    def _check(self, lookout: _Lookout, brief: Brief, reports: dict[int, RankReport]) -> None:
        if not (pulses := pulses_of(reports)):
            return
        now_s, tripwire, lead = self._now_s(), lookout.tripwire, list(pulses)[:1]
        is_due = brief.is_watched and tripwire.is_due(pulses, now_s, brief.follow_up_s or LATEST_S)
        is_due = is_due and (brief.has_lead or tripwire.growing is not None)
        if not (is_due or (brief.has_lead and now_s >= lookout.lost_at_s)):
            return
        # Ranks on a node use up its memory together.
        ranks = pulses if is_due and tripwire.growing is not None else lead
        read = self._read({rank: reports[rank].process for rank in ranks}).items()
        histories = {r: one for r, one in read if isinstance(one, HistoryDigest) and one.segments}
        if not histories:
            return
        nodes = {rank: reports[rank].process.node for rank in histories}
        past = Past(RunHistory(histories, nodes, None))
        lookout.lost_pct = past.lost_pct()
        lookout.lost_at_s = now_s + (_STALLED_EVERY_S if past.pace is None else _LOST_TIME_EVERY_S)
        if is_due and (brief.follow_up_s or alarms.suspects(past)):
            lookout.suspicions, lookout.growing = lookout.suspicions + 1, tripwire.growing


def _by_launch(report: NodeReport, orders: Orders) -> dict[str, dict[int, RankReport]]:
    launches: dict[str, dict[int, RankReport]] = defaultdict(dict)
    for key, place in orders.places.items():
        if key in report.ranks:
            launches[place.launch][place.rank] = report.ranks[key]
    return launches


def _standing(report: RankReport) -> tuple[object, ...]:
    """Return all that decides a rank's run and role, and whether it runs."""
    process, step = report.process, report.pulse.step if report.pulse else 0
    stage = step > 0, process.step > 0, process.step > WARM_UP_STEPS, bool(report.ending)
    return process.rendezvous, process.rank, process.role, process.does, *stage


def _may_hang(report: RankReport) -> bool:
    """Return whether its lack of steps can be a stall. A trainer's helpers make none."""
    part = report.process.part
    return part is None or part.leads or part.serves
