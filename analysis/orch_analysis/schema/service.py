"""What a controller says about jobs, running sessions, schedules and its own health."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from orch_analysis.schema.roles import JobRole

State = Literal["queued", "running", "merging", "complete", "partial", "failed", "cancelled"]
RankState = Literal[
    "waiting",
    "armed",
    "lead_in",
    "warming_up",
    "recording",
    "ended",
    "collecting",
    "reducing",
    "uploading",
    "done",
]

FINAL_STATES: tuple[State, ...] = ("complete", "partial", "failed", "cancelled")


class Job(Struct, kw_only=True):
    """One run of a job, as `orch jobs` lists it."""

    name: str
    run: str
    """Tells this run from others of the same name."""
    scope: str
    aliases: list[str]
    ranks: list[int]
    world_size: int | None
    nodes: list[str]
    has_agent: bool
    step: int | None
    step_ms: float | None
    seconds_since_step: float | None
    lost_pct: float | None = None
    """The share of the last ten minutes that went to long steps and to standing slowdowns."""
    pods: list[str] = []
    """In the order of their ranks."""
    roles: list[JobRole] = []
    """Empty if nothing shows what its processes do."""
    awaits_agent: bool = False
    """It has no agent yet, and should have one once it has imported torch."""


class RankProgress(Struct, kw_only=True):
    rank: int
    state: RankState
    steps_done: int | None = None


class Progress(Struct, kw_only=True):
    """How far a session has come."""

    id: str
    status: State
    detail: str | None = None
    """What it is waiting for, or why it failed."""
    steps: int | None = None
    """How many steps each rank is to record."""
    ranks: list[RankProgress] = []
    is_stored: bool = True
    """False if it failed because the store is away, which therefore does not know yet."""
    has_verdict: bool = False
    """Whether a profile's summary can be read, which comes before its timeline and report."""

    @property
    def is_final(self) -> bool:
        return self.status in FINAL_STATES

    @property
    def has_begun(self) -> bool:
        """Whether every rank is recording, or has been."""
        early = ("waiting", "armed", "lead_in", "warming_up")
        return self.is_final or (bool(self.ranks) and all(r.state not in early for r in self.ranks))


class Schedule(Struct, kw_only=True):
    """A session that repeats, as `orch schedules` lists it."""

    id: str
    job: str | None
    every_s: float
    keep: int | None
    """How many of its sessions are kept. None keeps them all."""
    next_time: datetime
    last_session: str | None
    """The latest that the controller has started since it came up."""
    problem: str | None
    """Why its latest turn was skipped."""
    scope: str | None = None


CheckStatus = Literal["ok", "warning", "failed", "skipped"]


class Check(Struct, frozen=True):
    """One line of `orch doctor`."""

    name: str
    node: str | None
    """None for the controller, or with no controller, for the machine that asks."""
    status: CheckStatus
    detail: str
    fix: str | None = None


class Checkup(Struct):
    versions: dict[str, str]
    checks: list[Check]
