"""Unchanged jobs under each launcher are found with the right ranks, and profiled."""

import pstats
import secrets
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from orch.cluster.environment import ray_environment
from orch_analysis.schema.records import trace_name
from orch_storage.layout import MERGED_CPROFILE, rank_folder
from orch_workers.discovery import find_ranks
from orch_workers.host.own import OWN_PROCESS_VARIABLE
from tests.support.captures import per_step, trace_events
from tests.support.live import LiveJob
from tests.support.processes import free_port, wait_for

STEPS = 4


def self_launching(out, *args, **options):
    """A job that starts its two ranks itself."""
    job = LiveJob(out, *args, ranks=None, **options)
    job.ranks = range(2)
    return job


def found(job, below=None):
    """The pid of each process of the job that discovery takes for a rank, and its rank."""
    return {p.pid: p.rank for p in find_ranks("node", below or job.pid)}


def declared(job):
    """The same, as the job's own ranks wrote it down."""
    return {int((job.out / f"pid-{rank}").read_text()): rank for rank in job.ranks}


def events_by_rank(session):
    """Checks that both ranks recorded the same steps."""
    first, second = session.summary.ranks
    assert (session.status, first.rank, second.rank) == ("complete", 0, 1)
    assert len(first.steps) == STEPS
    assert first.steps == second.steps
    return [trace_events(session.read(f"{rank_folder(r)}/{trace_name(r)}")) for r in (0, 1)]


@pytest.mark.slow
def test_mp_spawn_with_gradient_accumulation(tmp_path, client):
    with self_launching(tmp_path, "--spawn", 2, "--variant", "accumulate") as job:
        assert sorted(found(job).values()) == [0, 1]

        for events in events_by_rank(client.profile(job.name, steps=STEPS)):
            assert per_step(events, "DistributedDataParallel.forward") == [2] * STEPS
            assert per_step(events, "Optimizer.step#") == [1] * STEPS
        job.assert_unharmed()


@pytest.mark.slow
def test_torchrun_with_two_compiled_optimizers_and_a_compiled_model(tmp_path, client):
    with LiveJob(tmp_path, "--variant", "two", "--compile", env={"TORCH_LOGS": "dynamo"}) as job:
        job.wait_for_steps(16)
        compiled = job.log.read_text().count("start tracing")
        assert sorted(found(job).values()) == [0, 1]

        session = client.profile(job.name, steps=STEPS, modules=True, samplers="torch,cprofile")

        for events in events_by_rank(session):
            assert per_step(events, "aten::mse_loss_backward") == [2] * STEPS
        job.assert_unharmed()
        assert job.log.read_text().count("start tracing") == compiled > 0
        assert "global hooks" not in job.log.read_text()


@pytest.mark.slow
def test_lightning_ddp(tmp_path, client):
    with self_launching(tmp_path, "ddp", script="lit.py") as job:
        assert found(job) == declared(job)

        for events in events_by_rank(client.profile(job.name, steps=STEPS)):
            assert per_step(events, "aten::linear") == [1] * STEPS


@pytest.mark.slow
def test_lightning_ddp_with_no_agent(tmp_path, client):
    with self_launching(tmp_path, "ddp", script="lit.py", agent=False) as job:
        assert found(job) == declared(job)

        summary = client.profile("lit", duration_s=1).summary

        for rank in summary.ranks:
            assert "training_step" in rank.python_functions[0].function
        assert [rank.rank for rank in summary.ranks] == [0, 1]


@pytest.mark.slow
def test_lightnings_actions_are_ranges_with_a_cprofile_each(tmp_path, client):
    action = "[Strategy]DDPStrategy.training_step"
    with self_launching(tmp_path, "ddp_fork", "--orch-profiler", script="lit.py") as job:
        assert found(job) == declared(job)
        session = client.profile(job.name, steps=STEPS, per_range=True)

    for events in events_by_rank(session):
        assert per_step(events, action) == [1] * STEPS
    folder = session.download(tmp_path / "session")
    for rank in session.summary.ranks:
        (timing,) = (timing for timing in rank.ranges if timing.name == action)
        assert timing.count == STEPS
        assert timing.total_ms >= 30 * STEPS
        name = f"{rank_folder(rank.rank)}/rank-{rank.rank}.*DDPStrategy.training_step.prof"
        assert calls_of_training_step(*folder.glob(name)) == STEPS
    assert calls_of_training_step(folder / MERGED_CPROFILE) == 2 * STEPS


def calls_of_training_step(path):
    rows = pstats.Stats(str(path)).stats.items()
    return sum(row[1] for key, row in rows if key[0].endswith("lit.py") and "training" in key[2])


@pytest.mark.slow
def test_ray_train(tmp_path, client):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        environment = ray_environment(Path(folder), token=secrets.token_hex())
        del environment[OWN_PROCESS_VARIABLE]
        # Ray Train would otherwise look through every Ray on the host for its own.
        port = free_port()
        environment |= {"RAY_GCS_SERVER_PORT": str(port), "RAY_ADDRESS": f"127.0.0.1:{port}"}
        with self_launching(tmp_path, folder, script="ray_train.py", env=environment) as job:
            assert found(job) == declared(job)
            # On a cluster, the driver is no ancestor of the workers.
            raylet = psutil.Process(next(iter(declared(job)))).ppid()
            assert found(job, below=raylet) == declared(job)

            session = client.profile(job.name, steps=STEPS, samplers="torch,cprofile")

    for events in events_by_rank(session):
        assert per_step(events, "aten::linear") == [1] * STEPS


@pytest.mark.parametrize("agent", [True, False])
def test_wrappers_and_workers_are_never_ranks(tmp_path, agent):
    with self_launching(tmp_path, script="crowded.py", agent=agent) as job:
        # A process with no model can have a part only once it has lived for some seconds.
        wait_for(lambda: time.time() - psutil.Process(job.pid).create_time() > 7)
        # Nothing outside these ranks shows their numbers.
        expected = declared(job) if agent else dict.fromkeys(declared(job))
        assert found(job) == expected
        (shell,) = psutil.Process(job.pid).children()
        assert found(job, below=shell.pid) == expected
