"""Starting now and stopping later, and taking options from a libkineto.conf."""

import json
import time

import pytest

from tests.support.captures import named, per_step, trace_events
from tests.support.live import LiveJob
from tests.support.processes import orch, orch_json

TRACE = "rank-00000/rank-0.pt.trace.json.gz"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("job"), script="marked.py", ranks=None) as running:
        yield running
        running.assert_unharmed()


def test_a_block_is_recorded_from_its_start_to_its_end(job, client):
    with client.start(job.name) as session:
        began = len(job.losses())
        job.wait_for_steps(10)
        ended = len(job.losses())

    (rank,) = session.summary.ranks
    assert session.status == "complete"
    assert set(range(began + 1, ended)) <= set(rank.steps)
    assert {timing.name: timing.count for timing in rank.ranges}["prepare"] == len(rank.steps)


def test_a_session_that_is_never_stopped_ends_at_its_limit(job, client):
    session = client.start(job.name, duration_s=0.5).wait(120)

    assert session.status == "complete"
    assert session.summary.ranks[0].steps


def test_the_cli_detaches_and_stops_later(job, tmp_path):
    config = tmp_path / "libkineto.conf"
    config.write_text("PROFILE_WITH_FLOPS=true\nACTIVITIES_LOG_FILE=/tmp/unused.json\n")
    environment = {"ORCH_STORE": str(tmp_path / "store")}

    done = orch(
        "profile", "--job", job.name, "--detach", "--kineto-config", config, env=environment
    )
    try:
        job.wait_for_steps(10)
    finally:
        summary = orch_json("stop", env=environment)

    assert summary["session"]["id"] in done.stdout
    assert "ignoring ACTIVITIES_LOG_FILE" in done.stderr
    assert len(summary["ranks"][0]["steps"]) >= 9
    rows = orch_json("operators", "latest", env=environment)["operators"]
    assert any(row["flops"] for row in rows)


def test_a_kineto_config_sets_the_window_and_what_is_traced(job, client, tmp_path):
    start_ms = int(time.time() * 1000) + 2000
    config = tmp_path / "libkineto.conf"
    config.write_text(
        f"PROFILE_START_TIME={start_ms}\nACTIVITIES_ITERATIONS=3\n"
        "PROFILE_REPORT_INPUT_SHAPES=true\nPROFILE_PROFILE_MEMORY=true\n"
    )

    session = client.profile(job.name, kineto_config=config, memory=False)

    events = trace_events(session.read(TRACE))
    assert per_step(events, "aten::linear") == [2, 2, 2]
    assert "Input Dims" in named(events, "aten::linear")[0]["args"]
    assert named(events, "[memory]") == []
    assert json.loads(session.read("rank-00000/capture.json"))["start_ns"] >= start_ms * 10**6
