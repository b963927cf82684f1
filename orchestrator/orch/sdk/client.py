"""The SDK's client, which starts sessions and finds stored ones."""

import contextlib
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from os import PathLike, fspath
from typing import TYPE_CHECKING, Self, Unpack, get_args

from orch.errors import InputError, OrchError, require_linux
from orch.locations import is_session_id
from orch.sdk.connection import LOCAL_JOBS, Connection
from orch.sdk.http import Http
from orch.sdk.options import ProfileOptions, make_spec, with_kineto_config
from orch.sdk.session import Session
from orch.sessions.runs import Selection, group_runs, select
from orch.sessions.stored import LocalSessions, current, surplus
from orch.settings import load_settings
from orch_analysis.schema.compare import Stretch
from orch_analysis.schema.hang import MAX_PATIENCE_S
from orch_analysis.schema.history import JobHistory
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.service import Check, Checkup, Job, Progress, Schedule, State
from orch_analysis.schema.watch import Incident, Watched
from orch_storage import layout, watching
from orch_storage.archive import SessionFolder
from orch_storage.schedules import MAX_EVERY_S, MIN_EVERY_S
from orch_storage.store import Store
from orch_workers import discovery
from orch_workers.options import MAX_TRACED_S
from orch_workers.spec import MAX_POINTS, SessionSpec

if TYPE_CHECKING:
    from orch.sessions.history import FoundRun

_LONGEST_OPEN_METRICS_S = 86_400
_WATCHING = "Watching needs"


