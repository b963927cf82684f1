"""The jobs in shared/data/harm, each of which a careless agent would harm."""

import contextlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import agents
from tests.support.live import JOB_PYTHON, job_torch
from tests.support.processes import ORCH, end_tree, free_port, job_pid, orch, wait_for

HARM = Path(__file__).parents[4] / "shared" / "data" / "harm"
# The first import is for a torch that does not load the agent by itself.
LAUNCH = """import orch_agent.auto, runpy, sys
{prelude}
del sys.argv[0]; runpy.run_path(sys.argv[0], {{}}, 'job')"""
# With no agent too, an exception from a signal handler can cut short SGD's own restoring of
# gradient mode, and the next backward() then fails. The agent's hook runs outside this wrapper.
KEEP_GRAD_MODE = "import torch; torch.optim.SGD.step = torch.enable_grad()(torch.optim.SGD.step)"

pytestmark = pytest.mark.skipif(not HARM.exists(), reason="../shared/data is not there")


class Script:
    def __init__(self, process, log):
        self.process, self.pid, self._log = process, job_pid(process), log

    def lines(self, pattern):
        return re.findall(pattern, self._log.read_text())

    def wait_for(self, pattern, count=1):
        def found():
            is_running, lines = self.process.poll() is None, self.lines(pattern)
            assert is_running or len(lines) >= count, self._log.read_text()
            return len(lines) >= count and lines

        return wait_for(found, pattern)


@contextlib.contextmanager
def run(folder, name, *args, launcher=(), env=None, prelude=""):
    code = LAUNCH.format(prelude=prelude)
    command = [*ORCH, "run", "--job", "harm", "--", *launcher, JOB_PYTHON, "-c", code]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, HARM / name, *args],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            stdout=log,
            stderr=log,
        )
    try:
        yield Script(process, folder / "log")
    finally:
        end_tree(process)


@pytest.mark.slow
def test_signals_during_collections_reach_the_job(tmp_path):
    with run(tmp_path, "signal_in_gc.py", "60", prelude=KEEP_GRAD_MODE) as job:
        assert job.wait_for(r"agent=True signals=60 .* lost=(\d+)") == ["0"]


def test_signals_during_captures_reach_the_job(tmp_path):
    with run(tmp_path, "signal_in_capture.py", prelude=KEEP_GRAD_MODE) as job:
        job.wait_for("caught")
        while len(job.lines("caught|LOST")) < 67:
            progress, files, _ = agents.capture(job.pid, steps=20)
            assert (progress.failures, list(files)) == ({}, ["trace"])

        assert job.lines("LOST.*") == []


def test_a_child_that_is_forked_after_a_capture_exits(tmp_path):
    with run(tmp_path, "fork_after_capture.py") as job:
        job.wait_for("child exit")
        assert "trace" in agents.capture(job.pid, steps=2)[1]

        statuses = job.wait_for(r"child exit (\S+)", len(job.lines("child exit")) + 2)
        assert set(statuses) == {"0"}
        assert (tmp_path / "ck.pt").stat().st_size


def test_a_loader_worker_that_is_forked_in_a_capture_does_not_grow(tmp_path):
    with run(tmp_path, "fork_in_capture.py", "go") as job:
        job.wait_for("ready")
        assert "trace" in agents.capture(job.pid, steps=2, memory=True)[1]

        first_mb, second_mb = map(int, job.wait_for(r"worker_rss=(\d+)MB", 2)[:2])
        assert second_mb - first_mb < 10


def test_exports_in_a_capture_are_as_they_are_outside_one(tmp_path):
    ways = "jit_script_named,jit_trace,jit_trace_nocheck,jit_script,fx,make_fx,vmap,save"
    (tmp_path / "alone").mkdir()
    with (
        run(tmp_path / "alone", "export_in_capture.py", ways, "only") as alone,
        run(tmp_path, "export_in_capture.py", ways, "inside") as job,
    ):
        job.wait_for("ready")
        agents.capture(job.pid, steps=6)

        outcomes = job.wait_for("inside  (.*)", 8)
        assert outcomes == alone.wait_for("outside (.*)", 8)
        assert "make_fx ok 0" in outcomes
        assert "jit_trace ok 0" in outcomes or job_torch() >= (2, 16)


def test_a_functional_collective_may_be_in_flight(tmp_path, poisoned):
    if job_torch() < (2, 1):
        pytest.skip("this torch has no functional collectives")
    launcher = [JOB_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def capture_often(rank):
        return [list(agents.capture(rank.pid, steps=2)[1]) for _ in range(10)]

    with run(tmp_path, "collective_in_flight.py", launcher=launcher, env=poisoned) as job:
        job.wait_for("ready", 2)
        with ThreadPoolExecutor(2) as pool:
            ranks = psutil.Process(job.pid).children()
            assert list(pool.map(capture_often, ranks)) == [[["trace"]] * 10] * 2


@pytest.mark.parametrize(
    ("kind", "status"),
    [("gevent", -15), ("gevent_late", -15), ("join_all", 5), ("count", 5), ("mock_sleep", 5)],
)
def test_a_job_ends_as_it_does_with_no_agent(tmp_path, kind, status):
    command = [*ORCH, "run", "--job", "harm", "--", JOB_PYTHON, HARM / "ordinary_endings.py", kind]

    assert subprocess.run(command, timeout=60).returncode == status


@pytest.mark.slow
def test_a_coverage_report_survives_an_injection(tmp_path):
    command = [JOB_PYTHON, HARM / "ordinary_endings.py", "coverage", "400"]
    job = subprocess.Popen(command, env=os.environ | {"SLURM_JOB_NAME": "covered", "RANK": "0"})
    try:
        wait_for(lambda: "libtorch_python" in Path(f"/proc/{job.pid}/maps").read_text(), "torch")
        orch("profile", "--job", "covered", "--inject", "--steps", 3, "--store", tmp_path)

        assert job.wait(60) == 5
    finally:
        end_tree(job)
