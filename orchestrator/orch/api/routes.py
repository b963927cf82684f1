"""The routes of the HTTP API. Their docstrings are its OpenAPI descriptions."""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from orch.api.callers import TheCaller, TheController, TheScheduler, TheWatcher
from orch.api.tokens import Caller
from orch.errors import OrchError
from orch.sessions.controller import Controller
from orch.sessions.doctor import examine_cluster
from orch.sessions.history import FoundRun, find_run, job_history
from orch.sessions.launches import PruneRequest, prune_launches
from orch.sessions.lifecycle import SessionRun
from orch.sessions.memory import job_memory
from orch.sessions.stored import LocalSessions
from orch_analysis.schema.hang import MAX_PATIENCE_S
from orch_analysis.schema.service import Checkup, State
from orch_analysis.schema.watch import WatchedJob
from orch_storage import layout
from orch_storage.manifest import Manifest
from orch_storage.schedules import MAX_EVERY_S, MIN_EVERY_S
from orch_storage.store import MAX_LINK_S
from orch_workers import checkup
from orch_workers.spec import Name, SessionSpec

probes = APIRouter(tags=["health"])
"""These need no token, and tell nothing."""
router = APIRouter()


class Url(BaseModel):
    url: str


class NewSchedule(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    spec: SessionSpec
    every_s: float = Field(ge=MIN_EVERY_S, le=MAX_EVERY_S)
    keep: int | None = Field(None, ge=1, description="How many of its sessions. By default, all.")


class Choice(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job: Name
    scope: Name | None = None
    off: bool = False


def json_of(value: object) -> Response:
    """Return a response that holds one of msgspec's types, which FastAPI cannot encode."""
    return Response(msgspec.json.encode(value), media_type="application/json")


@probes.get("/healthz")
async def alive() -> dict[str, bool]:
    """The process is up."""
    return {"ok": True}


@probes.get("/readyz")
async def ready(request: Request) -> dict[str, bool]:
    """The controller can reach its Ray cluster."""
    # Not on the routes' threads, which may all be taken.
    await asyncio.to_thread(request.app.state.controller.cluster.nodes)
    return {"ok": True}


@router.get("/doctor", tags=["health"])
def doctor(controller: TheController) -> Response:
    """The controller's versions, and its checks of the store and of every node."""
    checks = examine_cluster(controller.cluster, controller.archive.store)
    return json_of(Checkup(checkup.versions(), checks))


@router.get("/jobs", tags=["jobs"])
def list_jobs(controller: TheController) -> Response:
    """Every run that a worker can see."""
    return json_of(controller.jobs())


@router.post("/history", tags=["jobs"])
def history(spec: SessionSpec, controller: TheController, caller: TheCaller) -> Response:
    """The whole run of the spec's job, from its agents or the store. It starts no profiler."""
    return json_of(job_history(controller.archive.store, run_of(spec, controller, caller)))


@router.post("/history/stretch", tags=["jobs"])
def stretch(
    spec: SessionSpec, controller: TheController, caller: TheCaller, first_step: int, end_step: int
) -> Response:
    """Some steps of that history with their stack samples, as `orch compare` takes them."""
    return json_of(run_of(spec, controller, caller).stretch(range(first_step, end_step)))


@router.delete("/history", tags=["jobs"])
def prune_histories(
    controller: TheController,
    caller: TheCaller,
    keep: Annotated[int, Query(ge=0)],
    job: Name | None = None,
    older_than_s: Annotated[float | None, Query(ge=0)] = None,
    dry_run: bool = False,
) -> list[str]:
    """Delete the stored histories of launches that have ended, and list them."""
    request = PruneRequest(job, keep, older_than_s, dry_run)
    return prune_launches(controller.archive.store, request, caller.scopes)


@router.post("/memory", tags=["jobs"])
def memory(spec: SessionSpec, controller: TheController, caller: TheCaller) -> Response:
    """What fills the GPUs of the spec's job, or did when it ran out of memory."""
    store = controller.archive.store
    caller.details.append(spec.job or spec.run or "")
    return json_of(job_memory(store, spec, controller.select, controller.memories, caller.scopes))


def run_of(spec: SessionSpec, controller: Controller, caller: Caller) -> FoundRun:
    store = controller.archive.store
    found = find_run(store, spec, controller.select, controller.histories, caller.scopes)
    caller.details.append(f"{found.scope}/{found.job}")
    return found


@router.get("/watches", tags=["incidents"])
def watched(watcher: TheWatcher, caller: TheCaller) -> Response:
    """Which jobs are watched."""
    return json_of(watcher.choices.listed(caller.scopes))


@router.post("/watches", tags=["incidents"])
def watch(
    new: Choice, controller: TheController, watcher: TheWatcher, caller: TheCaller
) -> Response:
    """Watches a job, or stops. It need not be running."""
    runs = [
        run for run in controller.runs() if new.job in run.names and new.scope in (None, run.scope)
    ]
    choice = WatchedJob(
        job=runs[0].names[0] if runs else new.job, scope=new.scope, is_watched=not new.off
    )
    found = watcher.choices.choose(choice, {run.scope for run in runs}, caller.scopes)
    caller.details.append(f"{choice.scope or '*'}/{choice.job} {'off' if new.off else 'on'}")
    return json_of(found)


@router.get("/incidents", tags=["incidents"])
def incidents(
    watcher: TheWatcher,
    caller: TheCaller,
    job: str | None = None,
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """Newest first. While the store is away, those that the controller remembers."""
    return json_of(watcher.incidents.search(job, limit, caller.scopes))


@router.post("/sessions", tags=["sessions"])
def submit(spec: SessionSpec, controller: TheController, caller: TheCaller) -> Response:
    """Queues a session and returns its progress."""
    run = controller.submit(spec)
    caller.details.append(run.manifest.prefix + " --inject" * spec.inject)
    return json_of(run.progress)


@router.post("/hangs", tags=["sessions"])
async def hang(
    spec: SessionSpec,
    controller: TheController,
    caller: TheCaller,
    patience_s: Annotated[float | None, Query(gt=0, le=MAX_PATIENCE_S)] = None,
    wait: bool = True,
) -> Response:
    """Queues a session that looks for a hang. With `wait`, answers only once that is over."""
    run = await run_in_threadpool(controller.submit, spec, "hang", patience_s=patience_s)
    caller.details.append(run.manifest.prefix)
    if wait:
        await _until_over(run, None)
        if all(artifact.key != layout.SUMMARY for artifact in run.manifest.artifacts):
            raise OrchError(run.progress.detail)
    return json_of(run.progress)


@router.get("/sessions/{session}/progress", tags=["sessions"])
async def progress(
    session: str, controller: TheController, wait_s: Annotated[float, Query(ge=0, le=5)] = 0
) -> Response:
    """Waits up to `wait_s` for the verdict or the end, and then says how far it is."""
    if run := controller.own_session(session):
        await _until_over(run, wait_s)
        return json_of(run.progress)
    stored = await run_in_threadpool(controller.progress, session)
    await asyncio.sleep(0 if stored.is_final else wait_s)
    return json_of(stored)


async def _until_over(run: SessionRun, timeout_s: float | None) -> None:
    """Wait without holding a thread, so that any number of clients can."""
    loop, is_over = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        loop.call_soon_threadsafe(is_over.set)

    run.waiters.add(wake)
    try:
        with contextlib.suppress(TimeoutError):
            if not run.finished.is_set():
                await asyncio.wait_for(is_over.wait(), timeout_s)
    finally:
        run.waiters.discard(wake)


@router.post("/sessions/{session}/stop", status_code=204, tags=["sessions"])
def stop(session: str, controller: TheController) -> None:
    """Closes the window now and keeps what was recorded."""
    controller.stop(session)


@router.post("/sessions/{session}/cancel", status_code=204, tags=["sessions"])
def cancel(session: str, controller: TheController) -> None:
    """Stops the samplers and drops what they recorded."""
    controller.cancel(session)


@router.get("/store", tags=["stored sessions"])
def store(controller: TheController) -> Url:
    """Where sessions are kept."""
    return Url(url=controller.archive.store.url)


@router.get("/sessions", tags=["stored sessions"])
def search(
    controller: TheController,
    job: str | None = None,
    status: State | None = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> list[Manifest]:
    """Manifests, newest first."""
    return controller.archive.search(job=job, status=status, since=since, until=until, limit=limit)


@router.get("/sessions/{session}", tags=["stored sessions"])
def manifest(session: str, controller: TheController) -> Manifest:
    """`session` is an id, a prefix that only one id has, or `latest`."""
    return controller.archive.find(session)


@router.delete("/sessions/{session}", status_code=204, tags=["stored sessions"])
def delete(session: str, controller: TheController) -> None:
    """Deletes a session that is over."""
    LocalSessions(controller.archive).delete(controller.archive.find(session))


@router.post("/sessions/{session}/merge", tags=["stored sessions"])
def merge(session: str, controller: TheController) -> Manifest:
    """Makes the summary again from the stored files."""
    sessions = LocalSessions(controller.archive, controller.cluster.tasks)
    return sessions.merge(controller.archive.find(session))


@router.get("/sessions/{session}/files/{key:path}", tags=["stored sessions"])
def file(session: str, key: str, controller: TheController) -> FileResponse:
    """One artifact, checked against its checksum before the first byte is sent."""
    found = controller.archive.find(session)
    artifact = found.require(key)
    scratch = Path(tempfile.mkdtemp(prefix="orch-"))
    try:
        controller.archive.fetch(found, artifact, scratch / "file")
    except BaseException:
        shutil.rmtree(scratch)
        raise
    return FileResponse(
        scratch / "file",
        media_type=layout.content_type(key),
        # A stored page must not act with the authority of the controller's origin.
        headers={"Content-Security-Policy": "sandbox allow-scripts"},
        background=BackgroundTask(shutil.rmtree, scratch),
    )


@router.get("/sessions/{session}/links/{key:path}", tags=["stored sessions"])
def link(
    session: str,
    key: str,
    controller: TheController,
    expires_s: Annotated[int, Query(ge=1, le=MAX_LINK_S)] = 86_400,
) -> Url:
    """A link to one artifact that needs no credentials."""
    found = controller.archive.find(session)
    return Url(url=controller.archive.link(found, found.require(key), expires_s))


@router.post("/schedules", tags=["schedules"])
def add_schedule(new: NewSchedule, scheduler: TheScheduler, caller: TheCaller) -> Response:
    """Repeats a session, from the spec's start time or else from now. The job must be running."""
    added = scheduler.add(new.spec, new.every_s, new.keep, caller.scopes)
    caller.details.append(f"{added.scope}/{added.job} {added.id}" + " --inject" * new.spec.inject)
    return json_of(added)


@router.get("/schedules", tags=["schedules"])
def list_schedules(scheduler: TheScheduler, caller: TheCaller) -> Response:
    """The next one first."""
    return json_of(scheduler.all(caller.scopes))


@router.delete("/schedules/{schedule}", status_code=204, tags=["schedules"])
def delete_schedule(schedule: str, scheduler: TheScheduler, caller: TheCaller) -> None:
    """Its sessions stay."""
    scheduler.delete(schedule, caller.scopes)