class Client:
    """Profiles running jobs and opens stored sessions.

    With no controller to connect to, it starts its own, and ends it on `close` or at exit.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        store: str | PathLike[str] | None = None,
    ) -> None:
        settings = load_settings(
            address=address, token=token, store=fspath(store) if store else None
        )
        self._connection = Connection(settings)
        self._store_url = settings.store_url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def jobs(self) -> list[Job]:
        if self._connection.is_embedded:
            from orch_workers.monitor.histories import lost_pcts

            runs = group_runs(_local_ranks())
            lost = lost_pcts({run.id: run.lead for run in runs if run.lead})
            return [run.describe(lost.get(run.id)) for run in runs]
        return self._connection.controller().ask("GET", "/jobs", list[Job])

    def history(
        self, job: str | None = None, *, run: str | None = None, scope: str | None = None
    ) -> JobHistory:
        """Return a job's whole run: what recurs, what changed, stalls and memory growth.

        It reads what the agents have kept, or for a job that has ended, what `orch run` or
        `orch up` stored. It starts no profiler.
        """
        spec = make_spec(job, {"run": run, "scope": scope})
        if not self._connection.is_embedded:
            return self._connection.controller().ask(
                "POST", "/history", JobHistory, json=_body(spec)
            )
        from orch.sessions.history import job_history

        return job_history(self._connection.archive.store, self._find_run(spec))

    def memory(
        self, job: str | None = None, *, run: str | None = None, scope: str | None = None
    ) -> GpuMemory:
        """Return what fills each rank's GPU now, or did when the job ran out of memory."""
        spec = make_spec(job, {"run": run, "scope": scope})
        if not self._connection.is_embedded:
            return self._connection.controller().ask("POST", "/memory", GpuMemory, json=_body(spec))
        from orch.sessions.memory import job_memory
        from orch_workers.monitor.memory import read_memories

        return job_memory(self._connection.archive.store, spec, _select_here, read_memories)

    def watch(self, job: str, *, scope: str | None = None, off: bool = False) -> Watched:
        """Have `orch up` watch a job for incidents, or stop. The job need not be running."""
        spec = make_spec(job, {"scope": scope})
        body = {"job": spec.job, "scope": spec.scope, "off": off}
        return self._service(_WATCHING).ask("POST", "/watches", Watched, json=body)

    def watched(self) -> Watched:
        return self._service(_WATCHING).ask("GET", "/watches", Watched)

    def incidents(self, job: str | None = None, *, limit: int | None = 50) -> list[Incident]:
        """List incidents, newest first. With no service, it reads the store."""
        if limit is not None and limit < 1:
            raise InputError("The limit must be at least 1.")
        if self._connection.is_embedded:
            stored = watching.load_incidents(self._connection.archive.store, job, limit)
            return [incident.public() for incident in stored]
        params = {name: value for name, value in (("job", job), ("limit", limit)) if value}
        return self._connection.controller().ask("GET", "/incidents", list[Incident], params=params)

    def profile(
        self,
        job: str | None = None,
        *,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Unpack[ProfileOptions],
    ) -> Session:
        """Run a session to its end. Raise OrchError if it fails; Ctrl-C cancels it."""
        session = self.submit(job, **options)
        with _cancelled_by_ctrl_c(session):
            session.wait(on_progress=on_progress)
        if session.status in ("failed", "cancelled"):
            raise _unfinished(session)
        return session

    def start(
        self, job: str | None = None, *, detach: bool = False, **options: Unpack[ProfileOptions]
    ) -> Session:
        """Start a session that runs until `stop()` or `duration_s`. Return once all ranks record.

        With `detach`, it also outlives this process, and `session(id)` finds it again.
        """
        options = with_kineto_config(options)
        if not (options.get("steps") or options.get("duration_s")):
            options["duration_s"] = _longest_s(make_spec(job, options))
        session = self.submit(job, **options)
        if not (options.get("start_time") or options.get("start_step")):
            with _cancelled_by_ctrl_c(session):
                session._wait_until(lambda progress: progress.has_begun)
        if detach:
            self._connection.detach(session.id)
        return session

    def submit(self, job: str | None = None, **options: Unpack[ProfileOptions]) -> Session:
        """Queue a session and return at once."""
        spec = make_spec(job, with_kineto_config(options))
        controller = self._connection.controller()
        progress = controller.ask("POST", "/sessions", Progress, json=_body(spec))
        return self.session(progress.id)

    def schedule(
        self,
        job: str | None = None,
        *,
        every_s: float,
        keep: int | None = None,
        **options: Unpack[ProfileOptions],
    ) -> Schedule:
        """Repeat a session, from `start_time` or else from now, and keep the last `keep`."""
        if not MIN_EVERY_S <= every_s <= MAX_EVERY_S:
            raise InputError("--every must be from 1s to a year.")
        if keep is not None and keep < 1:
            raise InputError("--keep must be at least 1.")
        spec = make_spec(job, with_kineto_config(options))
        body = {"spec": _body(spec), "every_s": every_s, "keep": keep}
        return self._service().ask("POST", "/schedules", Schedule, json=body)

    def schedules(self) -> list[Schedule]:
        return self._service().ask("GET", "/schedules", list[Schedule])

    def unschedule(self, schedule_id: str) -> None:
        """Delete a schedule, but not the sessions that it made."""
        if not schedule_id.isalnum():
            raise InputError(f"No schedule {schedule_id!r}. `orch schedules` lists them.")
        self._service().send("DELETE", f"/schedules/{schedule_id}")

    def doctor(self) -> list[Check]:
        """Check the controller and its nodes, or with no controller, this machine."""
        if self._connection.is_embedded:
            return _examine_this_machine(self._store_url)
        return _examine_controller(self._connection.controller())

    def hang(
        self,
        job: str | None = None,
        *,
        run: str | None = None,
        patience_s: float | None = None,
        scope: str | None = None,
    ) -> Session:
        """Check a job that may be stuck, and name the ranks that the others wait for.

        A stall is a hang once it has lasted `patience_s`. The default follows the job's pace.
        Ctrl-C cancels the check.
        """
        if patience_s is not None and not 0 < patience_s <= MAX_PATIENCE_S:
            raise InputError(f"The patience must be over 0 and at most {MAX_PATIENCE_S} s.")
        spec = make_spec(job, {"run": run, "scope": scope})
        progress = self._connection.controller().ask(
            "POST",
            "/hangs",
            Progress,
            json=_body(spec),
            params={"wait": False} | ({"patience_s": patience_s} if patience_s else {}),
        )
        session = self.session(progress.id)
        with _cancelled_by_ctrl_c(session):
            session.wait()
        if session.status == "cancelled" or layout.SUMMARY not in session.files:
            raise _unfinished(session)
        return session

    def session(self, reference: str | PathLike[str] = "latest") -> Session:
        """Find a session by its id, a unique prefix of that, `latest`, or its folder or URL."""
        text = fspath(reference)
        if not is_session_id(text, takes_files=False):
            folder = SessionFolder(Store(text.removesuffix(f"/{layout.MANIFEST}")))
            return Session(folder.find(), LocalSessions(folder))
        stored = self._connection.sessions
        return Session(stored.find(text), stored, self._connection.controller_of)

    def current_session(self) -> Session:
        """Return the session that `orch stop` means: the one that runs, or else the last profile.

        One that a person started goes before a schedule's or an incident's. Raise InputError if
        that leaves several.
        """
        stored = self._connection.sessions
        return Session(current(stored.search), stored, self._connection.controller_of)

    def sessions(
        self,
        *,
        job: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = 20,
    ) -> list[Session]:
        """List stored sessions, newest first."""
        if status is not None and status not in get_args(State):
            raise InputError(f"A status is one of {', '.join(get_args(State))}, not {status!r}.")
        if limit is not None and limit < 1:
            raise InputError("The limit must be at least 1.")
        stored = self._connection.sessions
        since, until = (moment and moment.astimezone() for moment in (since, until))
        found = stored.search(job=job, status=status, since=since, until=until, limit=limit)
        return [Session(manifest, stored, self._connection.controller_of) for manifest in found]

    def prune(
        self,
        *,
        older_than_s: float | None = None,
        keep: int | None = None,
        job: str | None = None,
        dry_run: bool = False,
    ) -> list[Session]:
        """Delete finished sessions past an age, or past each job's `keep` newest, and list them.

        With both, a session goes only if it is past both. `keep` counts each kind of session apart,
        and an open incident's report always stays.
        """
        _check_limits(older_than_s, keep)
        stored = self._connection.sessions
        pruned = surplus(stored.search(job=job), keep=keep or 0, older_than_s=older_than_s)
        if any(manifest.incident for manifest in pruned):
            still_open = {one.id for one in self.incidents(job, limit=None) if not one.closed}
            pruned = [manifest for manifest in pruned if manifest.incident not in still_open]
        # The oldest go first, so that a prune that is cut short leaves the newest.
        for manifest in () if dry_run else reversed(pruned):
            stored.delete(manifest)
        return [Session(manifest, stored) for manifest in pruned]

    def prune_histories(
        self,
        *,
        older_than_s: float | None = None,
        keep: int | None = None,
        job: str | None = None,
        dry_run: bool = False,
    ) -> list[str]:
        """Delete the records of launches that have ended, as `prune` does, and list them."""
        from orch.sessions.launches import PruneRequest, prune_launches

        _check_limits(older_than_s, keep)
        request = PruneRequest(job, keep or 0, older_than_s, dry_run)
        if self._connection.is_embedded:
            return prune_launches(self._connection.archive.store, request)
        params = {name: value for name, value in request._asdict().items() if value is not None}
        return self._connection.controller().ask("DELETE", "/history", list[str], params=params)

    def _stretch(self, job: str, steps: range) -> Stretch:
        """Return those steps of a job's history, for `orch.compare`."""
        spec = make_spec(job, {})
        if self._connection.is_embedded:
            return self._find_run(spec).stretch(steps)
        options = {
            "json": _body(spec),
            "params": {"first_step": steps.start, "end_step": steps.stop},
        }
        return self._connection.controller().ask("POST", "/history/stretch", Stretch, **options)

    def _find_run(self, spec: SessionSpec) -> "FoundRun":
        from orch.sessions.history import find_run
        from orch_workers.monitor.histories import read_histories

        return find_run(self._connection.archive.store, spec, _select_here, read_histories)

    def _service(self, what: str = "Schedules need") -> Http:
        if self._connection.is_embedded:
            raise InputError(
                f"{what} a controller that stays up. Start one on this store with "
                "`orch up`, or set ORCH_ADDRESS."
            )
        return self._connection.controller()


