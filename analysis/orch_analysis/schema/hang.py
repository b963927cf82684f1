"""The snapshots of the ranks of a job that may be hung.

`HangCheck` and all that it holds are a stored format: add fields with defaults, and never rename or
remove one.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from orch_analysis.schema.records import HardwareError
from orch_analysis.schema.roles import Part
from orch_analysis.schema.stacks import Stack

WATCH_RECORD = "hang.json"
MAX_PATIENCE_S = 1800

GLOO_SIDE = " on gloo"
"""Ends the name under which a group that has NCCL too keeps its gloo operations."""
DEFAULT_GROUP = "default_pg"
"""The description that torch gives the process group of all ranks."""

_Text = Annotated[str, Meta(max_length=4096)]
Frames = Annotated[list[tuple[_Text, _Text, int | None]], Meta(max_length=128)]
"""File, function and line, outermost first."""


class Raised(Struct, kw_only=True):
    """An exception."""

    name: _Text
    message: _Text
    frames: Frames
    context: "Raised | None" = None
    """The first exception, if this one was raised while that was being handled."""


class Operation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A collective, send or receive in a flight recorder."""

    group: str
    sequence: int
    """Members of a group number its collectives alike. A send or receive has the last one's."""
    name: str
    p2p: bool = False
    peer: int | None = None
    """The global rank at the other end of a send or receive."""
    sizes: str = ""
    site: str | None = None
    """The line of the user's code that issued it."""
    created_ns: int = 0
    order: Literal["usual", "early", "new"] = "new"
    """`usual` if it has followed this predecessor before, `early` if only others, else `new`."""
    has_started: bool = False
    """Its kernel is running. NCCL knows that only with TORCH_NCCL_ENABLE_TIMING."""


class Group(Struct, kw_only=True, omit_defaults=True):
    """One rank's view of a process group."""

    description: str = ""
    ranks: list[int] = []
    """Empty for gloo, whose dumps do not list members."""
    issued: int = 0
    """The sequence number of the rank's last collective."""
    counted: int | None = None
    """The backend's own count, which outlasts the entries but can include sends."""


class Recorder(Struct, kw_only=True):
    """The part of one rank's flight recorder that a diagnosis needs."""

    groups: dict[str, Group]
    pending: list[Operation]
    """The operations that were issued and have not finished, oldest first."""
    latest: list[Operation]
    """The last few operations that ended, oldest first."""
    newest_ns: int
    longest_gap_ns: int | None
    """The longest time between recent operations, which shows the job's normal pace."""


class ThreadSnapshot(Struct, kw_only=True):
    """One thread at one moment."""

    stack: Stack
    holds_gil: bool = False
    wakeups: int | None = None
    """Voluntary context switches so far. The count stands still while a thread is blocked."""
    cpu_ns: int | None = None
    kernel_wait: str | None = None
    """The kernel function that it sleeps in."""


class RankSnapshot(Struct, kw_only=True, omit_defaults=True):
    """One rank at one moment."""

    rank: int
    node: str | None = None
    pid: int | None = None
    time_ns: int = 0
    monotonic_ns: int | None = None
    state: Literal["alive", "stopped", "dead", "unreachable"] = "alive"
    agent: Literal["answers", "silent", "absent"] = "absent"
    thread: ThreadSnapshot | None = None
    """The training thread."""
    loaders: list[ThreadSnapshot] = []
    step: int | None = None
    """None until the agent has seen a step."""
    longest_step_ns: int | None = None
    recorder: Recorder | None = None
    problems: list[str] = []
    handling: Raised | None = None
    """An exception whose clean-up the training thread is running."""
    skipped_updates: int = 0
    shm_bytes: tuple[int, int] | None = None
    """What is free of /dev/shm, and its size. Read only for a rank that waits for its loader."""
    hardware: list[HardwareError] = []
    part: Part | None = None

    @property
    def steady_ns(self) -> int:
        """Return a time for measuring between snapshots, which no change of the clock moves."""
        return self.time_ns if self.monotonic_ns is None else self.monotonic_ns


class HangCheck(Struct, kw_only=True):
    """Several snapshots of every rank of a job, taken a moment apart."""

    schema_version: int = 1
    world_size: int | None
    looks: list[list[RankSnapshot]]
    """One list of the ranks' snapshots for each moment, oldest first."""
    patience_s: float | None = None
    """How long a stall must last to be a hang. If None, it follows from the job's own pace."""
