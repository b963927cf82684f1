"""The records that a worker writes beside the raw files of a live session.

These are a stored format: add fields with defaults, and never rename or remove one. All times are
Unix nanoseconds on the clock of the node that took them, as it stood when the session began.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from msgspec import Struct

from orch_analysis.schema.roles import Part
from orch_analysis.schema.stacks import Frame, Role

SCHEMA_VERSION = 1

RANK_RECORD = "capture.json"
PROCESS_TABLE = "process"
NODE_RECORD = "node.json"
SYSTEM_TABLE = "system"
GPU_TABLE = "gpu"

# Ranges that the agent adds to a trace, besides `ProfilerStep#N`.
FORWARD_RANGE = "orch::forward"
MODULE_RANGE_PREFIX = "nn.Module: "
CUT_RANGE = "orch::cut"
"""Marks where the trace was stopped in the middle of a step."""
# How the agent's `ended_early` begins when an unusually large step ended the window.
STEP_CUT = "a step went over"


def trace_name(rank: int) -> str:
    return f"rank-{rank}.pt.trace.json.gz"


def cprofile_name(rank: int) -> str:
    return f"rank-{rank}.prof"


def table_part(table: str, part: int) -> str:
    return f"{table}-{part:05d}.parquet"


def table_parts(table: str) -> str:
    return f"{table}-*.parquet"


class Boundary(Struct, omit_defaults=True):
    """The moment at which one step ends and `step` begins."""

    step: int
    """It is numbered as in the trace. A rank that skips a step falls behind: use `sequences`."""
    time_ns: int
    sequences: dict[str, int] = {}
    """Operations issued so far in each process group. gloo counts sends and receives too."""
    cpu_ns: int | None = None
    """Total CPU time of the training and autograd threads. It is read only during a session."""
    runqueue_wait_ns: int | None = None
    """Total time for which those threads were ready to run and had no core."""
    is_own: bool = False
    """A capture of orch's, this or an earlier one, was at work on the rank."""
    gpu_time_ns: int | None = None
    """When the GPU got there, once that is known. It may be early, but by the same for all."""

    @property
    def finished_ns(self) -> int:
        return self.gpu_time_ns or self.time_ns


class StepSpan(NamedTuple):
    step: int
    start_ns: int
    end_ns: int

    @property
    def ms(self) -> float:
        return (self.end_ns - self.start_ns) / 1e6


def finished(boundaries: Sequence[Boundary]) -> Sequence[Boundary]:
    """Return the boundaries that the GPU is known to have reached, or all if it timed no step."""
    on_gpu = [boundary for boundary in boundaries if boundary.gpu_time_ns]
    return on_gpu if len(on_gpu) > 1 else boundaries


def step_spans(boundaries: Sequence[Boundary]) -> list[StepSpan]:
    """Return the finished steps, on the GPU's clock where there is one: a host runs ahead."""
    pairs = pairwise(finished(boundaries))
    spans = (
        StepSpan(a.step, a.finished_ns, b.finished_ns) for a, b in pairs if b.step == a.step + 1
    )
    return [span for span in spans if span.ms > 0]


def idle_s(boundaries: Sequence[Boundary], now_ns: int) -> float | None:
    """Return the time since the last step, less what the GPU needs for those that were queued."""
    if not boundaries:
        return None
    queued = boundaries[-1].step - finished(boundaries)[-1].step
    usual_ms = median([span.ms for span in step_spans(boundaries)] or [0]) if queued else 0
    return max((now_ns - boundaries[-1].time_ns) / 1e9 - queued * usual_ms / 1000, 0)


class Pause(Struct):
    """An interval in which the training thread could not do the job's work."""

    start_ns: int
    duration_ns: int
    what: str
    """`gen0` to `gen2` for a garbage collection, or the action for one of orch's own pauses."""


class RangeTiming(Struct):
    """Host time in one named range over the window."""

    name: str
    count: int
    total_ns: int


class BusyThread(Struct):
    """One of a rank's other Python threads, with its use of the CPU during a session."""

    name: str
    ident: int
    cpu_cores: float


class DynamoNote(Struct, kw_only=True):
    """A place at which torch.compile broke its graph, or gave up, by its own record."""

    kind: Literal["break", "limit"]
    frame: Frame
    reason: str


