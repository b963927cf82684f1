"""TRL, Ray's actors and Transformers' server, each with a delay that must be put on its line."""

import contextlib
import secrets
import tempfile
import threading
from pathlib import Path

import httpx
import pytest

from orch.cluster.environment import ray_environment
from orch_workers.host.own import OWN_PROCESS_VARIABLE
from tests.support.live import LiveJob
from tests.support.processes import free_port

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def folder():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as path:
        yield path


def running(out, *args, env=None):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | (env or {})
    return LiveJob(out, *args, script=Path(__file__).with_name("role_jobs.py"), ranks=None, env=env)


def test_grpo_generates_and_trains_in_turn(tmp_path, client, folder):
    with running(tmp_path, "grpo", folder) as job:
        summary = client.profile(job.name).summary

    assert summary.findings[0].location.endswith("in planted_delay")
    (trainer,) = summary.roles
    assert trainer.name == "trainer"
    assert {"generation", "backward"} <= {phase.name for phase in trainer.phases}


def test_the_actors_of_a_ray_job_are_one_job(tmp_path, client, folder):
    env = ray_environment(Path(folder), token=secrets.token_hex())
    del env[OWN_PROCESS_VARIABLE]
    with running(tmp_path, "actors", folder, env=env) as job:
        (found,) = [one for one in client.jobs() if one.name == job.name]
        first = client.profile(job.name).summary.findings[0]

    sizes = {role.name: len(role.ranks) for role in found.roles}
    assert sizes == {"Learner": 1, "Rollout": 2, "driver": 1}
    assert (first.cause, first.role, len(first.ranks)) == ("role_wait", "Rollout", 1)
    assert first.location.endswith("in planted_delay")


def test_transformers_own_server(tmp_path, client, folder):
    port, is_over = free_port(), threading.Event()
    body = {"model": folder, "messages": [{"role": "user", "content": "w3 w4"}], "max_tokens": 8}

    def ask():
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        while not is_over.wait(0.3):
            with contextlib.suppress(httpx.HTTPError):
                httpx.post(url, json=body, trust_env=False, timeout=30)

    threading.Thread(target=ask, daemon=True).start()
    try:
        with running(tmp_path, "serve", folder, port) as job:
            summary = client.profile(job.name).summary
    finally:
        is_over.set()

    assert [role.name for role in summary.roles] == ["inference"]
    assert summary.findings[0].location.endswith("in planted_delay")
    assert len(summary.findings[0].ranks) == 1
