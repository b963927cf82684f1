"""Captures in one real process, driven over the agent's socket."""

import json
import os
import socket
import stat

import pytest

from orch_agent.link import protocol
from orch_agent.link.protocol import CapturePlan
from orch_workers.agent_link import AgentError, AgentLink, socket_path
from tests.support import agents
from tests.support.live import LiveJob
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    # Freed memory is overwritten, so that using it crashes instead of passing unnoticed.
    poisoned = {"MALLOC_PERTURB_": "165"}
    out = tmp_path_factory.mktemp("job")
    with LiveJob(out, "--workers=1", "--delay-s=0.01", ranks=None, env=poisoned) as running:
        yield running
        running.assert_unharmed()


@pytest.fixture
def pid(job):
    return job.pid


def test_a_trace_holds_the_planned_steps_under_the_jobs_numbers(pid):
    _, files, record = agents.capture(pid, steps=3, step_offset=1000)

    steps = [name for name in agents.event_names(files["trace"]) if name.startswith("ProfilerStep")]
    assert steps == [f"ProfilerStep#{step}" for step in range(record.first_step, record.end_step)]
    assert len(steps) == 3
    assert record.first_step > 1000
    assert record.ended_early is None
    assert [p.what for p in record.own_pauses if p.what in ("stop", "export")] == ["stop", "export"]


def test_the_optimizer_and_forward_pass_lie_inside_their_step(pid):
    _, files, _ = agents.capture(pid, steps=2)

    events = [e for e in json.loads(files["trace"])["traceEvents"] if e["ph"] == "X"]
    spans = [(e["name"].partition("#")[0], e["ts"], e["ts"] + e["dur"]) for e in events]
    steps = [span for span in spans if span[0] == "ProfilerStep"]
    inner = [span for span in spans if span[0] in ("Optimizer.step", "orch::forward")]
    assert len(inner) == 4
    for _, start, end in inner:
        assert any(first <= start and end <= last for _, first, last in steps)


def test_a_time_window_ends_by_itself(pid):
    _, _, record = agents.capture(pid, duration_s=0.2)

    times = {boundary.step: boundary.time_ns for boundary in record.boundaries}
    assert times[record.end_step] - times[record.first_step] >= 0.2e9
    assert record.ended_early is None


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"max_events": 1000}, "--max-events"),
        ({"max_pause_s": 0.05}, "--max-pause"),
        ({"max_bytes": 700_000}, "--max-disk"),
    ],
)
def test_a_budget_ends_a_capture_early(pid, budget, reason):
    _, files, record = agents.capture(pid, steps=5000, **budget)

    assert reason in record.ended_early
    assert len(agents.event_names(files["trace"])) <= budget.get("max_events", 10**6)
    assert len(files["trace"]) <= budget.get("max_bytes", 10**9)


def test_a_step_that_is_over_budget_alone_is_refused(pid):
    progress, files, _ = agents.capture(pid, steps=2, max_events=5)

    assert "--max-events" in progress.failures["torch"]
    assert files == {}


def test_the_deadline_ends_a_capture(pid):
    _, _, record = agents.capture(pid, steps=5000, deadline_s=0.5)

    assert record.ended_early == "it reached its deadline"


@pytest.mark.parametrize("state", ["armed", "warming_up", "recording"])
def test_a_closed_link_ends_the_capture_at_any_stage(job, pid, state):
    with agents.connect(pid) as link:
        agents.arm(link, ahead=60, steps=5000, warmup_steps=30)
        agents.wait_for_state(link, state, "recording")

    job.assert_unharmed()
    assert "trace" in agents.capture(pid, steps=1)[1]


def test_a_trace_is_freed_without_waiting_for_the_collector(job, pid):
    agents.capture(pid, steps=2)
    with agents.connect(pid) as abandoned:
        agents.arm(abandoned, steps=5000)
        agents.wait_for_state(abandoned, "recording")
    agents.connect(pid).close()

    kinds = job.execute("result = list({type(item).__name__ for item in gc.get_objects()})")

    assert "Agent" in kinds
    assert "Recording" not in kinds


def test_only_one_capture_runs_at_a_time(pid):
    with agents.connect(pid) as first, agents.connect(pid) as second:
        agents.arm(first, steps=5000)
        with pytest.raises(AgentError, match="another capture"):
            second.arm(CapturePlan(first_step=10**9))


@pytest.mark.parametrize("state", ["warming_up", "recording"])
def test_ours_gives_way_to_the_jobs_own_profiler(job, pid, state):
    theirs = job.out / "own-0.json"
    theirs.unlink(missing_ok=True)
    with agents.connect(pid) as link:
        agents.arm(link, ahead=110, steps=5000, warmup_steps=100 if state == "warming_up" else 1)
        agents.wait_for_state(link, state)
        job.trigger("profile", 0)
        _, _, record = agents.finish(link)

    assert record.ended_early == "the job started its own profiler"
    wait_for(theirs.exists, "the job's own trace")
    job.assert_unharmed()
    assert "aten::addmm" in agents.event_names(theirs.read_text())


def test_ours_does_not_start_while_the_jobs_own_is_warming_up(job, pid):
    job.trigger("prepare", 0)
    progress, files, _ = agents.capture(pid, steps=2)
    job.trigger("finish", 0)

    assert progress.failures == {"torch": "the job's own profiler is running"}
    assert files == {}


def test_a_range_may_open_under_one_capture_and_close_under_the_next(job, pid):
    for event in ("enter", "leave"):
        with agents.connect(pid) as link:
            agents.arm(link, steps=5000)
            agents.wait_for_state(link, "recording")
            job.trigger(event, 0)

    job.assert_unharmed()


def test_kineto_writes_nothing_to_the_jobs_log(job, pid):
    before = job.log.read_text()

    assert "trace" in agents.capture(pid, steps=1)[1]
    assert [line for line in job.log.read_text()[len(before) :].split() if "USDT" in line] == []


def test_a_request_in_a_newer_protocol_is_refused(pid):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.fspath(socket_path(pid)))
        protocol.send(connection, {"op": "status", "protocol": protocol.VERSION + 1})
        reply = json.loads(protocol.receive(connection))

    assert "another release" in reply["error"]
    assert reply["protocol"] == protocol.VERSION


def test_an_answer_in_a_newer_protocol_is_refused(pid, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 0)

    with AgentLink(pid) as link, pytest.raises(AgentError, match=r"later release: upgrade orch"):
        link.status()


def test_history_holds_step_times_and_collections(job, pid):
    job.trigger("collect", 0)
    job.wait_for_steps(2)
    with agents.connect(pid) as link:
        record = link.record()

    steps = [boundary.step for boundary in record.boundaries]
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert len(steps) <= 1024
    assert "gen2" in {pause.what for pause in record.gc_pauses}


@pytest.mark.parametrize(
    "request_bytes",
    [b"\xff" * 64, b"\0\0\0\2{]", b'\0\0\0\x0c{"op":"arm"}', b'\0\0\0\x0d{"op":"none"}'],
)
def test_a_bad_request_does_not_reach_the_job(job, pid, request_bytes):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(os.fspath(socket_path(pid)))
        connection.sendall(request_bytes)
        try:
            reply = json.loads(protocol.receive(connection))
        except ConnectionError:
            reply = {"error": "closed"}

    assert "error" in reply
    job.wait_for_steps(2)


def test_only_its_user_can_reach_the_socket(pid):
    assert stat.S_IMODE(socket_path(pid).parent.stat().st_mode) == 0o700
