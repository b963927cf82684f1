"""The record that an agent keeps of a whole run, and what orch says about it.

Both are stored formats: add fields at the end, with defaults. Times in `_ns` are Unix time on the
rank's node. Step N runs from the end of the rank's Nth update to the end of the next.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import astuple

from orch_analysis.schema.findings import Finding, Share
from orch_analysis.schema.roles import Does, JobRole
from orch_analysis.views import Viewable

RANK_HISTORY = "history.json.gz"

# Frames with no file, which the agent puts at the end of a stack.
FROZEN = "(not running)"
IN_NATIVE_CODE = "(running native code)"
READING = "(waiting on a pipe or socket)"

Memory = Literal["host", "loader", "gpu", "shm"]
LimitKind = Literal["node", "cgroup", "gpu", "shm"]
MarkKind = Literal["slower", "faster", "stall", "recurring"]
Count = Annotated[int, Meta(ge=0, le=2**62)]
_Positive = Annotated[int, Meta(ge=1, le=2**62)]
_Samples = Annotated[list[Count], Meta(max_length=256)]
_FEW = Meta(max_length=4096)


class Segment(Struct, array_like=True):
    """Consecutive steps, added up."""

    first_step: Count
    steps: _Positive
    start_ns: Count
    duration_ns: _Positive
    long_steps: Count
    excess_ns: Count
    """By how much its long steps exceeded the usual ones."""
    own_steps: Count
    """How many of its steps a capture touched."""
    samples: _Samples
    """Samples of its other steps, as indices into the stacks."""


class LongStep(Struct, array_like=True):
    """A step that took clearly longer than the four on each side."""

    step: Count
    start_ns: Count
    duration_ns: _Positive
    usual_ns: _Positive
    gc_ns: Count
    is_own: bool
    samples: _Samples
    """Its stacks at even intervals."""

    @property
    def excess_ms(self) -> float:
        return (self.duration_ns - self.usual_ns) / 1e6


class _Reading(Struct, array_like=True):
    """A row of the series, as the first releases stored it."""

    step: Count
    time_ns: Count
    cpu_ns: Count | None = None
    core_wait_ns: Count | None = None
    """For how long the training thread has been ready to run with no core."""
    host_bytes: Count | None = None
    loader_bytes: Count | None = None
    gpu_bytes: Count | None = None
    compilations: Count | None = None
    allocator_retries: Count | None = None


class MemoryLimit(Struct):
    kind: LimitKind
    name: str
    """Tells apart the cgroups of one node."""
    limit_bytes: int
    free_bytes: int


class StartupRecord(Struct, kw_only=True):
    """Where a rank's time went from its process's start to the end of its first step."""

    started_ns: Count
    until_ns: Count
    seconds: Annotated[dict[str, float], _FEW] = {}
    """By the user's line."""
    waited_s: float = 0
    """The part of that which was spent waiting for other ranks."""


class Resumed(Struct, array_like=True):
    """How many steps the job itself had counted when a launch made its first."""

    step: Count
    is_by_optimizer: bool


class Course(Struct, kw_only=True):
    """How one rank's run has gone, oldest first. Detail is finest at its start and its present."""

    time_ns: Count
    """When it was read."""
    segments: Annotated[list[Segment], _FEW] = []
    long_steps: Annotated[list[LongStep], _FEW] = []
    """The newest and the longest."""
    series: Annotated[dict[str, Annotated[list[Count | None], _FEW]], Meta(max_length=64)] = {}
    """The probes' readings, as columns by name. `step` and `time_ns` say when each was taken."""
    limits: Annotated[list[MemoryLimit], _FEW] = []
    pending: _Samples = []
    """The stacks of the step that has not ended, at even intervals."""
    is_recent_only: bool = False
    """The job has turned its history off, so this has only its latest steps, with no stacks."""
    startup: StartupRecord | None = None
    resumed: Resumed | None = None
    does: Does | None = None

    @property
    def skipped_updates(self) -> tuple[int, int]:
        """The latest reading's step, and how many updates in a row had been skipped by then."""
        step, count = (self.series.get(name) or [0] for name in ("step", "skipped_updates"))
        return step[-1] or 0, count[-1] or 0

    @property
    def gpu_peak_bytes(self) -> int | None:
        """The most that its tensors have lately held. The job may be resetting that counter."""
        return max((size for _, _, size in self.column("gpu_peak_bytes")[-8:]), default=None)

    def column(self, name: str) -> list[tuple[int, int, int]]:
        """Return the step, the time and the value of each reading of a series."""
        columns = (self.series.get(key, ()) for key in ("step", "time_ns", name))
        rows = zip(*columns, strict=False)
        return [(step or 0, at or 0, value) for step, at, value in rows if value is not None]


