import pytest

from orch.sessions.window import plan_window
from orch_agent.link.protocol import CapturePlan
from orch_analysis.schema.records import Boundary
from orch_workers.agent_link import AgentStatus
from orch_workers.spec import SessionSpec

STEP = 50


def agent(step_ms, since_ms):
    return AgentStatus(
        environment={},
        time_ns=(STEP * step_ms + since_ms) * 10**6,
        step=STEP,
        step_source="optimizer",
        thread_id=None,
        native_thread_id=None,
        boundaries=[Boundary(step=n, time_ns=n * step_ms * 10**6) for n in range(40, STEP + 1)],
        busy=False,
        torch_version=None,
    )


@pytest.mark.parametrize(
    ("step_ms", "since_ms", "ahead"),
    [(1000, 100, 1), (1000, 990, 2), (1000, 2500, 2), (70, 10, 1), (70, 30, 2), (4, 1, 13)],
)
def test_the_trial_begins_at_the_first_boundary_beyond_the_margin(step_ms, since_ms, ahead):
    window, _ = plan_window(SessionSpec(job="a"), {0: agent(step_ms, since_ms)}, margin_s=0.05)

    assert CapturePlan(window.first_step).lead_in_step == STEP + ahead
