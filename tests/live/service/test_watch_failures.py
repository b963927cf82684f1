"""The controller, a worker and the store each fail and return during an incident."""

import pytest

from orch_storage import watching as stored
from orch_storage.store import Store
from tests.support.live import EventfulJob
from tests.support.processes import wait_for
from tests.support.watching import watching

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory, s3):
    with watching(tmp_path_factory.mktemp("up"), store=s3.new_store()) as running:
        yield running


def assert_whole(service, job, kind):
    """The store holds one incident about rank 1, announced once, with its report."""
    store = Store(service.up.facts["store"])

    def is_stored():
        found = stored.load_incidents(store, job.name, None)
        return found and found[0].is_announced and (found[0].closed or kind == "crash")

    wait_for(is_stored, "the stored incident")
    incident = service.only(job, kind)
    assert incident.findings[0].ranks == [1]
    assert b"<html" in service.client.session(incident.session).read("report.html")
    assert service.client.history(job.name).ranks == [0, 1]
    return incident


@pytest.mark.parametrize("victim", ["controller_main", "ray::WorkerActor"])
def test_a_process_of_orchs_dies_in_a_slowdowns_capture(service, tmp_path, victim):
    with service.watch(EventfulJob(tmp_path, "--step-s=0.1", "--slow-s=0.05")) as job:
        job.wait_for_steps(150)
        job.begin("slow", 1)
        wait_for(lambda: any(one.session for one in service.client.incidents(job.name)))
        job.wait_for_steps(10)
        service.up.kill(victim)
        service.announced(job)
        job.wait_for_steps(100)
        assert service.only(job, "slowdown").closed is None
        job.undo("slow")
        service.wait_until_closed(job)
        job.assert_losses_unchanged()

        assert assert_whole(service, job, "slowdown").findings[0].location.endswith(" in gate")


def test_a_rank_dies_while_the_controller_is_away(service, tmp_path):
    with service.watch(EventfulJob(tmp_path)) as job:
        service.wait_until_followed(job)
        service.up.kill("controller_main")
        job.begin("raise", 1)
        service.announced(job)

    assert_whole(service, job, "crash")


@pytest.mark.parametrize(("event", "kind"), [("hang", "hang"), ("raise", "crash")])
def test_the_store_is_away(service, s3, tmp_path, event, kind):
    with service.watch(EventfulJob(tmp_path)) as job:
        service.wait_until_followed(job)
        job.wait_for_steps(100)
        s3.stop()
        try:
            job.begin(event, 1)
            call = service.announced(job)
            assert [one.kind for one in service.client.incidents(job.name)] == [kind]
            assert "orch_unstored 0.0" not in service.metrics()
        finally:
            s3.start()
        job.undo(event)
        wait_for(lambda: "orch_unstored 0.0" in service.metrics(), "the store to catch up")

        assert_whole(service, job, kind)
    assert call["text"].splitlines()[-1].startswith(service.up.facts["address"])
