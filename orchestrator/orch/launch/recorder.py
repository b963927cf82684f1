"""The process that records a job from its launch and stores the session."""

import json
import os
import select
import shlex
import sys
import tempfile
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from orch.errors import OrchError
from orch.launch.supervisor import LaunchRequest, outlast_the_job, say
from orch.sessions.lifecycle import Clock, SessionRun
from orch.sessions.publish import new_manifest, put_files
from orch.sessions.runs import group_runs
from orch.settings import load_settings
from orch_storage.archive import Archive
from orch_storage.errors import StoreError
from orch_storage.manifest import Manifest
from orch_storage.store import Store
from orch_workers.capture.launch import LaunchCapture
from orch_workers.samplers import pyspy
from orch_workers.spec import SessionSpec

# New processes are looked for often at first, when most of them start.
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.03, 0.25
_NICENESS = 5


class LaunchRun(SessionRun):
    """The kind of session whose files this process has recorded, with no controller or worker.

    It is opened only once the recording is over, so that a slow store never delays the sampling.
    """

    def __init__(self, manifest: Manifest, folder: Path, archive: Archive, tasks: Executor) -> None:
        super().__init__(manifest.model_copy(deep=True), archive, tasks, Clock())
        self._folder = folder

    def _record(self) -> None:
        self._enter("running")
        paths = sorted(self._folder.glob("[!.]*/[!.]*"))
        files = {path.relative_to(self._folder).as_posix(): path for path in paths}
        put_files(self._archive, self.manifest, files)


def main(request: LaunchRequest) -> str | None:
    """Record the job whose pid arrives on stdin, and return what to tell the user."""
    spec = SessionSpec(
        job=request.job, duration_s=request.duration_s, interval_s=0.1, rate_hz=request.rate_hz
    )
    store_url = load_settings(store=request.store).store_url
    pyspy.executable()
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
        print("ready", flush=True)
        if not (line := sys.stdin.readline()):
            return None
        manifest = new_manifest("profile", None, spec.job or "")
        manifest.spec = spec.model_dump(mode="json", exclude_defaults=True)
        manifest.from_launch = True
        pid, start_ns = map(int, line.split())
        capture = LaunchCapture(spec, Path(scratch), pid, start_ns)
        _poll_until_over(capture, request.duration_s or 0)
        run = max(group_runs(capture.stop()), key=lambda run: len(run.ranks), default=None)
        manifest.ranks, warnings = capture.finish(run.ranks if run else {})
        if run is None:
            return "no profile was stored: the job ended before it could be sampled."
        manifest.warnings = run.warnings + warnings
        try:
            url, trouble = _store(manifest, Path(scratch), store_url), ""
        except StoreError as error:
            url = _store(manifest, Path(scratch), tempfile.mkdtemp(prefix="orch-kept-"))
            trouble = f"{error} The session was kept in a temporary folder. "
        return f"{trouble}`orch show {shlex.quote(url)}` opens the profile."


def _poll_until_over(capture: LaunchCapture, duration_s: float) -> None:
    began_s = time.monotonic()
    while (elapsed_s := time.monotonic() - began_s) < duration_s:
        wait_s = min(_FIRST_POLL_S + elapsed_s / 100, _SLOWEST_POLL_S)
        job_has_ended = select.select([sys.stdin], [], [], wait_s)[0]
        if job_has_ended:
            return
        capture.poll()
    # The job goes on, and comes first.
    os.nice(_NICENESS)


def _store(manifest: Manifest, folder: Path, store_url: str) -> str:
    """Run the session to its end in this store, and return its URL."""
    archive = Archive(Store(store_url))
    archive.store.check()
    with ThreadPoolExecutor() as tasks:
        session = LaunchRun(manifest, folder, archive, tasks)
        session.open()
        session.run()
    if session.store_error:
        raise session.store_error
    return archive.url(manifest)


if __name__ == "__main__":
    outlast_the_job()
    try:
        message = main(LaunchRequest(*json.loads(sys.argv[1])))
    except Exception as error:
        cause = str(error) if isinstance(error, OrchError | OSError) else repr(error)
        message = f"no profile was stored, and the job is not affected: {cause}"
    if message:
        say(message)
