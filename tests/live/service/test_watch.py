"""Watching live jobs: each trouble becomes one incident, and nothing else does."""

import signal

import psutil
import pytest
from pytest import approx

from tests.support.live import EventfulJob
from tests.support.processes import orch, orch_json
from tests.support.watching import SECRET, watching

STEP = "--step-s=0.1"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with watching(tmp_path_factory.mktemp("up")) as running:
        yield running
    assert SECRET not in running.up.log.read_text()
    assert "Traceback" not in running.up.log.read_text()


def place(incident):
    finding = incident.findings[0]
    return finding.ranks, finding.location.rpartition(" in ")[2]


def rank_process(job, rank):
    children = psutil.Process(job.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(rank))


def test_an_exception_is_a_crash_and_the_history_outlives_the_job(service, tmp_path):
    with service.watch(EventfulJob(tmp_path)) as job:
        service.wait_until_followed(job)
        step = job.begin("raise", 1)
        call = service.announced(job)
        history = service.wait_until_settled(job)

    incident = service.only(job, "crash")
    assert (*place(incident), incident.since_step) == ([1], "parse_labels", approx(step, abs=10))
    assert "ValueError: a label is out of range" in call["text"]
    assert service.up.facts["address"] in call["text"]
    assert service.client.session(incident.session).summary.findings == incident.findings
    assert (history.is_running, history.ranks, history.steps) == (
        False,
        [0, 1],
        approx(step, abs=10),
    )
    assert history.findings[0].cause == "crash"
    # With no service, both commands read the store.
    alone = {"ORCH_STORE": service.up.facts["store"]}
    assert orch_json("incidents", "--job", job.name, env=alone)["incidents"][0]["id"] == incident.id
    assert "Rank 1 raised ValueError" in orch("incidents", env=alone).stdout
    assert "It crashed" in orch("history", "--job", job.name, env=alone).stdout


@pytest.mark.slow
def test_a_killed_rank_is_one_crash_that_closes_with_the_restart(service, tmp_path):
    with service.watch(EventfulJob(tmp_path, STEP, launcher=["--max-restarts=1"])) as job:
        service.wait_until_followed(job)
        job.wait_for_steps(30)
        step = len(job.losses())
        rank_process(job, 1).kill()
        service.announced(job)
        service.wait_until_closed(job)
        history = service.client.history(job.name)

    incident = service.only(job, "crash")
    assert (incident.findings[0].ranks, incident.since_step) == ([1], approx(step, abs=12))
    assert "eventful.py" in " ".join(incident.findings[0].evidence)
    assert "host memory" in " ".join(incident.findings[0].evidence)
    assert history.is_running and [run.run for run in history.earlier_runs] == [incident.run]
    assert "It crashed" in service.client.history(job.name, run=incident.run).ending


@pytest.mark.slow
@pytest.mark.parametrize("how", ["finishes", "SIGTERM", "SIGINT", "killed"])
def test_a_job_that_ends_as_a_whole_is_no_incident(service, tmp_path, how):
    with service.watch(EventfulJob(tmp_path, *["--steps=300"] * (how == "finishes"))) as job:
        service.wait_until_followed(job)
        if how == "killed":
            job.end()
        elif how != "finishes":
            job.process.send_signal(getattr(signal, how))
        job.process.wait(60)
        history = service.wait_until_settled(job)

    assert ("finished" in history.ending) == (how == "finishes"), history.ending
    assert "crash" not in history.ending
    assert service.client.incidents(job.name) == []


@pytest.mark.slow
def test_a_slowdown_is_captured_and_explained(service, tmp_path):
    with service.watch(EventfulJob(tmp_path, STEP, "--slow-s=0.02")) as job:
        job.wait_for_steps(200)
        step = job.begin("slow", 1)
        service.announced(job)
        assert service.only(job, "slowdown").closed is None
        job.undo("slow")
        service.wait_until_closed(job)
        incident = service.only(job, "slowdown")
        job.assert_losses_unchanged()

    assert (*place(incident), incident.since_step) == ([1], "gate", approx(step, abs=10))
    assert incident.findings[0].cost_ms == approx(20, rel=0.3)
    assert service.client.session(incident.session).summary.ranks[0].phases


@pytest.mark.slow
def test_a_stall_among_checkpoints_and_evaluations(service, tmp_path):
    routine = "--save-every=60", "--evaluate-every=100", "--pause-s=2.5"
    with service.watch(EventfulJob(tmp_path, "--stall-s=5", *routine)) as job:
        job.wait_for_steps(200)
        step = job.begin("stall", 1)
        service.announced(job)
        job.wait_for_steps(150)

    incident = service.only(job, "stall")
    assert (*place(incident), incident.since_step) == ([1], "fetch_shard", approx(step, abs=10))
    assert incident.closed


@pytest.mark.slow
def test_a_hang_that_passes_is_not_a_stall_as_well(service, tmp_path):
    with service.watch(EventfulJob(tmp_path, STEP)) as job:
        job.wait_for_steps(50)
        step = job.begin("hang", 1)
        service.announced(job)
        job.undo("hang")
        service.wait_until_closed(job)
        job.wait_for_steps(100)

    incident = service.only(job, "hang")
    assert (*place(incident), incident.since_step) == ([1], "wait_for_lock", approx(step, abs=10))
    assert service.client.session(incident.session).summary.stack_groups


@pytest.mark.slow
def test_a_hang_before_the_first_step(service, tmp_path):
    (tmp_path / "hang-1").touch()
    job = EventfulJob(tmp_path)
    try:
        service.client.watch(job.name)
        service.announced(job)
        rank_process(job, 0).send_signal(signal.SIGABRT)
        service.wait_until_closed(job)
    finally:
        job.end()

    incident = service.only(job, "hang")
    assert (*place(incident), incident.since_step) == ([1], "wait_for_lock", 0)
    assert "SIGABRT" in incident.notes[0]


@pytest.mark.slow
def test_a_leak(service, tmp_path):
    # So much that this machine's memory would last for ten minutes.
    leak_bytes = psutil.virtual_memory().available // 6000
    with service.watch(EventfulJob(tmp_path, STEP, f"--leak-bytes={leak_bytes}")) as job:
        job.wait_for_steps(100)
        step = job.begin("leak", 1)
        service.announced(job)
        job.undo("leak")
        service.wait_until_closed(job)

    incident = service.only(job, "memory_growth")
    assert (incident.findings[0].ranks, incident.since_step) == ([1], approx(step, abs=10))
    assert "run out in" in incident.findings[0].evidence[1]


@pytest.mark.slow
def test_a_job_that_is_not_watched_keeps_its_history_and_has_no_incident(service, tmp_path):
    with service.watch(EventfulJob(tmp_path)) as job:
        listed = orch_json("watch", "--job", job.name, "--off", env=service.up.client_env)
        service.wait_until_followed(job)
        job.begin("raise", 0)
        history = service.wait_until_settled(job)

    assert [one["is_watched"] for one in listed["jobs"] if one["job"] == job.name] == [False]
    assert history.findings[0].cause == "crash"
    assert service.client.incidents(job.name) == service.client.sessions(job=job.name) == []
