"""How many steps the agent counts, and how long it takes them to be."""

import pytest

from orch_workers.agent_link import AgentLink
from tests.support import agents
from tests.support.live import LiveJob, job_torch

PARTS = """
    from orch_agent._runtime import agent
    weights = [torch.zeros(1, requires_grad=True) for _ in range(50)]
    optimizer = trainer.optimizers[0]
    own_groups = optimizer.param_groups

    def backward():
        sum(weights).sum().backward()

    def update(weight):
        optimizer.param_groups = [own_groups[0] | {"params": [weight]}]
        optimizer.step()
        optimizer.param_groups = own_groups
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("counts"), ranks=None) as running:
        running.execute(PARTS)
        yield running


def steps_counted(job, iteration, count):
    return job.execute(f"""
        # The first follows an update of the job's own parameters.
        for _ in range(-1, {count}):
            before = before if _ > 0 else agent.step
            {iteration}
        result = agent.step - before
    """)


def test_an_update_for_each_group_of_parameters_is_one_step(job):
    assert steps_counted(job, "backward(), list(map(update, weights))", 5) == 5


def test_so_are_updates_with_autograd_nodes_between_them(job):
    iteration = "backward(), [(update(weight), weight.view(1)) for weight in weights[:4]]"
    assert steps_counted(job, iteration, 5) == 5


def test_a_job_that_moves_on_to_other_parameters_goes_on_making_steps(job):
    iteration = "sum(weights[: 30 if _ > 0 else 50]).backward(), update(weights[_ > 0])"
    assert steps_counted(job, iteration, 20) >= 17


def test_repeated_calls_with_no_pass_between_them_are_one_step(job):
    if job_torch() < (2, 1):
        pytest.skip("this torch does not show whether autograd has run")
    assert steps_counted(job, "backward(), optimizer.step(), optimizer.step()", 5) == 5


def test_a_job_that_stops_using_autograd_goes_on_making_steps(job):
    assert 160 < steps_counted(job, "list(map(update, weights[:3]))", 200) <= 200


def test_setting_the_wall_clock_back_moves_no_step(job):
    with agents.connect(job.pid) as link:
        agents.arm(link, steps=5000)
        agents.wait_for_state(link, "recording")
        job.execute(
            "from orch_agent.native import time as agents; "
            "agents.time_ns = lambda: time.time_ns() - 30 * 10**9"
        )
        job.wait_for_steps(2)
        link.end(30)
        progress, files, record = agents.finish(link)

    times_ns = [boundary.time_ns for boundary in record.boundaries]
    assert times_ns == sorted(times_ns)
    assert (files, "clock was set" in progress.failures["torch"]) == ({}, True)
    with AgentLink(job.pid) as link:
        status = link.status()
    assert status.step_s > 0
    assert 0 <= status.since_step_s < 30
    assert "trace" in agents.capture(job.pid, steps=2)[1]
