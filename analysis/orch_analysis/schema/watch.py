"""What `orch up` learns by following a job: its ranks' pulses, their ends, and incidents.

All but `Pulse` are stored formats: add fields with defaults, and never rename one.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from orch_analysis.schema.findings import Finding
from orch_analysis.schema.history import Count, RankHistory
from orch_analysis.schema.memory import RankVerdict
from orch_analysis.schema.records import Boundary

IncidentKind = Literal["slowdown", "stall", "hang", "crash", "memory_growth"]
_Text = Annotated[str, Meta(max_length=4096)]
Frames = Annotated[list[tuple[_Text, _Text, int | None]], Meta(max_length=128)]
"""File, function and line, outermost first."""


class Raised(Struct, kw_only=True):
    """The exception that ended a rank."""

    name: _Text
    message: _Text
    frames: Frames
    context: "Raised | None" = None
    """The first exception, if this one was raised while that was being handled."""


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


class Ending(Struct, kw_only=True):
    """How a rank's process ended. What could not be seen is None."""

    time_ns: int
    pulse: Pulse | None
    """Its last."""
    was_seen: bool = True
    """False if it ended while its node had no worker, some time before `time_ns`."""
    exit_code: int | None = None
    """Negative for a signal."""
    was_out_of_memory: bool | None = None
    """Whether the kernel's out-of-memory killer acted on the node at that moment."""
    had_launcher: bool | None = None
    """Whether its parent was still running."""
    memory: RankVerdict | None = None
    """What filled its GPU, if that is why it ended."""


class KeptRank(Struct, kw_only=True):
    rank: int
    history: RankHistory | None
    ending: Ending | None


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
