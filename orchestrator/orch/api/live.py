"""The live page, and what it polls. These routes are the page's own, and no part of the API.

The page holds no data, and sends the token in a header as any client does. There is no cookie,
so another site's request carries no authority.
"""

from collections import defaultdict
from functools import cache
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from msgspec import Struct
from pydantic import AwareDatetime

from orch.api import listings
from orch.api.callers import TheCaller, TheController
from orch.api.health import RunHealth, run_healths
from orch.api.listings import PAGE_SIZE, Page, page_of
from orch.api.routes import json_of, run_of
from orch.api.stored_runs import StoredRuns
from orch.present import roles, verdict
from orch.present.figures import Charts, RunCharts, Source, run_charts, short_uuid, source
from orch.present.history import no_finding
from orch.present.pages import fill
from orch.sessions.cluster import Cluster
from orch.sessions.compare import change_page, comparison_page
from orch.sessions.controller import Controller
from orch.sessions.history import FoundRun, job_history
from orch.sessions.tasks import begin
from orch_analysis.reduce.metrics import Row, series
from orch_analysis.schema.findings import Share
from orch_analysis.schema.service import Progress
from orch_analysis.schema.summary import Summary
from orch_storage.archive import Archive
from orch_storage.layout import Scopes, is_within
from orch_storage.manifest import Manifest
from orch_workers.spec import Name, SessionSpec
from orch_workers.worker import Worker

router = APIRouter(include_in_schema=False)

