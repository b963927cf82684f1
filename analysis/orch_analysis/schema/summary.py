"""The result of a session or an analysis: the public JSON, and the SDK's typed answer.

A stored format: add fields with defaults, and never rename or remove one. A figure that was not
measured is None, never 0. Times in `_ms` are per step unless their name says otherwise.
"""

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct

from orch_analysis.schema.findings import Finding, Share
from orch_analysis.schema.history import History
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.metrics import NodeSummary, ProcessSummary
from orch_analysis.schema.roles import RoleSummary
from orch_analysis.schema.stacks import Role
from orch_analysis.views import Viewable

SCHEMA_VERSION = 1
MAX_COSTLIEST = 50
"""How many operators, kernels and collectives a summary keeps."""
FAILED = "An error in orch left the summary without its"
"""The start of the warning that a part of the analysis raised an exception."""

RankStatus = Literal["ok", "partial", "failed", "missing"]


class SessionInfo(Struct, kw_only=True):
    id: str
    job: str
    status: str
    url: str


class Checked(Struct, kw_only=True):
    """What was checked for a verdict with no finding, and the smallest detectable losses."""

    steps: int
    duration_s: float
    causes: list[str]
    """The causes that would have been detected if they affected all ranks alike."""
    rank_loss_ms: float | None
    """The smallest detectable loss on one rank in every step. None with no peer."""
    shared_loss_ms: float
    """The smallest detectable loss on all ranks alike."""
    busy_line: str | None = None
    """A line outside the model that holds most of the samples, and that no cause explains."""


class GpuTime(Struct, kw_only=True):
    """How the GPU spent the whole trace."""

    span_us: float
    idle_us: float
    compute_us: float
    non_compute_us: float
    overlap_pct: float | None


class GpuIdle(Struct, kw_only=True):
    """Why the GPU sat idle. The three add up to `GpuTime.idle_us`."""

    host_bound_us: float
    """The host had not yet launched the next piece of work."""
    queued_us: float
    """The next piece was already launched: launch latency, or a wait for another stream."""
    unknown_us: float
    """The trace does not hold the launch."""


class Phases(Struct, kw_only=True):
    """A mean step, split so that the parts add up to it."""

    data_loading_ms: float
    forward_ms: float
    backward_ms: float
    optimizer_ms: float
    communication_ms: float
    """Communication that no other work hid, waiting for other ranks included."""
    other_ms: float


class Clock(Struct, kw_only=True):
    """Subtract `offset_us` from this rank's times to put them on the first rank's clock."""

    offset_us: float
    uncertainty_us: float


class NamedRange(Struct, kw_only=True):
    """Host time in a range that the job named, over the whole window."""

    name: str
    count: int
    total_ms: float


class Overhead(Struct, kw_only=True):
    """What a capture cost one rank.

    Step times are medians, or means for a job whose steps are uneven. They leave out the steps in
    which orch paused the rank for long, and are None where only a host that ran ahead timed them.
    """

    step_ms_before: float | None
    step_ms_during: float | None
    step_ms_after: float | None
    longest_pause_ms: float | None
    bytes_written: int
    recovered: bool | None
    """Whether the rank is back at its earlier speed. None if too few steps have run to tell."""
    ended_early: str | None
    injection_pause_ms: float | None = None
    """If this session injected the agent: gdb's stop, plus the CPU time of loading the agent."""


class FunctionTime(Struct, kw_only=True):
    """One row of a summary's table of Python functions."""

    function: str
    file: str
    line: int | None
    """Its busiest line for samples; its first line for cProfile."""
    role: Role = "rank"
    self_pct: float
    """Time in the function itself, or in native code that it called."""
    total_pct: float
    """Time in the function or in anything that it called."""
    self_ms: float | None = None
    """Self time over the window, per rank. None for samples of an unknown rate."""
    own: bool = False
    """Whether this is the user's own code."""


class RankSummary(Struct, kw_only=True):
    rank: int
    status: RankStatus = "ok"
    reason: str | None = None
    node: str | None = None
    pod: str | None = None
    stage: int | None = None
    """Its place in a pipeline, from 0."""
    steps: list[int] = []
    """Aligned step numbers."""
    trace_steps: list[int] | None = None
    """The same steps as this rank's own trace numbers them, where its count has drifted."""
    step_ms: float | None = None
    """The mean over `steps`."""
    wait_ms: float | None = None
    """The part of `phases.communication_ms` spent waiting for other ranks to arrive."""
    step_times_ms: list[float] = []
    step_waits_ms: list[float] | None = None
    step_communication_ms: list[float] | None = None
    """These three have one entry for each of `steps`."""
    phases: Phases | None = None
    gpu: GpuTime | None = None
    gpu_idle: GpuIdle | None = None
    peak_memory_bytes: int | None = None
    clock: Clock | None = None
    process: ProcessSummary | None = None
    overhead: Overhead | None = None
    ranges: list[NamedRange] = []
    python_functions: list[FunctionTime] = []


class Spread(Struct, kw_only=True):
    """One figure across ranks, in the unit that its key names."""

    min: float
    median: float
    max: float
    outliers: list[int] = []
    """The ranks that stand out from the rest, furthest first, and 8 at most."""
    outlier_count: int | None = None


