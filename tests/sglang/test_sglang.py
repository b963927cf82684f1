"""A real SGLang server, whose workers retitle themselves and whose scheduler never sleeps."""

import contextlib
import threading
import time
from pathlib import Path

import httpx
import pytest

from orch_analysis.schema.roles import IDLE
from tests.support.live import LiveJob
from tests.support.processes import free_port
from tests.support.watching import watching

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def serving(out, *, agent=True):
    """Requests come unless `out` holds a file named idle."""
    port, is_over = free_port(), threading.Event()
    body = {"text": "w3 w4", "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}

    def ask():
        while not is_over.wait(0.3):
            if not (out / "idle").exists():
                with contextlib.suppress(httpx.HTTPError):
                    url = f"http://127.0.0.1:{port}/generate"
                    httpx.post(url, json=body, trust_env=False, timeout=30)

    threading.Thread(target=ask, daemon=True).start()
    script, env = Path(__file__).with_name("server.py"), {"HF_HUB_OFFLINE": "1"}
    try:
        with LiveJob(out, port, script=script, ranks=None, agent=agent, env=env) as job:
            yield job
    finally:
        is_over.set()


@contextlib.contextmanager
def during(job, event):
    (job.out / event).touch()
    time.sleep(2)
    yield
    (job.out / event).unlink()


def blamed(findings):
    return [(one.role, one.location.rpartition(" in ")[2]) for one in findings]


@pytest.mark.parametrize("agent", [True, False])
def test_a_delay_is_put_on_its_role_and_line_and_idling_on_none(tmp_path, client, agent):
    with serving(tmp_path, agent=agent) as job:
        name = job.name if agent else "server"
        healthy = client.profile(name).summary
        with during(job, "idle"):
            idle = client.profile(name).summary
        with during(job, "slow-scheduler"):
            scheduler = client.profile(name).summary
        with during(job, "slow-detokenizer"):
            detokenizer = client.profile(name).summary

    assert {role.name for role in healthy.roles} == {"server", "scheduler", "detokenizer"}
    assert healthy.findings == idle.findings == []
    assert IDLE in idle.warnings
    assert blamed(scheduler.findings) == [("scheduler", "planted_delay")]
    assert blamed(detokenizer.findings) == [("detokenizer", "planted_delay")]


@pytest.mark.parametrize("role", ["scheduler", "detokenizer"])
def test_watched_it_may_idle_but_not_hang(tmp_path, role):
    with watching(tmp_path / "up") as service, serving(tmp_path / "job") as job:
        service.client.watch(job.name)
        with during(job, "idle"):
            time.sleep(75)
        assert service.client.incidents(job.name) == []
        job.wait_for_steps(16)
        with during(job, f"hang-{role}"):
            service.announced(job, 150)
        incident = service.only(job, "hang")

    assert blamed(incident.findings[:1]) == [(role, "planted_delay")]
