"""Says how runs ended, from their records in the store, which outlive any controller."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from orch.api.health import RunHealth, end_of, launch_health
from orch.sessions.controller import Controller
from orch.sessions.launches import (
    STILL_WRITTEN_S,
    StoredLaunch,
    endings_of,
    nodes_of,
    ranks_of,
    stored_launches,
)
from orch_analysis.history.run import moment
from orch_storage import layout, watching
from orch_storage.layout import Scopes

_JOBS_AT_ONCE = 8
_REMEMBERED = 5000
# With no service, each node names a launch's folder after its own start.
_NODES_START_WITHIN = timedelta(minutes=15)


class StoredRuns:
    """Remembers the records that no longer change, since a large job has a file for each node."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._settled: dict[str, RunHealth] = {}

    def of_job(self, job: str, scopes: Scopes, before: str) -> Iterator[RunHealth]:
        """Return a job's launches from before the one with that name, newest first."""
        folders = self._folders(job, scopes)
        return self._read([folder for folder in folders if layout.launch_of(folder) < before])

    def named(self, job: str, scopes: Scopes, run: str) -> RunHealth | None:
        """Return the launch with that name, or the last with that run id."""
        folders = self._folders(job, scopes)
        own = next((one for one in folders if layout.is_launch(one, run)), None)
        if own is None or (start := layout.start_of(name := layout.launch_of(own))) is None:
            return None
        newest = layout.id_floor(start + _NODES_START_WITHIN)
        launches = self._read([one for one in folders if layout.launch_of(one) < newest])
        return next((one for one in launches if name in one.launches), None)

    def last_of_each(
        self, matching: str | None, scopes: Scopes, before: str
    ) -> Iterator[RunHealth]:
        """Yield the last launch of each job whose name holds that text, newest first."""
        by_job: dict[str, list[str]] = defaultdict(list)
        for folder in self._folders(None, scopes):
            by_job[folder.rpartition("/")[0]].append(folder)
        wanted = [
            folders
            for job, folders in by_job.items()
            if layout.holds(job.rpartition("/")[2], matching)
            and layout.launch_of(folders[0]) < before
        ]
        for start in range(0, len(wanted), _JOBS_AT_ONCE):
            jobs = map(self._read, wanted[start : start + _JOBS_AT_ONCE])
            with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
                lasts = list(pool.map(lambda launches: next(launches, None), jobs))
            yield from filter(None, lasts)

    def _folders(self, job: str | None, scopes: Scopes) -> list[str]:
        return watching.history_folders(self._controller.archive.store, job, scopes)

    def _read(self, folders: list[str]) -> Iterator[RunHealth]:
        """Yield the launches in one job's folders, which come newest first."""
        while folders:
            if (health := self._settled.get(folders[0])) is None:
                launch = next(stored_launches(self._controller.archive.store, folders), None)
                if launch is None:
                    return
                health = self._judge(launch)
            yield health
            folders = [one for one in folders if layout.launch_of(one) < health.launches[0]]

    def _judge(self, launch: StoredLaunch) -> RunHealth:
        files, names = launch.files or launch.firsts, sorted(map(layout.launch_of, launch.folders))
        last, endings = files[-1], endings_of(files)
        is_settled = self._controller.clock.time_ns() - last.saved_ns > STILL_WRITTEN_S * 1e9
        has_ended = all(one.ending for one in ranks_of(files).values())
        if endings and (has_ended or is_settled):
            state, detail = end_of(endings, nodes_of(files))
        else:
            state = "ended" if is_settled else "unknown"
            detail = f"It was last seen at {moment(last.saved_ns):%Y-%m-%d %H:%M:%S} UTC."
        health = launch_health(last.job, last.scope, names, state, detail)
        # A node that was only cut off carries on with its record.
        if is_settled and has_ended:
            if len(self._settled) >= _REMEMBERED:
                self._settled.clear()
            self._settled[launch.folders[0]] = health
        return health
