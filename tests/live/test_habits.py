"""Seeded mixes of habits that an agent could harm, under `orch run` and under `--inject`."""

import os
import random
import shutil

import pytest

from tests.support.live import LiveJob
from tests.support.processes import orch_json

HABITS = ("gevent", "threads", "mocks", "coverage", "signals", "fork", "export")


def mix(seed):
    """The first has every habit."""
    return random.Random(seed).sample(HABITS, 4) if seed else HABITS


@pytest.mark.parametrize("injected", [False, True], ids=["run", "inject"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
def test_the_job_is_profiled_and_ends_as_it_would_have(tmp_path, seed, injected):
    if injected and not shutil.which("gdb"):
        pytest.skip("gdb is not installed")
    name = f"habits-{os.getpid()}"
    env = {"SLURM_JOB_NAME": name, "RANK": "0", "WORLD_SIZE": "1"}
    with LiveJob(
        tmp_path, *mix(seed), script="touchy.py", ranks=None, agent=not injected, env=env
    ) as job:
        chosen = ("--job", name, "--inject") if injected else ("--job", job.name)
        summary = orch_json("profile", *chosen, "--steps", 25, "--store", tmp_path / "store")
        job.wait_for_steps(25)
        (tmp_path / "finish").touch()

        assert job.process.wait(60) == 5, job.log.read_text()
    assert summary["ranks"][0]["phases"]["backward_ms"] > 0
