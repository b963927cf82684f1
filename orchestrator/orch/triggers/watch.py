"""Follows every job for as long as the service runs, and looks for incidents in those watched."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

from orch.sessions.controller import Controller
from orch.settings import SIGNED, WatchOptions
from orch.triggers.captures import CaptureBudget
from orch.triggers.choices import Choices
from orch.triggers.crashes import is_restart
from orch.triggers.detector import Detector, follow_up_s
from orch.triggers.incidents import RESTARTED, Incidents
from orch.triggers.launches import Launch, Launches
from orch.triggers.retention import Retention
from orch.triggers.webhook import Webhook
from orch_storage.errors import StoreError
from orch_workers.monitor.news import Brief

log = logging.getLogger(__name__)

_TICK_S, _ROUND_S, _ROUND_S_PER_LAUNCH = 0.5, 2, 0.005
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
        signs_links = options.link == SIGNED
        address = address if signs_links else options.link or address
        self.incidents = Incidents(
            controller, budget, self.webhook, address, signs_links=signs_links
        )
        controller.registry = self.launches = Launches(controller, self._brief)
        self.ended: dict[tuple[str, str], Launch] = {}
        """By scope and job, the last launch of those that have lately ended."""
        self.ticked_s = self._began_s = self._clock.monotonic_s()
        self._reload_at_s = self._round_at_s = 0.0
        self._over: set[str] = set()
        self._detectors: dict[str, Detector] = {}
        self._tasks: dict[str, Future[None]] = {}
        self._pool = ThreadPoolExecutor(_LAUNCHES_AT_ONCE, "orch-detector")
        controller.repeat(self._reload_choices, _ROUND_S)
        controller.repeat(self.tick, _TICK_S)
        if options.retain_s is not None:
            Retention(controller, self.launches, self.incidents, options.retain_s)

    def is_watched(self, launch: Launch) -> bool:
        return self.choices.is_watched(launch.job, launch.run.scope)

    def tick(self) -> None:
        """Take in the nodes' news, start on the work that it calls for, and ask for more."""
        changed = self.launches.take_news()
        launches, now_s = self.launches.all, self._clock.monotonic_s()
        # What depends on the time alone, or on a choice, is looked at less often.
        is_round = now_s >= self._round_at_s
        if is_round:
            self._round_at_s = now_s + max(_ROUND_S, len(launches) * _ROUND_S_PER_LAUNCH)
            self._detectors = {
                name: one for name, one in self._detectors.items() if name in launches
            }
        done = {name for name, task in self._tasks.items() if task.done()}
        self._tasks = {name: task for name, task in self._tasks.items() if name not in done}
        changed = set(launches) if is_round else (changed | done) & launches.keys()
        for name in changed:
            self._look_at(launches[name])
        if is_round and self._is_ready:
            self._close_left_over()
        self._over = (self._over | {n for n in changed if launches[n].has_ended}) & launches.keys()
        self.launches.ask(self._settled(), changed)
        self.ticked_s = self._clock.monotonic_s()

    def _look_at(self, launch: Launch) -> None:
        name = launch.name
        if launch.has_ended:
            ended = self.ended | {(launch.run.scope, launch.job): launch}
            self.ended = dict(
                sorted(ended.items(), key=lambda item: item[1].ended_ns)[-_ENDED_KEPT:]
            )
        with contextlib.suppress(StoreError):
            self.choices.bind(launch.job, launch.run.scope)
        if not self.is_watched(launch):
            self._detectors.pop(name, None)
        elif self._is_ready and name not in self._tasks:
            if name not in self._detectors:
                self._detectors[name] = Detector(self._controller, self.incidents)
            if task := self._detectors[name].next_task(launch):
                self._tasks[name] = self._pool.submit(_logged, task, launch)

    def _brief(self, launch: Launch) -> Brief:
        return Brief(
            is_watched=self.is_watched(launch), follow_up_s=follow_up_s(self.incidents.of(launch))
        )

    @property
    def _is_ready(self) -> bool:
        return self.incidents.is_loaded and self.choices.is_loaded

    def _settled(self) -> set[str]:
        """Return the launches that have ended, and about which nothing is left to find or store."""
        ended = [one for name in self._over if (one := self.launches.all[name]).has_ended]
        if not (ended and self._is_ready):
            return set()
        judged = {
            name for name in self._over if name in self._detectors and self._detectors[name].is_over
        }
        judged -= {incident.run for incident in self.incidents.unsaved()}
        return {one.name for one in ended if one.name in judged or not self.is_watched(one)}

    def _close_left_over(self) -> None:
        """Close the incidents that no detector looks after."""
        launches, incidents = self.launches.all, self.incidents
        stepping: dict[tuple[str, str], list[Launch]] = defaultdict(list)
        for launch in launches.values():
            if not launch.endings and any(one.stepping for one in launch.vitals.values()):
                stepping[launch.run.scope, launch.job].append(launch)
        incidents.live_runs = set(launches)
        for incident in (one for one in incidents.all() if not one.closed):
            if incident.kind == "crash":
                if any(
                    is_restart(one, incident, incidents.of_job(incident.scope, incident.job))
                    for one in stepping[incident.scope, incident.job]
                ):
                    incidents.close(incident, RESTARTED)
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


def _logged(task: Callable[[Launch], None], launch: Launch) -> None:
    try:
        task(launch)
    except Exception:
        log.exception("run %s step %d could not be examined", launch.name, launch.step)
