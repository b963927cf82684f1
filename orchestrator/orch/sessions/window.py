"""Chooses the steps that every rank will record."""

import math
from collections.abc import Iterable, Mapping
from statistics import median

from orch_analysis.align.steps import step_offsets
from orch_workers.agent_link import AgentStatus
from orch_workers.capture.task import StepWindow
from orch_workers.spec import SessionSpec

PATIENCE_S = 10

# Enough steps to tell a fault from noise, and enough time for py-spy to see where it is.
DEFAULT_DURATION_S = 3
_FEWEST_STEPS, _MOST_STEPS = 5, 100
_LONGEST_DEFAULT_S = 60
# Roles are judged by samples alone. Two whole cycles fit in this many, wherever they begin.
ROLES_DURATION_S, _CYCLES = 6, 3
# A GPU's steps are regular, so few are traced: five, or three if those hold over this many events.
# Stopping that many pauses a rank for about 0.3 s.
_FEWEST_GPU_STEPS, _MOST_GPU_STEPS, _GPU_EVENTS = 3, 5, 27_000
_EVENTS_PER_ALLOCATION = 8
# A window outlasts a checkpoint or an evaluation this long. After that, the job may be hung.
_LONGEST_STALL_S = 30


def is_stepping(agent: AgentStatus, *, has_roles: bool = False) -> bool:
    step_s, since_s = agent.step_s, agent.since_step_s
    if step_s is None or since_s is None or agent.winding_down:
        return False
    return since_s < max(1, 3 * step_s, agent.cycle_s if has_roles and agent.cycle_s else 0)


def patience_s(agents: Iterable[AgentStatus]) -> float:
    """Return how long to wait for ranks that are not making steps."""
    return max([PATIENCE_S, *(2 * (agent.step_s or 0) for agent in agents)])


def has_stopped(agent: AgentStatus) -> bool:
    return (agent.since_step_s or 0) > max(PATIENCE_S, 10 * (agent.step_s or PATIENCE_S))


def plan_window(
    spec: SessionSpec,
    agents: Mapping[int, AgentStatus],
    margin_s: float,
    *,
    has_roles: bool = False,
) -> tuple[StepWindow, list[int]]:
    """Return a window at least `margin_s` ahead of every rank, and the ranks it renumbers."""
    step_s = {rank: agent.step_s or 0 for rank, agent in agents.items()}
    offsets = step_offsets({rank: agent.boundaries for rank, agent in agents.items()})
    at = {rank: agent.step + offsets[rank] for rank, agent in agents.items()}
    # Ranks that nothing keeps in step can be too far apart to wait for.
    front = max(at.values())
    laggards = [r for r in at if (front - at[r]) * step_s[r] > max(PATIENCE_S, 10 * step_s[r])]
    for rank in laggards:
        offsets[rank] += front - at[rank]
        at[rank] = front

    is_default = not (spec.steps or spec.duration_s)
    is_traced = bool(spec.in_process_samplers)
    is_brief = is_default and is_traced and any(agent.on_gpu for agent in agents.values())
    # A brief trace is too short to sample, so the steps before it are, at the job's own speed.
    margin_s += (
        _cycles_s(agents.values()) if has_roles and is_default else DEFAULT_DURATION_S * is_brief
    )
    trial = max(at[rank] + _steps_beyond(agents[rank], margin_s) for rank in agents)
    first_step = trial + 1 + spec.warmup_steps if spec.start_step is None else spec.start_step
    usual_s, steps = median(step_s.values()), spec.steps
    if is_default:
        steps = _gpu_steps(agents.values()) if is_brief else _host_steps(usual_s)
        steps = max(2, min(steps, int(_LONGEST_DEFAULT_S / usual_s)))
    slowest_s = max(step_s.values())
    lead_s = (first_step - min(at.values())) * slowest_s
    expected_s = lead_s + (spec.duration_s or 0) + (steps or 1) * slowest_s
    window = StepWindow(
        first_step=first_step,
        offsets=offsets,
        steps=steps,
        duration_s=spec.duration_s,
        # Tracing can slow a step made of small operators several times over.
        deadline_s=60 + 5 * expected_s,
        stall_s=max(_LONGEST_STALL_S, 10 * slowest_s) + spec.max_pause_s,
    )
    return window, laggards


def _steps_beyond(agent: AgentStatus, margin_s: float) -> int:
    """Return how many steps ahead the first boundary is that is at least `margin_s` away."""
    step_s = agent.step_s or margin_s
    # A host that runs ahead makes its steps in bursts.
    burst = agent.step - agent.finished_step
    return burst + math.ceil((min(agent.since_step_s or 0, step_s) + margin_s) / step_s)


def _cycles_s(agents: Iterable[AgentStatus]) -> float:
    """Return how long to sample a job with several roles, so as to see whole cycles of it."""
    cycle_s = max(agent.cycle_s or 0 for agent in agents)
    return min(max(_CYCLES * cycle_s, ROLES_DURATION_S), _LONGEST_DEFAULT_S)


def _host_steps(step_s: float) -> int:
    return min(max(round(DEFAULT_DURATION_S / step_s), _FEWEST_STEPS), _MOST_STEPS)


def _gpu_steps(agents: Iterable[AgentStatus]) -> int:
    allocations = max(agent.allocations_per_step or 0 for agent in agents)
    fitting = int(_GPU_EVENTS / max(allocations * _EVENTS_PER_ALLOCATION, 1))
    return min(max(fitting, _FEWEST_GPU_STEPS), _MOST_GPU_STEPS)
