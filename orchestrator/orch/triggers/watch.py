"""Follows every job for as long as the service runs, and looks for incidents in those watched."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

from orch.sessions.controller import Controller
from orch.settings import WatchOptions
from orch.triggers.captures import CaptureBudget
from orch.triggers.choices import Choices
from orch.triggers.detector import Detector
from orch.triggers.incidents import Incidents
from orch.triggers.launches import Launch, Launches
from orch.triggers.retention import Retention
from orch.triggers.webhook import Webhook
from orch_storage.errors import StoreError
from orch_workers.discovery import RankProcess
from orch_workers.worker import Worker

log = logging.getLogger(__name__)

_TICK_S, _SLOWEST_TICK_S = 2, 5
# A call to a node takes about 1 ms of the controller's one core, so ticks take a quarter of it.
_TICK_S_PER_NODE = 0.004
_LOST_TIME_EVERY_S = 30
# Only another controller on the same store can change the choices unseen.
_RELOAD_EVERY_S = 300
_LAUNCHES_AT_ONCE = 16
_ENDED_KEPT = 20
# After a restart, nodes have this long to come back before their launches count as gone.
_REJOIN_S = 120
_CRASH_STAYS_OPEN = timedelta(days=1)


class Watcher:
    """`address` is where people find the controller's live page."""

    def __init__(self, controller: Controller, options: WatchOptions, address: str) -> None:
        self._controller, self._clock = controller, controller.clock
        self.choices = Choices(controller.archive.store, by_default=options.watch)
        self.webhook = Webhook(options.webhook, self._clock) if options.webhook else None
        budget = CaptureBudget(options.capture_share, options.cool_down_s)
        self.incidents = Incidents(controller, budget, self.webhook, address)
        self.launches = Launches(controller)
        self.lost_pcts: dict[str, float | None] = {}
        self.ended: dict[tuple[str, str], Launch] = {}
        """By scope and job, the last launch of those that have lately ended."""
        self.ticked_s = self._began_s = self._clock.monotonic_s()
        self._reload_at_s = 0.0
        self._detectors: dict[str, Detector] = {}
        self._tasks: dict[str, Future[None]] = {}
        self._pool = ThreadPoolExecutor(_LAUNCHES_AT_ONCE, "orch-detector")
        controller.repeat(self._reload_choices, _TICK_S)
        controller.repeat(self._read_lost_time, _LOST_TIME_EVERY_S)
        controller.repeat(self._tick, lambda: tick_s(self.launches))
        if options.retain_s is not None:
            Retention(controller, self.launches, self.incidents, options.retain_s)

    def is_watched(self, launch: Launch) -> bool:
        return self.choices.is_watched(launch.job, launch.run.scope)

    def _tick(self) -> None:
        self.launches.refresh(self._settled())
        launches = self.launches.all
        ended = self.ended | {
            (one.run.scope, one.job): one for one in launches.values() if one.has_ended
        }
        self.ended = dict(sorted(ended.items(), key=lambda item: item[1].ended_ns)[-_ENDED_KEPT:])
        with contextlib.suppress(StoreError):
            for launch in launches.values():
                self.choices.bind(launch.job, launch.run.scope)
        watched = {name for name, launch in launches.items() if self.is_watched(launch)}
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        self._detectors = {name: one for name, one in self._detectors.items() if name in watched}
        if self._is_ready:
            for name in watched - self._tasks.keys():
                if name not in self._detectors:
                    self._detectors[name] = Detector(self._controller, self.incidents)
                if task := self._detectors[name].next_task(launches[name]):
                    self._tasks[name] = self._pool.submit(_logged, task, launches[name])
            self._close_left_over()
        self.ticked_s = self._clock.monotonic_s()

    @property
    def _is_ready(self) -> bool:
        return self.incidents.is_loaded and self.choices.is_loaded

    def _settled(self) -> set[str]:
        """Return the launches that have ended, and about which nothing is left to find or store."""
        ended = [one for one in self.launches.all.values() if one.has_ended]
        if not (ended and self._is_ready):
            return set()
        judged = {name for name, detector in self._detectors.items() if detector.is_over}
        judged -= {incident.run for incident in self.incidents.unsaved()}
        return {one.name for one in ended if one.name in judged or not self.is_watched(one)}

    def _close_left_over(self) -> None:
        """Close the incidents that no detector looks after."""
        launches, incidents = self.launches.all, self.incidents
        for incident in (one for one in incidents.all() if not one.closed):
            if incident.kind == "crash":
                if any(
                    (one.run.scope, one.job) == (incident.scope, incident.job)
                    and one.name > incident.run
                    and one.pulses
                    for one in launches.values()
                ):
                    incidents.close(incident, "The job is making steps again.")
                elif incidents.now() - incident.opened > _CRASH_STAYS_OPEN:
                    incidents.close(incident, "The job was not started again within a day.")
            elif not self.choices.is_watched(incident.job, incident.scope):
                incidents.close(incident, "The job is no longer watched.")
            elif incident.run not in launches and self.ticked_s - self._began_s > _REJOIN_S:
                incidents.close(incident, "Its run is gone.")

    def _reload_choices(self) -> None:
        if not self.choices.is_loaded or self._clock.monotonic_s() >= self._reload_at_s:
            self._reload_at_s = self._clock.monotonic_s() + _RELOAD_EVERY_S
            self.choices.listed()

    def _read_lost_time(self) -> None:
        leads: dict[str, dict[str, RankProcess]] = defaultdict(dict)
        for launch in self.launches.all.values():
            for rank in list(launch.pulses)[:1]:
                leads[launch.run.ranks[rank].node][launch.name] = launch.run.ranks[rank]
        calls = {node: (own,) for node, own in leads.items()}
        replies = self._controller.cluster.call_each(Worker.lost_pcts, calls).values
        self.lost_pcts = {name: pct for some in replies.values() for name, pct in some.items()}


def tick_s(launches: Launches) -> float:
    """Return the time between two rounds of calls. It is longer with no job, or many nodes."""
    if not launches.has_ranks and not launches.silent:
        return _SLOWEST_TICK_S
    node_count = len(launches.answering) + len(launches.silent)
    return min(max(_TICK_S, node_count * _TICK_S_PER_NODE), _SLOWEST_TICK_S)


def _logged(task: Callable[[Launch], None], launch: Launch) -> None:
    try:
        task(launch)
    except Exception:
        log.exception("run %s step %d could not be examined", launch.name, launch.step)
