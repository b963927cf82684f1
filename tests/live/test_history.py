"""What one default profile, or `orch history`, says about the whole run of a live job."""

import pytest
from pytest import approx

from tests.support.live import EventfulJob
from tests.support.processes import orch, orch_json


def only(findings, cause):
    """Return the finding with that cause. On a busy machine, there may be others."""
    found = [finding for finding in findings if finding.cause == cause]
    assert len(found) == 1, [finding.title for finding in findings]
    return found[0]


def place(finding):
    return finding.ranks, finding.location.rpartition(" in ")[2].rpartition(".")[2]


def test_an_evaluation_and_a_checkpoint_every_50_steps(tmp_path, client):
    with EventfulJob(tmp_path, "--evaluate-every=50", "--save-every=50") as job:
        job.wait_for_steps(140)
        summary = client.profile(job.name).summary
        job.assert_losses_unchanged()

    evaluation, checkpoint = (only(summary.findings, c) for c in ("evaluation", "checkpoint"))
    assert (*place(evaluation), evaluation.every_steps) == ([0, 1], "evaluate", 50)
    assert (*place(checkpoint), checkpoint.every_steps) == ([0], "write", 50)
    assert (evaluation.cost_ms, checkpoint.cost_ms) == approx((16, 16), rel=0.3)
    assert "async" in checkpoint.advice


@pytest.mark.slow
def test_a_checkpoint_every_1000_steps(tmp_path, client):
    with EventfulJob(tmp_path, "--step-s=0.004", "--save-every=1000", "--pause-s=2") as job:
        job.wait_for_steps(2100)
        found = only(client.profile(job.name).summary.findings, "checkpoint")

    assert (*place(found), found.every_steps) == ([0], "write", 1000)


@pytest.mark.slow
def test_a_stall_of_12_s_that_has_ended(tmp_path, client):
    with EventfulJob(tmp_path) as job:
        job.wait_for_steps(100)
        step = job.begin("stall", 1)
        job.wait_for_steps(90)
        found = client.profile(job.name).summary.findings[0]

    assert (*place(found), found.since_step) == ([1], "fetch_shard", approx(step, abs=10))
    assert "stalled for 12." in found.title


@pytest.mark.slow
def test_a_step_time_that_doubled_on_all_ranks(tmp_path, client):
    with EventfulJob(tmp_path) as job:
        job.wait_for_steps(200)
        step = job.begin("slow", 0, 1)
        job.wait_for_steps(70)
        shown = orch("history", "--job", job.name).stdout
        [listed] = (one for one in orch_json("jobs")["jobs"] if one["name"] == job.name)
        summary = client.profile(job.name).summary

    found = only(summary.findings, "forward")
    assert (*place(found), found.since_step) == ([0, 1], "gate", approx(step, abs=10))
    assert found.cost_ms == approx(30, rel=0.3)
    assert not any("returned" in warning for warning in summary.warnings)
    assert "in gate" in shown and "Usual step time" in shown and "^ slower" in shown
    assert listed["lost_pct"] > 10


@pytest.mark.slow
def test_a_leak_of_2_mb_a_step_and_its_operator(tmp_path, client):
    with EventfulJob(tmp_path) as job:
        job.wait_for_steps(60)
        step = job.begin("leak", 1)
        job.wait_for_steps(250)
        summary = client.profile(job.name, memory=True).summary

    found, [growth] = only(summary.findings, "memory_growth"), summary.history.memory_growth
    assert (found.ranks, found.since_step) == ([1], approx(step, abs=10))
    assert found.operator == "aten::ones"
    assert growth.bytes_per_step == approx(2e6, rel=0.1)
    assert growth.seconds_to_limit > 0


@pytest.mark.slow
def test_an_agent_that_keeps_no_history_gives_its_recent_steps(tmp_path, client):
    with EventfulJob(tmp_path, "--stall-s=4", env={"ORCH_HISTORY": "0"}) as job:
        job.wait_for_steps(50)
        step = job.begin("stall", 1)
        job.wait_for_steps(30)
        history = client.history(job.name)

    found = only(history.findings, "stall")
    assert (found.since_step, found.ranks, found.location) == (approx(step, abs=10), [], None)
    assert "only recent step times" in history.warnings[0]
