"""What `orch up` learns by following a job: its ranks' pulses, their ends, and incidents.

All but `Pulse` are stored formats: add fields with defaults, and never rename one.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import Frames, Raised, RankSnapshot
from orch_analysis.schema.history import Count, RankHistory
from orch_analysis.schema.memory import RankVerdict
from orch_analysis.schema.records import Boundary, HardwareError
from orch_analysis.schema.roles import Does, Part

IncidentKind = Literal["slowdown", "stall", "hang", "crash", "memory_growth"]
How = Literal["failed", "killed", "stopped", "vanished", "finished", "left", "followed"]
"""`left` is an exit of Python's whose status is not known, and `followed` a lost peer's doing."""


class Pulse(Struct, kw_only=True):
    """A rank at one moment, as its agent gives it."""

    time_ns: Count
    step: Count
    boundaries: Annotated[list[Boundary], Meta(max_length=64)]
    frames: Frames = []
    """The training thread's stack."""
    host_bytes: Count | None = None
    """With its loader workers."""
    gpu_bytes: Count | None = None
    is_exiting: bool = False
    """Python is shutting down."""
    raised: Raised | None = None
    memory_errors: Count = 0
    """How often its GPU has run out of memory, whether or not the job caught the error."""
    handling: Raised | None = None
    """An exception whose clean-up the training thread is running, if it has stalled."""
    frames_ns: Count | None = None
    frames_step: Count | None = None
    """These two are set if `frames` is from an earlier moment."""
    first_step_ns: Count | None = None
    world_size: Annotated[int, Meta(ge=1, le=10**7)] | None = None
    timeout_s: float | None = None
    """How long its default group waits for a collective."""
    step_descriptor: Count | None = None
    store_marks: Annotated[list[Annotated[str, Meta(max_length=64)]], Meta(max_length=8)] = []
    """These stand for the stores to which services copy its record."""
    does: Does | None = None


class Ending(Struct, kw_only=True):
    """How a rank's process ended. What could not be seen is None."""

    time_ns: int
    pulse: Pulse | None
    """Its last."""
    was_seen: bool = True
    """False if nobody followed it when it ended."""
    exit_code: int | None = None
    """Negative for a signal."""
    was_out_of_memory: bool | None = None
    """Whether the kernel's out-of-memory killer acted on the node at that moment."""
    had_launcher: bool | None = None
    """Whether its parent was still running."""
    memory: RankVerdict | None = None
    """What filled its GPU, if that is why it ended."""
    is_step_exact: bool = False
    is_actor: bool = False
    still_s: float = 0
    """For how long it had made no step."""
    looks: list[RankSnapshot] = []
    """Snapshots from that time, if it came near the job's timeout."""
    early_host_bytes: tuple[int, int] | None = None
    """One of its first steps, and its host memory then."""
    hardware: list[HardwareError] = []
    """What its node's hardware had lately reported."""

    @property
    def step(self) -> int:
        return self.pulse.step if self.pulse else 0

    @property
    def is_helper(self) -> bool:
        """Whether it made no steps, had no process group, and had no optimizer."""
        pulse = self.pulse
        return bool(
            pulse and pulse.does in ("infers", "other") and not (pulse.step or pulse.world_size)
        )

    @property
    def host_bytes(self) -> int:
        return (self.pulse.host_bytes if self.pulse else None) or 0


class KeptRank(Struct, kw_only=True):
    rank: int
    history: RankHistory | None
    ending: Ending | None
    last_seen: Ending | None = None
    """For a rank that has not ended."""
    part: Part | None = None


class KeptHistories(Struct, kw_only=True):
    """The histories of one launch's ranks on one node, as a worker copies them to the store."""

    schema_version: Literal[1] = 1
    job: str
    scope: str
    node: str
    world_size: int | None
    started_ns: int
    saved_ns: int
    ranks: list[KeptRank]
    rendezvous: str | None = None
    is_from_run: bool = False
    """`orch run` stored it, and no service."""


class Incident(Struct, kw_only=True):
    """One trouble of a watched job, as `orch incidents` lists it."""

    id: str
    job: str
    kind: IncidentKind
    since_step: int | None
    session: str | None = None
    """The session that holds its report: a capture, or what was known without one."""
    findings: list[Finding] = []
    """Empty until it has been explained."""
    scope: str
    run: str
    """What `orch history --run` takes."""
    opened: datetime
    closed: datetime | None = None
    notes: list[str] = []
    """What else happened, such as why there was no capture."""


class WatchedJob(Struct, kw_only=True):
    job: str
    scope: str | None
    """None until a job of that name has been seen."""
    is_watched: bool


class Watched(Struct, kw_only=True):
    """Which jobs a controller watches, as `orch watch` lists them."""

    by_default: bool
    jobs: list[WatchedJob]
    """The jobs that were turned on or off by name."""