class RankHistory(Course, kw_only=True, omit_defaults=True):
    """A rank's history as its agent gives it."""

    frames: list[tuple[str, str, int | None]] = []
    """File, function and line."""
    stacks: list[list[Count]] = []
    """Indices into `frames`, outermost first."""
    readings: Annotated[list[_Reading], _FEW] = []
    """Only in the first releases' files. They are moved to `series` as such a file is read."""

    def __post_init__(self) -> None:
        if self.readings:
            columns = map(list, zip(*map(astuple, self.readings), strict=True))
            self.series, self.readings = (
                dict(zip(_Reading.__struct_fields__, columns, strict=True)),
                [],
            )


class HistoryPoint(Struct, kw_only=True):
    """Consecutive steps on the chart of a run."""

    step: int
    steps: int
    time: datetime
    step_ms: float | None
    """Their mean without stalls and recurring work. None in warm-up and in orch's captures."""
    mean_ms: float
    """Their mean with everything."""
    host_bytes: int | None
    """The most on any rank, with its loader workers."""
    gpu_bytes: int | None


class HistoryMark(Struct, kw_only=True):
    """A moment on the chart of a run."""

    kind: MarkKind
    step: int
    time: datetime
    ms: float
    """By how much the step time changed, or the step was long."""
    cause: str | None = None


class MemoryGrowth(Struct, kw_only=True):
    memory: Memory
    ranks: list[int]
    bytes_per_step: int
    """On the rank where it grows fastest."""
    observed_s: float
    limit: LimitKind | None
    """The limit that it reaches first."""
    seconds_to_limit: float | None


class History(Struct, kw_only=True):
    """A run so far, as a chart."""

    steps: int = 0
    step_ms: float | None = None
    """The present step time, without stalls and recurring work."""
    lost_pct: float | None = None
    """The share of the last ten minutes that went to long steps and to standing slowdowns."""
    accounting: list[Share] = []
    """Adds up to the present mean step."""
    points: list[HistoryPoint] = []
    marks: list[HistoryMark] = []
    memory_growth: list[MemoryGrowth] = []


class EarlierRun(Struct, kw_only=True):
    """A run of the same job that has ended, and whose history is kept."""

    run: str
    steps: int
    started: datetime
    ended: datetime


class StartupPart(Struct):
    location: str
    s: float


class Startup(Struct, kw_only=True):
    """The time from a launch's start to the end of its first step, by line."""

    s: float
    parts: list[StartupPart]


class LostTime(Struct):
    name: str
    s: float


class Goodput(Struct, kw_only=True):
    """A job's time since it was first started. `useful_s` and `lost` add up to `wall_s`."""

    wall_s: float
    useful_s: float
    lost: list[LostTime]
    launches: int
    redone_steps: int | None
    """None if it is not known from where some launch resumed. Those steps then count as useful."""
    save_every_s: float | None
    """The time between checkpoints that would lose least, at this job's rate of failure."""


class JobHistory(Viewable, History, kw_only=True):
    """What `orch history` says about one run."""

    job: str = ""
    run: str = ""
    ranks: list[int] = []
    """The ranks whose history could be read."""
    world_size: int | None = None
    is_running: bool = True
    findings: list[Finding] = []
    warnings: list[str] = []
    earlier_runs: list[EarlierRun] = []
    ending: str | None = None
    """How the run ended, in a sentence. None while it is running."""
    startup: Startup | None = None
    goodput: Goodput | None = None
    roles: list[JobRole] = []
