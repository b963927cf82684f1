"""Jobs with no optimizer, whose steps are the calls of one outermost module."""

import pytest

from orch_workers.agent_link import AgentError, AgentLink
from tests.support.captures import per_step, stress, take, trace_events
from tests.support.live import LiveJob, job_torch

INFERENCE = ("--variant", "inference")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    out = tmp_path_factory.mktemp("inference")
    with LiveJob(out, *INFERENCE, "--delay-s", 0.002, ranks=None) as running:
        yield running
        running.assert_unharmed()


def test_each_batch_is_one_step(job, tmp_path):
    captured = take(job.pid, tmp_path, modules=True)

    assert captured.record.step_source == "forward"
    assert per_step(captured.events, "aten::mse_loss") == [1, 1, 1]
    assert per_step(captured.events, "nn.Module: 2 (Linear)") == [1, 1, 1]


def test_sessions_follow_each_other_and_leave_no_steps_behind(job, client):
    for _ in range(2):
        session = client.profile(job.name, steps=4, samplers="torch")

        assert (session.status, len(session.summary.ranks[0].steps)) == ("complete", 4)
        events = trace_events(session.read("rank-00000/rank-0.pt.trace.json.gz"))
        assert per_step(events, "aten::linear") == [2] * 4
    (listed,) = (found for found in client.jobs() if found.name == job.name)
    assert (listed.step, listed.seconds_since_step) == (None, None)


@pytest.mark.slow
def test_many_captures_do_no_harm(job, tmp_path):
    assert stress(job.pid, tmp_path, 200) == 150
    job.assert_unharmed()


def test_a_compiled_job_is_refused_and_not_compiled_again(tmp_path, client):
    if job_torch() < (2, 1):
        pytest.skip("this torch's compiler marks every optimizer as if the job had built it")
    with LiveJob(tmp_path, *INFERENCE, "--compile", ranks=None) as job:
        before, log = job.state(), job.log.read_text()
        with AgentLink(job.pid) as link, pytest.raises(AgentError, match="compile again"):
            link.count_forwards()

        summary = client.profile(job.name, duration_s=1).summary

        assert summary.ranks[0].status == "partial"
        assert "orch_agent.step()" in summary.ranks[0].reason
        assert summary.python_functions
        assert not any("orch hang" in warning for warning in summary.warnings)
        job.assert_unharmed()
        assert (job.state(), job.log.read_text()) == (before, log)
