"""Says in a line how each run is doing, for the live page. It never waits for the store."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Literal

from msgspec import Struct

from orch.sessions.controller import Controller
from orch.triggers.launches import Launch
from orch.triggers.watch import Watcher
from orch_analysis.history.endings import outcome
from orch_analysis.history.run import moment
from orch_analysis.schema.service import Job
from orch_analysis.schema.watch import Ending, Incident
from orch_analysis.verdict.alarms import HANG_S, HANG_STEPS
from orch_analysis.wording import duration
from orch_storage import layout

State = Literal[
    "stepping", "serving", "starting", "idle", "no steps", "incident", "unknown", "ended", "failed"
]

_OUT_OF_SIGHT = "It is on no node that answers."


class RunHealth(Struct, kw_only=True):
    name: str
    scope: str
    run: str
    launches: list[str]
    """Its launch's name, once it has one. With no service, each node gives it its own."""
    started: datetime | None
    state: State
    detail: str
    running: Job | None = None
    incidents: list[Incident] = []
    """The open ones."""


def launch_health(
    job: str, scope: str, launches: list[str], state: State, detail: str
) -> RunHealth:
    """Return the health of a launch that is not running."""
    return RunHealth(
        name=job,
        scope=scope,
        run=layout.run_of(launches[0]),
        launches=launches,
        started=layout.start_of(launches[0]),
        state=state,
        detail=detail,
    )


def end_of(endings: Mapping[int, Ending], nodes: Mapping[int, str]) -> tuple[State, str]:
    ended = outcome(endings, nodes)
    return "failed" if ended.kind == "failed" else "ended", ended.sentence


def run_healths(controller: Controller, watcher: Watcher | None) -> list[RunHealth]:
    """Return the running runs, and then those that have lately ended or left an incident open."""
    launches = list(watcher.launches.all.values()) if watcher else []
    # A job that is started again can keep its run id, so the latest launch comes last.
    launches.sort(key=lambda launch: launch.name)
    alive = {launch.run.id: launch for launch in launches if not launch.has_ended}
    found = [_running(job, alive.get(job.run)) for job in controller.jobs()]
    if watcher is None:
        return found
    incidents = [one.public() for one in watcher.incidents.all() if not one.closed]
    by_launch = {(one.scope, name): one for one in found for name in one.launches}
    for one in _not_running([*launches, *reversed(watcher.ended.values())], found, incidents):
        if by_launch.setdefault((one.scope, one.launches[0]), one) is one:
            found.append(one)
    for incident in incidents:
        health = by_launch[incident.scope, incident.run]
        health.incidents.append(incident)
        health.state = "incident" if health.state in ("stepping", "serving") else health.state
    return [one for one in found if layout.is_within(one.scope, controller.archive.scopes)]


def _running(job: Job, launch: Launch | None) -> RunHealth:
    state, detail = _progress(job, launch)
    if job.world_size and len(job.ranks) < job.world_size:
        detail += f" Only {len(job.ranks):,} of its {job.world_size:,} ranks can be seen."
    return RunHealth(
        name=job.name,
        scope=job.scope,
        run=job.run,
        launches=[launch.name] if launch else [],
        started=layout.start_of(launch.name) if launch else None,
        state=state,
        detail=detail.strip(),
        running=job,
    )


def _progress(job: Job, launch: Launch | None) -> tuple[State, str]:
    if job.awaits_agent:
        return "starting", "Its steps are counted once it has imported torch."
    if not job.has_agent:
        return (
            "unknown",
            "It has no agent, so its steps are not counted: see `orch profile --inject`.",
        )
    serves = launch is not None and launch.run.serves
    idle_s = max(0 if serves else job.seconds_since_step or 0, launch.idle_s if launch else 0)
    if idle_s >= max(HANG_S, HANG_STEPS * (job.step_ms or 0) / 1000):
        which = "No step" if job.step else "No first step"
        return "no steps", f"{which} for {duration(idle_s)}."
    if launch and launch.is_idle:
        return "idle", "It is waiting for work."
    if job.step:
        return "stepping", ""
    return ("serving", "") if serves else ("starting", "It has made no step yet.")


def _not_running(
    launches: list[Launch], running: list[RunHealth], incidents: list[Incident]
) -> Iterator[RunHealth]:
    """Yield all that is known of runs that may not be running, the best account of each first."""
    troubled = {incident.run for incident in incidents}
    for launch in launches:
        scope = launch.run.scope
        if not launch.has_ended:
            yield launch_health(launch.job, scope, [launch.name], "unknown", _OUT_OF_SIGHT)
        elif launch.name in troubled or not _was_restarted(launch, running):
            nodes = {rank: process.node for rank, process in launch.run.ranks.items()}
            yield launch_health(launch.job, scope, [launch.name], *end_of(launch.endings, nodes))
    for one in incidents:
        if one.kind == "crash":
            yield launch_health(one.job, one.scope, [one.run], "failed", "It crashed.")
    for one in incidents:
        yield launch_health(one.job, one.scope, [one.run], "unknown", _OUT_OF_SIGHT)


def _was_restarted(launch: Launch, running: list[RunHealth]) -> bool:
    """Return whether a run of the same name took its place, as opposed to running beside it."""
    ended = moment(launch.ended_ns).replace(microsecond=0)
    return any(
        (one.scope, one.name) == (launch.run.scope, launch.job) and (one.started or ended) >= ended
        for one in running
    )