# Each answer carries a minute of readings, every second.
_NODES_CHARTED = 8
_POINTS_TIMEOUT_S = 3
_HEADERS = {
    # Scripts are allowed inline, not by hash, because a report in a frame inherits this policy.
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; form-action 'none'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


class _Runs(Page[RunHealth]):
    named: RunHealth | None
    """The launch that was asked for, in case it is on a later page."""


class _Running(Struct, kw_only=True):
    id: str
    job: str
    scope: str
    run: str | None
    kind: str
    status: str
    detail: str | None
    steps: int | None
    steps_done: int | None
    left_s: float | None
    nodes: list[str]
    charts: Charts


class _History(Struct, kw_only=True):
    findings: list[tuple[str, str | None, str | None, str | None]]
    """Each one's title, line, role and cost."""
    remarks: list[str]
    accounting: list[Share]
    charts: RunCharts | None
    roles: str


@router.get("/")
def page() -> Response:
    return HTMLResponse(_page(), headers=_HEADERS)


def sign_in_page() -> Response:
    """Return the refusal for a browser at `/`: the same page, which then asks for the token."""
    return HTMLResponse(_page(), 401, _HEADERS | {"WWW-Authenticate": "Bearer"})


@router.get("/page/jobs")
def jobs(request: Request, controller: TheController) -> Response:
    return json_of(run_healths(controller, request.app.state.watcher))


@router.get("/page/runs")
def runs(
    request: Request,
    caller: TheCaller,
    job: Name | None = None,
    scope: Name | None = None,
    run: Name | None = None,
    match: Name | None = None,
    before: str = "~",
) -> Response:
    """List the stored launches of a job, or with no job, the last of each."""
    stored: StoredRuns = request.app.state.stored_runs
    scopes = _narrowed(caller.scopes, scope)
    if job is None:
        return json_of(page_of(stored.last_of_each(match, scopes, before)))
    found = page_of(stored.of_job(job, scopes, before))
    named = stored.named(job, scopes, run) if run and found.has_more else None
    return json_of(_Runs(found.items, found.has_more, named))


@router.get("/page/watched")
def is_watched(request: Request, caller: TheCaller, job: Name, scope: Name) -> Response:
    """Return whether a job is watched, or null if this controller cannot watch it."""
    watcher = request.app.state.watcher
    can_watch = watcher and is_within(scope, caller.scopes)
    return json_of(watcher.choices.is_watched(job, scope) if can_watch else None)


@router.get("/page/ready")
def ready(controller: TheController) -> Response:
    """Fail while the store or the workers would make a session fail."""
    controller.archive.store.check()
    controller.runs()
    return json_of(True)


@router.get("/page/paces")
def paces(controller: TheController) -> Response:
    """Return each run's step times so far. One rank's stand for all, and cost far less."""
    runs = [run for run in controller.runs() if run.lead]
    histories = controller.histories({n: run.lead for n, run in enumerate(runs) if run.lead})
    pasts = {
        run.id: FoundRun.running(run, {min(run.leaders): histories[n]}).past()
        for n, run in enumerate(runs)
    }
    return json_of({run: run_charts(one.history()) for run, one in pasts.items() if one})


@router.get("/page/history")
def history(
    controller: TheController,
    caller: TheCaller,
    job: Name,
    scope: Name | None = None,
    run: Name | None = None,
) -> Response:
    spec = SessionSpec(job=job, scope=scope, run=run)
    found = job_history(controller.archive.store, run_of(spec, controller, caller))
    priced = Summary(step_ms=sum(share.ms for share in found.accounting) or None)
    remarks = [None if found.findings else no_finding(found), *found.warnings]
    return json_of(
        _History(
            findings=[
                (verdict.title(f), f.location, f.role, verdict.cost(f, priced))
                for f in found.findings
            ],
            remarks=list(filter(None, remarks)),
            accounting=found.accounting,
            charts=run_charts(found),
            roles=roles.listed(found.roles) if found.roles[1:] else "",
        )
    )


@router.get("/page/incidents")
def incidents(
    request: Request,
    controller: TheController,
    job: Name | None = None,
    scope: Name | None = None,
    match: Name | None = None,
    before: str = "~",
) -> Response:
    watcher, archive = request.app.state.watcher, _archive_in(controller, scope)
    found = listings.incidents(watcher, archive, job, match, before) if watcher else ()
    return json_of(page_of(found))


@router.get("/page/stored")
def stored(
    controller: TheController,
    job: Name | None = None,
    scope: Name | None = None,
    match: Name | None = None,
    before: str | None = None,
) -> Response:
    archive = _archive_in(controller, scope)
    found = archive.search(job=job, limit=PAGE_SIZE + 1, before=before, matching=match)
    if not found:
        # A store that is gone lists as an empty one.
        archive.store.check()
    return json_of(page_of(map(listings.brief, found)))


@router.get("/page/stored/{session}")
def one_stored(session: str, controller: TheController) -> Response:
    return json_of(listings.brief(controller.archive.find(session)))


@router.get("/page/comparison/{session}")
def comparison(
    session: str, controller: TheController, base: str | None = None, before_step: int | None = None
) -> Response:
    """Compare the later of two sessions with the earlier, or one with its steps before a step."""
    archive = controller.archive
    first, last = sorted(map(archive.find, (base or session, session)), key=lambda one: one.id)
    files = (*first.artifacts, *last.artifacts)
    page = begin(
        controller.cluster.tasks, files, comparison_page, archive, first, last, before_step
    )
    return Response(page(), media_type="text/plain")


@router.get("/page/change")
def change(
    request: Request,
    controller: TheController,
    caller: TheCaller,
    job: Name,
    scope: Name | None = None,
    run: Name | None = None,
    step: Annotated[int, Query(ge=0, le=2**62)] = 0,
    until: AwareDatetime | None = None,
) -> Response:
    """Compare a launch's steps since an incident with those before it, from its history alone."""
    watcher = request.app.state.watcher
    launch = watcher.launches.all.get(run) if watcher else None
    # Its agents know more than its stored record, and they answer to the run id.
    run = launch.run.id if launch and not launch.has_ended else run
    found = run_of(SessionSpec(job=job, scope=scope, run=run), controller, caller)
    return Response(change_page(found, step, until), media_type="text/plain")


@router.get("/page/running")
def running(controller: TheController, node: str | None = None) -> Response:
    found = [
        _running(controller, run.manifest, run.progress, run.nodes, node)
        for run in controller.open_sessions
    ]
    for manifest in controller.inherited_sessions:
        nodes = list({rank.node for rank in manifest.ranks if rank.node})
        progress = Progress(id=manifest.id, status="running")
        found.append(_running(controller, manifest, progress, nodes, node))
    return json_of(found)


@cache
def _page() -> bytes:
    return fill("live.html")


def _narrowed(scopes: Scopes, scope: str | None) -> Scopes:
    return scopes if scope is None else frozenset([scope] if is_within(scope, scopes) else [])


def _archive_in(controller: Controller, scope: str | None) -> Archive:
    return controller.archive.within(_narrowed(controller.archive.scopes, scope))


def _running(
    controller: Controller,
    manifest: Manifest,
    progress: Progress,
    nodes: list[str],
    chosen: str | None,
) -> _Running:
    is_recording = progress.status == "running"
    nodes = sorted(nodes) if is_recording else []
    charted = [node for node in nodes if node == chosen] or nodes[:_NODES_CHARTED]
    done = [rank.steps_done for rank in progress.ranks if rank.steps_done is not None]
    duration_s = manifest.spec.get("duration_s") if is_recording else None
    elapsed_s = (controller.clock.time_ns() - (manifest.started_ns or manifest.created_ns)) / 1e9
    return _Running(
        id=manifest.id,
        job=manifest.job,
        scope=manifest.scope,
        run=manifest.run,
        kind=listings.kind_of(manifest),
        status=progress.status,
        detail=progress.detail,
        steps=progress.steps,
        steps_done=min(done, default=None),
        left_s=duration_s and max(duration_s - elapsed_s, 0),
        nodes=nodes,
        charts=Charts(sources=_sources(controller.cluster, manifest, charted) if charted else []),
    )


def _sources(cluster: Cluster, manifest: Manifest, nodes: list[str]) -> list[Source]:
    # Not through the session, which would drop a node that is slow to answer.
    replies = cluster.call(nodes, Worker.recent_points, manifest.id, timeout_s=_POINTS_TIMEOUT_S)
    by_source: dict[tuple[str, str | None], list[Row]] = defaultdict(list)
    for node, tables in sorted(replies.values.items()):
        for row in (row for rows in tables.values() for row in rows):
            by_source[node, row.get("uuid")].append(row)
    return [
        source(node, uuid and short_uuid(uuid), series(rows), manifest.created_ns)
        for (node, uuid), rows in by_source.items()
    ]