class AgentRecord(Struct, kw_only=True):
    """What the agent in a rank knows about a session."""

    python_version: str
    torch_version: str | None
    step_source: Literal["optimizer", "manual", "forward"] | None
    thread_id: int | None
    """The training thread, as `threading.get_ident()` and py-spy number it."""
    groups: dict[str, list[int]]
    """The global ranks in each process group that this rank belongs to."""
    boundaries: list[Boundary]
    """In order: recent unprofiled steps, the lead-in, the window, and a few steps after it."""
    lead_in_step: int | None
    """The first step that a profiler touched. Earlier ones ran at the job's own speed."""
    first_step: int | None
    end_step: int | None
    """The window is `range(first_step, end_step)`. Both are None if it never opened."""
    gc_pauses: list[Pause]
    own_pauses: list[Pause]
    ranges: list[RangeTiming] = []
    ended_early: str | None = None
    on_gpu: bool = False
    setup: dict[str, str] = {}
    """Versions, and a fixed list of settings."""
    threads: list[BusyThread] = []
    dynamo: list[DynamoNote] = []

    @property
    def reached_a_limit(self) -> bool:
        """Return whether the window ended between two steps, since another would not have fit."""
        return (self.ended_early or "").startswith("it reached the ")


class StackFile(Struct, kw_only=True):
    """One process's py-spy samples, in py-spy's chrometrace format, gzipped."""

    name: str
    role: Role
    pid: int
    origin_ns: int
    """The time that the file's `ts` counts from, good to a few milliseconds."""
    rate_hz: int
    by_agent: bool = False
    """Whether the rank's agent took the samples, because py-spy could not."""


class RankRecord(Struct, kw_only=True):
    """The index of one rank's folder. A sampler that did not run leaves no file."""

    schema_version: int = SCHEMA_VERSION
    rank: int
    world_size: int | None
    node: str
    pid: int
    script: str | None
    cwd: str | None
    start_ns: int
    end_ns: int
    """The window. Samplers outside the process start before it and stop after it."""
    sampled_ns: int | None = None
    """Since when all of those were running. Steps from then to the lead-in were not traced."""
    gpu_uuids: list[str] = []
    agent: AgentRecord | None = None
    stacks: list[StackFile] = []
    max_pause_s: float | None = None
    part: Part | None = None
    thread_states: dict[str, list[int]] = {}
    """With a `part`: when its main thread was `running`, `asleep`, `locked` or `reading`."""

    @property
    def untraced_steps(self) -> range:
        """Return the steps before the lead-in that the outside samplers saw whole."""
        agent, since_ns = self.agent, self.sampled_ns
        if agent is None or since_ns is None or agent.lead_in_step is None:
            return range(0)
        later = (boundary.step for boundary in agent.boundaries if boundary.time_ns >= since_ns)
        return range(next(later, agent.lead_in_step), agent.lead_in_step)


class BusyProcess(Struct, kw_only=True):
    """A process that used much of the node's CPU while the samplers ran."""

    pid: int
    name: str
    cpu_cores: float
    owner: Literal["job", "orch", "other"]
    """`job` is a profiled rank itself or its loader worker."""


class GpuProcess(Struct, kw_only=True):
    """A process that holds memory on a GPU, and is no rank that was profiled there."""

    pid: int
    name: str
    memory_bytes: int | None


class GpuDevice(Struct, kw_only=True):
    uuid: str
    name: str | None
    ranks: list[int] = []
    unavailable: dict[str, str] = {}
    """The reason for each column that NVML would not give."""
    other_processes: list[GpuProcess] | None = None


class HardwareError(Struct, kw_only=True):
    """New errors of one kind, and when they were noticed."""

    time_ns: int
    device: str
    kind: str
    count: int


class NodeRecord(Struct, kw_only=True):
    """The index of one node's folder."""

    schema_version: int = SCHEMA_VERSION
    node: str
    cpu_count: int | None
    start_ns: int
    end_ns: int
    """The steps that were sampled before the trace, if they took a second, or else the window."""
    steps: int | None = None
    """How many steps that time holds."""
    busiest: list[BusyProcess] = []
    gpus: list[GpuDevice] = []
    hardware: list[HardwareError] = []
