"""A worker's injection into one rank, under the jobs' Python."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from orch_workers.discovery import find_ranks
from orch_workers.injection import gdb, rank, remote_exec
from orch_workers.injection.errors import Refusal
from orch_workers.injection.interpreter import Build
from tests.support import agents, killing
from tests.support.live import LiveJob
from tests.support.processes import wait_for
from tests.support.restless import PERIOD, Nursery

MAX_PAUSE_S = killing.MAX_PAUSE_S


@pytest.fixture(scope="module")
def nursery():
    with Nursery() as made:
        yield made


@pytest.fixture
def pair(nursery):
    """Two ranks, which must train on with the same losses and an empty log."""
    with nursery.pair() as fresh:
        fresh.wait_for_steps(PERIOD)
        losses = fresh.losses(0)[:PERIOD]
        yield fresh
        fresh.wait_for_steps(PERIOD)
        assert fresh.repeats(losses)
        assert fresh.read("log", 0) + fresh.read("log", 1) == ""
        for process in fresh.processes:
            killing.remove_parcels(process.pid)


@pytest.fixture
def by_gdb(pair):
    if remote_exec.suits(pid := pair.processes[0].pid, Build.of(pid)):
        pytest.skip("this Python needs no gdb")


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: process.status() == "stopped")
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def is_hung(process):
    try:
        rank.check(process, patience_s=0.5)
    except Refusal as refusal:
        return "in one native call for 0.5 s, so it is hung" in str(refusal)
    return False


def only_rank(job):
    pid = job.execute("result = os.getpid()")
    return next(process for process in find_ranks("test", below=pid) if process.pid == pid)


def test_an_injected_rank_gives_a_trace_and_keeps_no_file(pair):
    process = pair.found(0)

    rank.check(process)
    assert pair.read("moment", 0) == "" and not pair.found(0).has_agent
    pause_s = rank.inject(process, MAX_PAUSE_S)
    pair.wait_for_steps(2)
    _, files, _ = agents.capture(process.pid, steps=2)

    assert 0 < pause_s < MAX_PAUSE_S
    assert "gloo:all_reduce" in agents.event_names(files["trace"])
    assert killing.parcels(process.pid) == []
    assert not pair.found(1).has_agent


def test_a_rank_that_is_hung_in_native_code_is_left_alone(pair):
    with stopped(pair.processes[1]):
        with pytest.raises(Refusal, match="it is stopped"):
            rank.check(pair.found(1))
        wait_for(lambda: is_hung(pair.found(0)), "rank 0 to wait in a collective", 20)

    pair.wait_for_steps(2)
    assert pair.read("moment", 0) == pair.read("moment", 1) == ""


@pytest.mark.slow
def test_a_request_that_is_not_taken_in_time_is_withdrawn(pair):
    before = set(Path("/tmp").glob("orch-inject-*"))
    with stopped(pair.processes[1]):
        wait_for(lambda: is_hung(pair.found(0)), "rank 0 to wait in a collective", 20)
        with pytest.raises(Refusal, match="so orch withdrew it"):
            rank.inject(pair.found(0), MAX_PAUSE_S, patience_s=0.3)

    pair.wait_for_steps(PERIOD)
    assert not pair.found(0).has_agent
    for left in set(Path("/tmp").glob("orch-inject-*.py")) - before:
        if not left.stat().st_size:
            left.unlink()
    rank.inject(pair.found(0), MAX_PAUSE_S)
    assert pair.found(0).has_agent


@pytest.mark.slow
def test_a_rank_under_a_debugger_is_refused(pair):
    pid = pair.processes[0].pid
    with subprocess.Popen(["strace", "-qq", "-o", os.devnull, "-p", str(pid)]) as strace:
        try:
            wait_for(lambda: killing.is_traced(pid))
            with pytest.raises(Refusal, match=f"process {strace.pid} is tracing it"):
                rank.check(pair.found(0))
        finally:
            strace.terminate()


@pytest.mark.usefixtures("by_gdb")
def test_a_node_without_gdb_says_so(pair, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(Refusal, match="its node has no gdb: install"):
        rank.check(pair.found(0))


@pytest.mark.usefixtures("by_gdb")
def test_gdb_is_ended_at_the_pause_budget(pair, monkeypatch):
    monkeypatch.setattr(
        gdb, "_commands", lambda pid, _: [f"attach {pid}", "while 1", "echo", "end"]
    )

    with pytest.raises(Refusal, match="over --max-pause"):
        rank.inject(pair.found(0), max_pause_s=0.3)

    wait_for(lambda: not killing.is_traced(pair.processes[0].pid), timeout_s=5)


@pytest.mark.usefixtures("by_gdb")
@pytest.mark.parametrize("victim", killing.VICTIMS)
def test_a_kill_while_gdb_holds_the_rank_leaves_it_running(pair, victim):
    def kill():
        delay_s = random.uniform(0, 0.005)
        return killing.kill_injector(pair.found(0), victim, delay_s, once_traced=True)

    wait_for(kill, "a kill that lands in time")

    pair.wait_for_steps(2, timeout_s=20)
    assert not killing.is_traced(pair.processes[0].pid)


@pytest.mark.slow
def test_a_python_that_turned_remote_debugging_off_is_refused():
    with Nursery(env={"PYTHON_DISABLE_REMOTE_DEBUG": "1"}) as nursery, nursery.pair() as pair:
        if Build.of(pair.processes[0].pid).minor < remote_exec.FIRST_MINOR:
            pytest.skip("this Python has no such switch")
        with pytest.raises(Refusal, match="remote debugging turned off"):
            rank.check(pair.found(0))


@pytest.mark.slow
def test_a_libpython_that_was_replaced_is_refused(tmp_path):
    if not sysconfig.get_config_var("Py_ENABLE_SHARED"):
        pytest.skip("this Python has no libpython")
    library = Path(shutil.copy(Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME")), tmp_path))
    env = {"LD_PRELOAD": str(library)}
    with Nursery(sys.executable, env=env) as nursery, nursery.pair() as pair:
        library.unlink()
        with pytest.raises(Refusal, match=f"{library} was replaced since it started"):
            rank.check(pair.found(0))


@pytest.mark.slow
def test_a_profiler_that_the_job_prepared_earlier_is_respected(tmp_path):
    with LiveJob(tmp_path, ranks=None, agent=False) as job:
        job.trigger("prepare", 0)
        rank.inject(process := only_rank(job), MAX_PAUSE_S)
        job.wait_for_steps(2)

        progress, files, _ = agents.capture(process.pid, steps=2)
        assert "trace" not in files and "own profiler" in progress.failures["torch"]

        job.trigger("finish", 0)
        assert "trace" in agents.capture(process.pid, steps=2)[1]
        job.assert_unharmed()


@pytest.mark.slow
def test_a_compiled_job_is_traced_and_does_not_keep_compiling(tmp_path):
    with LiveJob(tmp_path, "--compile", ranks=None, agent=False) as job:
        before = job.state()[1]
        rank.inject(process := only_rank(job), MAX_PAUSE_S)
        job.wait_for_steps(5)
        compiled = job.state()[1]

        assert "trace" in agents.capture(process.pid, steps=2)[1]
        job.assert_unharmed()
        assert job.state()[1] == compiled <= before + 1


@pytest.mark.slow
def test_a_job_that_the_agent_could_upset_is_refused(tmp_path):
    hooks = """
        from torch.optim.optimizer import register_optimizer_step_post_hook as register
        hooks = [register(lambda *_: None) for _ in range(2)]
    """
    with LiveJob(tmp_path, ranks=None, agent=False) as job:
        job.execute(hooks)

        with pytest.raises(Refusal, match="several global optimizer hooks"):
            rank.inject(only_rank(job), MAX_PAUSE_S)

        assert not only_rank(job).has_agent
        job.assert_unharmed()