class OperatorSummary(Struct, kw_only=True):
    """An operator or a kernel over the whole trace, across the ranks that ran it."""

    name: str
    rank_count: int
    count: int
    """Calls on the median rank."""
    total_ms: float
    """Time on the median rank, with that of the operators that it called."""
    self_ms: Spread


class CollectiveSummary(Struct, kw_only=True):
    """All operations of one kind in one process group. Times are means per operation and rank."""

    name: str
    group: str | None
    ranks: list[int]
    """The ranks that were seen to take part."""
    count: int
    """Operations per rank, over the window."""
    duration_ms: float
    wait_ms: float | None = None
    transfer_ms: float | None = None
    """None, like `wait_ms`, where the operations could not be matched across ranks."""
    size_bytes: int | None = None
    bandwidth_gb_per_s: float | None = None
    """Size over transfer time."""
    last_rank: int | None = None
    """The rank that kept the others waiting longest."""


class StackGroup(Struct, kw_only=True):
    """Ranks whose training threads have the same stack."""

    ranks: list[int]
    stack: list[str]
    """Innermost frame first, each like `data.py:52 in decode`."""
    location: str | None = None
    """The deepest frame of the user's own code."""
    loader_stack: list[str] = []
    """That of a stuck loader worker, for which they wait."""


class ModuleTime(Struct, kw_only=True):
    """A module, or several that are alike, with all that it calls."""

    name: str
    depth: int
    count: int
    """How many modules are folded into it. The times are their sum."""
    forward_ms: float
    backward_ms: float
    device_forward_ms: float | None
    device_backward_ms: float | None
    """These two are the kernels that it launched. None without a GPU."""


class OperatorFlops(Struct, kw_only=True):
    name: str
    ms: float
    per_step: int | None
    """None if it has no count."""
    per_second: int | None
    peak_pct: float | None


class RooflinePoint(Struct, kw_only=True):
    name: str
    """An operator with its shapes."""
    ms: float
    per_byte: float
    per_second: int


class Roofline(Struct, kw_only=True):
    """A GPU's two peaks, and one rank's costliest operations beneath them."""

    per_second: int
    bytes_per_second: int
    points: list[RooflinePoint]


class Flops(Struct, kw_only=True):
    """The floating-point operations of products, convolutions and attention, on the mean rank."""

    per_step: int
    per_second: int
    peak_pct: float | None
    """The MFU: the share of the GPU's peak, if its model and the precision are known."""
    operators: list[OperatorFlops]
    roofline: Roofline | None = None


class Headroom(Struct, kw_only=True):
    """The memory of the fullest GPU."""

    rank: int
    used_bytes: int
    total_bytes: int
    counts: Literal["tensors", "all"] | None = None
    """Whether `used_bytes` is the peak of its tensors, or of all that the driver saw in use."""


class Summary(Viewable, Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    session: SessionInfo | None = None
    findings: list[Finding] = []
    """The largest saving first; empty when nothing is wrong."""
    opportunities: list[Finding] = []
    """Work that keeps the GPU busy and could be done with less, the largest saving first."""
    best_step_ms: float | None = None
    """The step once every finding and opportunity is fixed."""
    warnings: list[str] = []
    world_size: int | None = None
    step_ms: float | None = None
    """The median rank's step time in the window."""
    unprofiled_step_ms: float | None = None
    """The mean step with no profiler. Predictions start from it, or else from `step_ms`."""
    accounting: list[Share] = []
    """Adds up to a mean profiled step, with what recurs at its share of the whole run."""
    checked: Checked | None = None
    ranks: list[RankSummary] = []
    phases: dict[str, Spread] = {}
    """Keyed like `Phases`, plus `wait_ms`."""
    collectives: list[CollectiveSummary] = []
    operators: list[OperatorSummary] = []
    kernels: list[OperatorSummary] = []
    """These three hold the costliest only, in order."""
    nodes: list[NodeSummary] = []
    python_functions: list[FunctionTime] = []
    stack_groups: list[StackGroup] = []
    """Only a check for a hang fills this in. The culprits are first, then the smallest group."""
    history: History | None = None
    """The run up to the session's start, for a job with the agent."""
    modules: list[ModuleTime] = []
    """Callers first. It needs `--modules`, or compiled regions."""
    flops: Flops | None = None
    gpu_busy_pct: float | None = None
    """The share of a usual, unprofiled step in which the median rank's GPU works."""
    gpu_headroom: Headroom | None = None
    memory: GpuMemory | None = None
    """Only for a crash by lack of GPU memory, and for the report of `orch memory`."""
    roles: list[RoleSummary] = []
    """Empty for a job whose processes all train, and do nothing else."""

    def __reduce__(self) -> tuple[Callable[[bytes], "Summary"], tuple[bytes]]:
        """Pickle as JSON, in which a large summary passes between processes five times faster."""
        return _from_json, (msgspec.json.encode(self),)


def _from_json(document: bytes) -> Summary:
    return msgspec.json.decode(document, type=Summary)
