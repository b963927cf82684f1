"""Where the parts of a merge run."""

import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest

from benchmarks.traces.stored_job import store_large_job
from orch.sessions import digests, tasks
from orch.sessions.lifecycle import Clock, SessionRun
from orch.sessions.merge import merge_session
from orch_storage import layout
from orch_storage.archive import Archive, SessionFolder
from orch_storage.store import Store
from tests.support.processes import wait_for

NODES, CULPRIT = 10, 17
OLD_SESSION = Path(__file__).parents[3] / "fixtures" / "session-v1"


class NotingTasks(tasks.RemoteExecutor):
    """Runs each task at once, except those named in `never_starts`, and notes its name."""

    def __init__(self, never_starts=()):
        self.names, self.futures, self._never_starts = [], [], never_starts

    def submit(self, function, /, *args):
        self.names.append(function.__name__)
        self.futures.append(future := Future())
        if function.__name__ not in self._never_starts:
            future.set_result(function(*args))
        return future


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    archive = Archive(Store(str(tmp_path_factory.mktemp("store"))))
    store_large_job(archive, 8 * NODES, CULPRIT)
    return archive


@pytest.fixture
def in_three_parts(monkeypatch):
    monkeypatch.setattr(digests, "_NODES_IN_A_PART", 4)


def merged(archive, executor):
    merge_session(archive, manifest := archive.find("latest"), executor)
    return manifest


def test_a_small_session_needs_no_task(archive):
    manifest = merged(archive, executor := NotingTasks())

    assert manifest.state == "complete"
    assert executor.names == []


def test_a_large_session_is_judged_by_a_task_that_submits_the_gathering(archive, in_three_parts):
    manifest = merged(archive, executor := NotingTasks())

    assert executor.names == ["summarise", "gather", "gather", "gather", "warm_up"]
    assert manifest.state == "complete"
    assert str(CULPRIT) in manifest.verdict


def test_parts_for_which_no_process_is_free_are_gathered_by_the_judge(archive, in_three_parts):
    manifest = merged(archive, executor := NotingTasks(never_starts=["gather"]))

    assert manifest.state == "complete"
    assert [future.cancelled() for future in executor.futures][1:4] == [True] * 3


def test_large_raw_files_are_read_in_tasks_even_in_a_small_session(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_LIGHT_BYTES", 0)
    folder = shutil.copytree(OLD_SESSION, tmp_path / "session")
    (folder / layout.rank_folder(0) / layout.DIGEST).write_bytes(b"damaged")

    manifest = merged(SessionFolder(Store(str(folder))), executor := NotingTasks())

    assert manifest.state == "complete"
    assert {"_rebuild", "store_timeline"} <= set(executor.names)
    assert "summarise" not in executor.names


def test_a_process_is_kept_ready_while_a_large_session_records(archive, in_three_parts):
    class Recording(SessionRun):
        def _record(self):
            self._enter("running")
            wait_for(lambda: executor.names.count("warm_up") > 1, "a second warm-up")

    executor = NotingTasks()
    run = Recording(archive.find("latest"), archive, executor, Clock())

    run.run()

    assert run.progress.status == "complete"
