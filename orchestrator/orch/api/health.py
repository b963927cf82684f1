"""Says in a line how each job is doing, for the live page."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from orch.sessions.controller import Controller
from orch.triggers.launches import Launch
from orch.triggers.watch import Watcher
from orch_analysis.history.endings import outcome
from orch_analysis.schema.service import Job
from orch_analysis.schema.watch import Incident
from orch_analysis.verdict.alarms import HANG_S, HANG_STEPS
from orch_analysis.wording import duration
from orch_storage.layout import is_within

State = Literal["stepping", "starting", "idle", "no steps", "incident", "unknown", "ended"]


class JobHealth(Struct, kw_only=True):
    name: str
    scope: str
    state: State
    detail: str
    running: Job | None = None
    is_watched: bool | None = None
    """None if this controller cannot watch."""
    incidents: list[Incident] = []
    """The open ones."""


def job_healths(controller: Controller, watcher: Watcher | None) -> list[JobHealth]:
    """Return the running jobs, and then those that have lately ended or left an incident open."""
    launches = {one.run.id: one for one in watcher.launches.all.values()} if watcher else {}
    found = [_running(job, launches.get(job.run)) for job in controller.jobs()]
    if watcher is None:
        return found
    incidents = [one.public() for one in watcher.incidents.all() if not one.closed]
    for one in _not_running(watcher, incidents):
        if all((one.scope, one.name) != (other.scope, other.name) for other in found):
            found.append(one)
    for one in found:
        one.is_watched = watcher.choices.is_watched(one.name, one.scope)
        one.incidents = [i for i in incidents if (i.scope, i.job) == (one.scope, one.name)]
        if one.incidents and one.state == "stepping":
            one.state = "incident"
    return [one for one in found if is_within(one.scope, controller.archive.scopes)]


def _running(job: Job, launch: Launch | None) -> JobHealth:
    state, detail = _progress(job, launch)
    if job.world_size and len(job.ranks) < job.world_size:
        detail += f" Only {len(job.ranks):,} of its {job.world_size:,} ranks can be seen."
    return JobHealth(
        name=job.name, scope=job.scope, state=state, detail=detail.strip(), running=job
    )


def _progress(job: Job, launch: Launch | None) -> tuple[State, str]:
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
    if serves and launch and any(one.awaits == "work" for one in launch.running.values()):
        return "idle", "It is waiting for work."
    return ("stepping", "") if job.step else ("starting", "It has made no step yet.")


def _not_running(watcher: Watcher, incidents: list[Incident]) -> Iterator[JobHealth]:
    for (scope, name), launch in reversed(watcher.ended.items()):
        nodes = {rank: process.node for rank, process in launch.run.ranks.items()}
        sentence = outcome(launch.endings, nodes).sentence
        yield JobHealth(name=name, scope=scope, state="ended", detail=sentence)
    for one in incidents:
        yield JobHealth(name=one.job, scope=one.scope, state="unknown", detail="It is on no node.")
