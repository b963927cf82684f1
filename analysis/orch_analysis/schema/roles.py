"""The roles of a job's processes, such as trainers, rollout workers and an inference engine.

A stored format: add fields with defaults, and never rename or remove one.
"""

from typing import Literal

from msgspec import Struct

from orch_analysis.schema.findings import Share

IDLE = "The job waited for work throughout the window."
"""The warning of a summary that has no busy time to judge."""

Does = Literal["updates", "may_update", "infers", "other"]
"""A process updates weights, has an optimizer that has not run, has only a model, or has none."""


class Part(Struct, kw_only=True):
    """One process's part in a job that has several roles, or no trainer."""

    role: str
    trains: bool = False
    has_model: bool = True
    leads: bool = True
    """Its role's steps are the job's, and only that role is traced."""
    serves: bool = False
    """No process of its job trains, so the job may have no work to do."""


class JobRole(Struct, kw_only=True):
    name: str
    ranks: list[int]


class RoleSummary(JobRole, kw_only=True):
    """What one role did in a window."""

    busy_pct: float
    """The share of the window in which a mean member worked, and did not wait."""
    phases: list[Share] = []
    """A mean member's time in one of the job's steps, the largest first."""
    steps: int = 0
    step_ms: float | None = None
    """These two are the role's own steps, or else its spells of work, without its waits."""
    iteration_ms: dict[str, float] = {}
    """The same steps' percentiles: `p50`, `p90` and `p99`."""
    gpu_idle_pct: float | None = None
    """The share of the window in which its GPUs ran no kernel."""
    gpu_pct: float | None = None
    """The share of its busy time in which they ran one. The rest is the host's."""
    lane: list[float] = []
    """For equal parts of the window, the share of its members that worked."""
    window_s: float = 0
