"""How a worker reads a rank's pace from its agent's status."""

import pytest

from orch_analysis.schema.records import Boundary
from orch_workers.agent_link import AgentStatus


def status(boundaries, now_s):
    return AgentStatus(
        **dict.fromkeys(("step_source", "thread_id", "native_thread_id", "torch_version")),
        environment={},
        time_ns=now_s * 10**9,
        step=boundaries[-1].step,
        busy=False,
        boundaries=boundaries,
    )


def ten_steps_ahead():
    """The host has queued 20 steps in 20 ms, and the GPU has done 10 of them, in 4 s each."""
    return [
        Boundary(
            step, 40 * 10**9 + step * 10**6, gpu_time_ns=4 * step * 10**9 if step <= 10 else None
        )
        for step in range(1, 21)
    ]


def test_the_pace_is_the_gpus():
    found = status(ten_steps_ahead(), now_s=41)

    assert (found.step_s, found.step, found.finished_step) == (4, 20, 10)


def test_a_host_that_waits_for_its_queue_is_not_overdue():
    assert status(ten_steps_ahead(), now_s=75).since_step_s == 0
    assert status(ten_steps_ahead(), now_s=90).since_step_s == pytest.approx(10, abs=0.1)
