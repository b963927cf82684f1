"""The lifecycle and the queue, for each kind of session that a controller runs."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from orch.errors import InputError
from orch.sessions import merge
from orch.sessions.digests import gather
from orch_storage import layout, leases
from orch_workers.spec import SessionSpec
from tests.support.processes import wait_for

KINDS = ("profile", "hang")


def brief(job, **options):
    return SessionSpec(job=job, samplers="system", duration_s=0.1, **options)


def endless(job, **options):
    return SessionSpec(job=job, samplers="system,pyspy", rate_hz=1, duration_s=600, **options)


def in_an_hour():
    return datetime.now(UTC) + timedelta(hours=1)


def reaches(run, status):
    wait_for(lambda: run.progress.status == status, f"the session to be {status}", 20)


def held(service):
    return [lease.session_id for lease in leases.held(service.archive.store)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_state_is_stored_in_order_under_a_lease(service, job, kind, monkeypatch):
    saved, save = [], service.archive.save

    def noting(manifest):
        saved.append((manifest.state, manifest.id in held(service)))
        save(manifest)

    monkeypatch.setattr(service.archive, "save", noting)

    run = service.controller().submit(brief(job), kind)

    assert run.finished.wait(30)
    assert list(dict.fromkeys(saved)) == [
        (state, True) for state in ("queued", "running", "merging", "complete")
    ]
    assert service.stored(run.manifest.id).require(layout.SUMMARY)
    assert held(service) == []


def test_the_verdict_is_stored_before_the_report_is_made(service, job, monkeypatch):
    may_render, render = threading.Event(), merge.render_report
    monkeypatch.setattr(merge, "render_report", lambda *args: may_render.wait(30) and render(*args))

    run = service.controller().submit(brief(job), "profile")

    wait_for(lambda: run.progress.has_verdict, "the verdict")
    early = service.stored(run.manifest.id)
    may_render.set()
    assert run.finished.wait(30)
    late = service.stored(run.manifest.id)
    assert (early.state, late.state) == ("merging", "complete")
    assert early.require(layout.SUMMARY) == late.require(layout.SUMMARY)
    assert {a.key for a in late.artifacts} - {a.key for a in early.artifacts} == {layout.REPORT}


def test_digests_are_read_a_node_at_a_time_and_without_a_sound_bundle_too(
    service, job, monkeypatch
):
    run = service.controller().submit(brief(job), "profile")
    assert run.finished.wait(30)
    stored, keys, read = service.stored(run.manifest.id), [], service.archive.read
    monkeypatch.setattr(service.archive, "read", lambda m, a: keys.append(a.key) or read(m, a))

    bundled = gather(service.archive, stored)

    assert keys == [f"node-node/{layout.DIGEST_BUNDLE}"]
    assert sorted(bundled.digests) == ["node-node", "rank-00000", "rank-00001"]
    service.archive.put(stored, keys[0], b"damaged")
    assert gather(service.archive, stored) == bundled


@pytest.mark.parametrize("kind", KINDS)
def test_a_running_session_is_cancelled(service, job, kind):
    controller = service.controller()
    run = controller.submit(endless(job), kind)
    reaches(run, "running")

    controller.cancel(run.manifest.id)

    assert run.finished.wait(20)
    stored = service.stored(run.manifest.id)
    assert (stored.state, stored.artifacts, held(service)) == ("cancelled", [], [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_session_waits_for_its_start_time(service, job, kind):
    run = service.controller().submit(endless(job, start_time=in_an_hour()), kind)
    wait_for(lambda: run.progress.detail == "waiting for its start")

    service.clock.skip(3600)

    reaches(run, "running")


def test_sessions_on_the_same_ranks_run_in_the_order_they_came(service, job):
    controller = service.controller()
    first = controller.submit(endless(job))
    reaches(first, "running")
    second, third = controller.submit(endless(job)), controller.submit(endless(job))
    wait_for(lambda: third.progress.detail == f"session {second.manifest.id} is ahead of it")

    first.cancel()

    reaches(second, "running")
    assert third.progress.status == "queued"


def test_a_session_of_metrics_alone_locks_no_rank(service, job):
    controller = service.controller()
    metrics = SessionSpec(job=job, samplers="system", duration_s=600)
    for spec in metrics, endless(job), metrics:
        run = controller.submit(spec)
        wait_for(lambda run=run: run.progress.has_begun)

    assert [run.progress.status for run in controller.open_sessions] == ["running"] * 3


def test_a_hang_is_looked_for_while_a_profile_holds_the_ranks(service, job):
    controller = service.controller()
    reaches(controller.submit(endless(job)), "running")

    reaches(controller.submit(SessionSpec(job=job), "hang"), "running")


def test_a_session_gives_up_waiting_for_its_ranks(service, job):
    controller = service.controller()
    reaches(controller.submit(endless(job)), "running")
    waiting = controller.submit(endless(job))
    wait_for(lambda: waiting.progress.detail)

    service.clock.skip(901)

    reaches(waiting, "failed")
    assert "is in another session" in service.stored(waiting.manifest.id).reason


def test_stopping_a_session_that_has_not_begun_cancels_it(service, job):
    run = service.controller().submit(brief(job, start_time=in_an_hour()))

    run.stop()

    reaches(run, "cancelled")


def test_the_lease_is_renewed_while_a_session_waits(service, job):
    service.controller().submit(brief(job, start_time=in_an_hour()))

    def is_held():
        service.clock.skip(leases.RENEW_EVERY_S)
        (lease,) = leases.held(service.archive.store)
        return not lease.has_expired(service.clock.time_ns())

    service.clock.skip(120)
    assert wait_for(is_held, "a renewal", 10)


def test_the_ranks_of_a_node_that_is_lost_are_missing_with_the_reason(service, job):
    run = service.controller().submit(endless(job))
    wait_for(lambda: run.progress.ranks)

    service.cluster.is_cut_off = True

    reaches(run, "failed")
    service.cluster.worker.cancel(run.manifest.id)
    ranks = service.stored(run.manifest.id).ranks
    assert [(rank.status, rank.reason) for rank in ranks] == [("missing", "node is cut off")] * 2


def test_a_request_that_cannot_run_stores_nothing(service, job):
    controller = service.controller()

    with pytest.raises(InputError, match="Give a later --start-step"):
        controller.submit(SessionSpec(job=job, start_step=1))
    with pytest.raises(InputError, match="No job 'another' was found"):
        controller.submit(brief("another"), "hang")

    assert service.archive.search() == []
