"""`GET /metrics`, for Prometheus. Labels follow jobs, and never ranks."""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from orch.api.callers import TheController, TheWatcher
from orch.sessions.controller import Controller
from orch.triggers.launches import Launch
from orch.triggers.watch import Watcher
from orch_analysis.schema.watch import IncidentKind
from orch_storage.layout import is_within

router = APIRouter()
_JOB_LABELS = ["job", "scope"]


@router.get("/metrics", tags=["health"], response_class=Response)
def metrics(controller: TheController, watcher: TheWatcher) -> Response:
    """The running jobs, their incidents and orch's own health, as last seen. It asks no job."""
    registry = CollectorRegistry(auto_describe=False)
    ProcessCollector(registry=registry)
    registry.register(_Collector(controller, watcher))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Collector:
    def __init__(self, controller: Controller, watcher: Watcher) -> None:
        self._controller, self._watcher = controller, watcher
        # Of several launches under one name, the newest stands for the job.
        launches = (launch for _, launch in sorted(watcher.launches.all.items()) if launch.running)
        self._scopes = controller.archive.scopes
        self._jobs = {
            (o.job, o.run.scope): o for o in launches if is_within(o.run.scope, self._scopes)
        }

    def collect(self) -> Iterator[Metric]:
        yield from self._of_jobs()
        yield from self._of_incidents()
        yield from self._of_orch()

    def _of_jobs(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, read: Callable[[Launch], float | None]) -> Metric:
            family = GaugeMetricFamily(f"orch_{name}", text, labels=_JOB_LABELS)
            for labels, launch in self._jobs.items():
                if (value := read(launch)) is not None:
                    family.add_metric(labels, value)
            return family

        def lost_ratio(launch: Launch) -> float | None:
            pct = launch.most(lambda one: one.lost_pct)
            return None if pct is None else pct / 100

        def most(name: str) -> Callable[[Launch], float | None]:
            return lambda one: one.most(attrgetter(name)) or None

        yield gauge("step_seconds", "The median of the last few steps.", lambda one: one.step_s)
        yield gauge("step", "The steps made in this run.", lambda launch: launch.step)
        yield gauge("last_step_age_seconds", "The time since a step ended.", lambda one: one.idle_s)
        yield gauge(
            "rank_lag_seconds",
            "From a step's first end on a node to its last.",
            lambda one: one.most(attrgetter("lag_s")),
        )
        yield gauge("lost_time_ratio", "The share of the last ten minutes lost.", lost_ratio)
        yield gauge("host_memory_bytes", "The most on any rank.", most("host_bytes"))
        yield gauge("gpu_memory_bytes", "The most in tensors on any rank.", most("gpu_bytes"))
        yield gauge("ranks", "The ranks that are running.", lambda launch: len(launch.running))
        yield gauge("watched", "1 if it is watched.", self._watcher.is_watched)

    def _of_incidents(self) -> Iterator[Metric]:
        incidents, labels = self._watcher.incidents, [*_JOB_LABELS, "kind"]
        now_open: Counter[tuple[str, str, str]] = Counter(
            (one.job, one.scope, one.kind) for one in incidents.all() if not one.closed
        )
        counts = dict(incidents.counts)
        total = CounterMetricFamily("orch_incidents", "Incidents opened.", labels=labels)
        current = GaugeMetricFamily("orch_open_incidents", "Incidents not closed.", labels=labels)
        # A series must begin at 0 for its first increase to show.
        watched = (job for job, launch in self._jobs.items() if self._watcher.is_watched(launch))
        zeros = [(*job, kind) for job in watched for kind in get_args(IncidentKind)]
        keys = dict.fromkeys([*zeros, *counts, *now_open])
        for key in (key for key in keys if is_within(key[1], self._scopes)):
            total.add_metric(key, counts.get(key, 0))
            current.add_metric(key, now_open[key])
        yield from (total, current)

    def _of_orch(self) -> Iterator[Metric]:
        watcher, launches = self._watcher, self._watcher.launches
        age_s = self._controller.clock.monotonic_s() - watcher.ticked_s
        unstored = watcher.incidents.count_unstored() + len(launches.behind)
        for name, text, value in (
            ("workers", "Workers that answer.", len(launches.answering)),
            ("silent_workers", "Workers that do not.", len(launches.silent)),
            ("open_sessions", "Sessions under way.", len(self._controller.open_sessions)),
            ("poll_age_seconds", "The time since the workers' news was last read.", age_s),
            ("unstored", "Incidents, and nodes' histories, that wait for the store.", unstored),
        ):
            yield GaugeMetricFamily(f"orch_{name}", text, value)
        failures = watcher.webhook.failures if watcher.webhook else 0
        yield CounterMetricFamily("orch_webhook_failures", "Calls that failed.", failures)
