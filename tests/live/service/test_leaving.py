"""A recording that is open when its node or its head ends is kept."""

import secrets

import pytest

from tests.support.processes import free_port, wait_for
from tests.support.service import LightJob, Up

pytestmark = pytest.mark.slow


@pytest.fixture
def head(tmp_path, request):
    flags = ("--port", free_port(), "--ray-port", 0, "--store", tmp_path / "store")
    env = {"ORCH_RAY_TOKEN": secrets.token_hex(16)}
    with Up(tmp_path / "head", *flags, *getattr(request, "param", ["--no-worker"]), env=env) as up:
        yield up.wait_until_ready()


@pytest.fixture
def node(head, tmp_path):
    env = {"ORCH_RAY_TOKEN": head.env["ORCH_RAY_TOKEN"]}
    with Up(tmp_path / "node", "--join", head.facts["join"], env=env) as up:
        yield up.wait_until_ready()


def keeps_recording(head, disturb):
    client = head.client()
    with LightJob() as job:
        job.seen_by(client)
        session = client.start(job.name, samplers="cprofile")
        wait_for(lambda: all((r.steps_done or 0) > 2 for r in session.progress().ranks), "steps")

        disturb()

        wait_for(lambda: client.session(session.id).status == "complete", "its merge", 150)
    return all(rank.steps for rank in client.session(session.id).summary.ranks)


def test_when_the_node_is_stopped_as_in_an_upgrade(head, node):
    assert keeps_recording(head, node.stop)


def test_when_the_head_dies(head, node):
    assert keeps_recording(head, lambda: head.kill("gcs_server"))


@pytest.mark.parametrize("head", [()], indirect=True)
def test_when_the_head_that_records_it_dies(head):
    assert keeps_recording(head, lambda: head.kill("gcs_server"))