def _check_limits(older_than_s: float | None, keep: int | None) -> None:
    if older_than_s is None and keep is None:
        raise InputError("Say what to prune: --older-than 30d, --keep 20, or both.")
    if not ((older_than_s or 0) >= 0 and (keep or 0) >= 0):
        raise InputError("The age and the number to keep must be 0 or more.")


def _select_here(spec: SessionSpec) -> Selection:
    # Elsewhere no job runs, and a stored history can still be read.
    return select(spec, _local_ranks() if sys.platform == "linux" else [])


def _local_ranks() -> list[discovery.RankProcess]:
    require_linux(LOCAL_JOBS)
    return discovery.find_ranks(socket.gethostname())


def _examine_controller(http: Http) -> list[Check]:
    try:
        found = http.ask("GET", "/doctor", Checkup)
    except OrchError as error:
        fix = "Check ORCH_ADDRESS and ORCH_TOKEN, and that `orch ready` passes on the head."
        return [Check("controller", None, "failed", str(error), fix)]
    from importlib.metadata import version

    own, theirs = version("orch-profiler"), found.versions["orch"]
    versions = Check("versions", None, "ok", f"This client and the controller are orch {own}.")
    if own != theirs:
        detail = f"This client is orch {own}, and the controller {theirs}."
        versions = Check("versions", None, "warning", detail, f"Install orch {theirs} here.")
    return [Check("controller", None, "ok", f"It answers at {http.url}."), versions, *found.checks]


def _examine_this_machine(store_url: str) -> list[Check]:
    """Check what an embedded controller would need."""
    require_linux("Checking this machine")
    from orch_workers import checkup

    detail = "None is running, so each command starts its own, which sees only this machine."
    return [
        Check("controller", None, "skipped", detail),
        Check("versions", None, "ok", f"{checkup.spell(checkup.versions())}."),
        Check("store", None, *checkup.check_store(store_url)),
        *checkup.check_machine(socket.gethostname(), tries_own_torch=True),
    ]


def _body(spec: SessionSpec) -> dict[str, object]:
    """Return a spec as JSON, with only what differs from the defaults."""
    return spec.model_dump(mode="json", exclude_defaults=True)


def _unfinished(session: Session) -> OrchError:
    return OrchError(f"Session {session.id} {session.status}. {session.reason}")


def _longest_s(spec: SessionSpec) -> float:
    """Return how long a session that waits for `stop()` may run."""
    if not spec.is_bounded:
        return MAX_TRACED_S
    point_s = (spec.interval_s or 1) * spec.samples_per_point
    return min(_LONGEST_OPEN_METRICS_S, MAX_POINTS * point_s)


@contextlib.contextmanager
def _cancelled_by_ctrl_c(session: Session) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        session.cancel()
        raise
