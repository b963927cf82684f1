"""The digest: all that the merge knows about one rank.

It is a cache of bounded size, and can be rebuilt from the raw files.
"""

from enum import IntEnum
from typing import Any, Literal

import msgspec
from isal.isal_zlib import crc32
from msgspec import Struct
from msgspec.structs import replace

from orch_analysis.peaks import Precision
from orch_analysis.reduce.packing import Bulky, Group, pack, unpack
from orch_analysis.schema import roles
from orch_analysis.schema.history import Course, Memory
from orch_analysis.schema.metrics import ProcessSummary
from orch_analysis.schema.records import AgentRecord
from orch_analysis.schema.stacks import Place, StackDigest
from orch_analysis.schema.summary import FunctionTime, GpuIdle, GpuTime, NamedRange, Overhead
from orch_analysis.spans import Ints
from orch_analysis.stacks.code import Framework

# Raise this whenever a field or its meaning changes.
DIGEST_VERSION = 12
TICK_NS = 10_000_000
_HEADER = f"orch-digest {DIGEST_VERSION}\n".encode()
_CHECKSUM_BYTES = 4
_BODY_AT = len(_HEADER) + _CHECKSUM_BYTES


class Phase(IntEnum):
    """What a rank is doing at a moment. The first six, in lower case, are causes too."""

    DATA_LOADING = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    PYTHON = 4
    GC = 5
    COMMUNICATION = 6
    """Blocked until an operation with other ranks ends."""
    ORCH = 7

    @property
    def label(self) -> str:
        return self.name.lower()


class Part(IntEnum):
    """What a moment of a step is spent on. The first eight are the host's time in each `Phase`."""

    DATA_LOADING = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    PYTHON = 4
    GC = 5
    COMMUNICATION = 6
    ORCH = 7
    COMPILATION = 8
    ALLOCATOR = 9
    DEVICE_WAIT = 10
    """The host waits for the GPU. Only the host's lane has this."""
    FORWARD_KERNELS = 11
    BACKWARD_KERNELS = 12
    OPTIMIZER_KERNELS = 13
    OTHER_KERNELS = 14
    COPY = 15
    """A copy between host and GPU, with no kernel beside it."""
    QUEUED = 16
    """Work is queued and none of it runs, as when a stream waits for another rank's signal."""
    INTERRUPTED = 17
    """The GPU has turned to another process."""


KERNELS = (Part.FORWARD_KERNELS, Part.BACKWARD_KERNELS, Part.OPTIMIZER_KERNELS, Part.OTHER_KERNELS)
KERNELS_OF = [getattr(Part, f"{phase.name}_KERNELS", Part.OTHER_KERNELS) for phase in Phase]
"""By `Phase`: the part that holds the kernels which it launches."""
DEVICE_WORK = (*KERNELS, Part.COPY)
DEVICE_PARTS = (*DEVICE_WORK, Part.QUEUED, Part.INTERRUPTED)
WAITS = (Part.COMMUNICATION, Part.DEVICE_WAIT)


class Timeline(Struct):
    """Labelled segments of time: segment `i` runs from `edges[i]` to `edges[i + 1]`."""

    edges: Ints
    label: Ints
    """A `Phase` or a `Part`."""


class Lane(Timeline):
    """The host's or the GPU's own work, labelled by `Part`."""

    work_ns: Ints
    """How much of each segment is work. For the rest, the lane waits."""


class Wait(IntEnum):
    """Why the host waits for the GPU."""

    SYNCHRONIZATION = 0
    ALLOCATOR = 1
    OTHER = 2
    """Its queue of launches is full, or the trace does not say."""


class Device(Struct, kw_only=True):
    """The GPU's lane, and the moments at which it and the host's lane depend on each other."""

    lane: Lane
    launch_ns: Ints
    launched_ns: Ints
    """The GPU cannot pass `launched_ns[i]` until the host has passed `launch_ns[i]`."""
    wait_ns: Ints
    """The host cannot pass these moments until the GPU has."""
    wait: Ints
    """The `Wait` at each."""


class Channel(Struct, frozen=True, kw_only=True):
    """Operations that every member issues in the same order."""

    kind: str
    group: str | None = None
    members: Group | None = None
    """Global ranks. For a send or a receive, the sender and then the receiver."""
    flow: int = 0
    """For a send or a receive: 1 if it carries activations, -1 if gradients, 0 if unknown."""
    on_gpu: bool = False
    latency_ns: int = 0
    """What an operation can take however little it moves."""
    is_in_order: bool = True
    """False if its operations queue behind no others, and are on record until they are awaited."""
    is_repeated: bool = False
    """It reduces gradients that are reduced again before the update."""

    @property
    def is_p2p(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def is_exchange(self) -> bool:
        """A send, a receive, or a batch of them."""
        return self.is_p2p or self.kind == "send_recv"


class Comms(Struct, kw_only=True):
    """Operations with other ranks, in the order in which they were issued."""

    channels: list[Channel]
    channel: Ints
    step: Ints
    """Index into `Steps.numbers`: -1 outside them."""
    start_ns: Ints
    duration_ns: Ints
    queued_ns: Ints
    """For how long before its start the rank's own part was ready."""
    blocked_ns: Ints
    """For how long before its end it blocked the rank, or -1 if other work hid its end."""
    size_bytes: Ints
    """-1 where unknown."""

    @property
    def end_ns(self) -> Ints:
        return self.start_ns + self.duration_ns

    def take(self, rows: Ints) -> "Comms":
        columns = {name: getattr(self, name)[rows] for name in self.__struct_fields__[1:]}
        return Comms(channels=self.channels, **columns)


StepSource = Literal["marks", "optimizer", "repeats", "whole"]


class Steps(Struct, kw_only=True):
    """One row per step. On a GPU these are the device's steps, which trail the host's."""

    numbers: list[int]
    start_ns: Ints
    end_ns: Ints
    source: StepSource = "marks"
    """What the steps were derived from. With `whole`, the trace has none and counts as one."""
    phase_ns: Ints | None = None
    """By step and `Phase`. None without a trace."""
    part_ns: Ints | None = None
    """By step and `Part`, adding up to the step. On a GPU, the host's parts are idle time."""
    host_ns: Ints | None = None
    """The same table for the host's own steps, even where the GPU hid them. None without a GPU."""
    host_edges_ns: Ints | None = None
    """Two rows: when each step starts and ends on the host."""
    detailed: int = 0
    """For how many of the first steps the digest has lanes and operations."""
    operator_ns: Ints | None = None
    """By step: the time in `Part.PYTHON` that was spent inside torch's operators."""
    calls: Ints | None = None
    """By the host's step and `Part`: how many events the profiler recorded there."""
    busy_ns: Ints | None = None
    """By step: the time in which the GPU ran anything but collectives."""
    patterns_ns: dict[str, Ints] = {}
    """For each of `reduce.patterns` that occurs, its share of `part_ns` and of each lane's work."""


class OperatorTime(Struct, array_like=True, gc=False):
    name: str
    count: int
    total_ns: int
    self_ns: int


class ModuleRow(Struct, array_like=True):
    name: str
    parent: int
    """Index of an earlier row, or -1."""
    own_ns: list[int]
    """A step's forward and backward time on the host, and then on the GPU, less its children's."""


Shape = tuple[int, ...]
Sort = Literal["product", "convolution", "attention", "lookup", "batch_norm", "pointwise", "other"]
Compiling = Literal["eager", "compiled", "broken", "given up"]
"""`broken` is compiled work that a graph break keeps from being fused with its neighbours."""


class Operation(Struct, array_like=True, kw_only=True):
    """All the calls that are alike in a mean step. Figures are their sums."""

    name: str
    sort: Sort
    phase: int
    shapes: tuple[Shape, ...]
    precision: Precision | None
    """None where it is not known, as for fp32 inputs whose kernel may use TF32."""
    dtype: str
    compiling: Compiling
    is_recomputed: bool
    is_channels_first: bool
    module: str | None
    calls: float
    launches: float
    time_ns: float
    """That of its kernels, or with no GPU its own."""
    transposing_ns: float
    flops: float
    bytes: float
    fused_bytes: float
    fused_ns: float
    fused_launches: float
    """Its share of the kernels that it could be fused into: what some move, and the rest take."""


class HistoryDigest(Course, kw_only=True):
    """A rank's history, whose samples are indices into `places`."""

    places: list[Place]
    framework: Framework | None = None

    @property
    def step(self) -> int:
        """Return the first step that is not on record."""
        return self.segments[-1].first_step + self.segments[-1].steps if self.segments else 0

    @property
    def on_gpu(self) -> bool:
        return any(self.series.get("gpu_bytes", ()))

    @property
    def runs_ahead(self) -> bool:
        """Return whether its steps are a host's, which may end long before they do on its GPU."""
        return self.on_gpu and "host_lead_ns" not in self.series


class Turns(Struct, kw_only=True):
    """Where a process was at each tick. A place that waits has what it waits for as its hint."""

    start_ns: int
    places: list[Place]
    at: Ints
    """Indices into `places`, or -1."""
    rate_hz: int
    step_ends_ns: list[int]
    traced_ns: int | None
    """When a profiler began to slow it."""


class HistoryOutline(Struct, kw_only=True):
    """What is read of every rank's history, even if nothing is wrong with the run."""

    first_step: int
    pace: float
    """The logarithm of its steps a nanosecond, to about 1%, so that equal ranks tie."""
    on_gpu: bool
    own_steps: list[tuple[int, int]]
    """Some steps, each with how many of the steps before it a capture touched."""
    memory: Ints
    """Three rows: each reading's step, its bytes on the host with the loader's, and on the GPU."""
    gains_bytes: dict[Memory, int]
    """How far each memory's last reading is above its lowest."""
    gpu_peak_bytes: tuple[int, int] | None = None
    """The peak of its tensors, and the GPU's size."""
    skipped_updates: tuple[int, int] = (0, 0)


class Outline(Struct, kw_only=True):
    """What the merge needs of every rank's bulky parts, so that it can leave them packed."""

    window: AgentRecord | None = None
    """The agent's record, with no pauses, and the boundaries of the window and the last step."""
    history: HistoryOutline | None = None
    functions: list[FunctionTime] = []
    activities_ns: dict[str, int] = {}
    """The training thread's sampled time, by what its stacks were doing."""
    hints_ns: dict[str, int] = {}
    """The same time, by the hints that its stacks give."""
    rate_hz: int = 0
    loader_busy_share: float = 0.0
    needs_input: bool = False
    """Its first send or receive ended before it had done any of the model's work."""


BulkyName = Literal[
    "groups", "host", "device", "comms", "operators", "kernels", "modules", "work", "launched_ns",
    "agent", "history", "stacks", "turns",
]  # fmt: skip


class RankDigest(Struct, kw_only=True):
    rank: int
    world_size: int | None = None
    node: str | None = None
    partial_reason: str | None = None
    warnings: list[str] = []
    steps: Steps | None = None
    gpu: GpuTime | None = None
    gpu_idle: GpuIdle | None = None
    peak_memory_bytes: int | None = None
    kept_bytes: dict[str, int] = {}
    """By operator, what a step allocates that no later step frees. It needs `--memory`."""
    setup: dict[str, str] = {}
    """Its GPU, versions and settings, as far as they were recorded."""
    holders_ns: dict[str, dict[str, int]] = {}
    """Time by cause and operator, for the causes that a GPU's trace attributes to single calls."""
    blocks: int = 0
    """How many thread blocks its compute kernels ran in all steps, or 0 if that is not recorded."""
    lacks_kernels: bool = False
    """The rank uses a GPU and its trace has no usable kernel, so its time cannot be divided."""
    ranges: list[NamedRange] = []
    history_ms: list[float] = []
    """The mean step time in successive segments before any profiler ran, oldest first."""
    young_collections: int = 0
    """How many garbage collections in the window were not full ones."""
    process: ProcessSummary | None = None
    overhead: Overhead | None = None
    part: roles.Part | None = None
    outline: Outline | None = None
    """None until it is worked out, and again once a bulky part is replaced."""
    bulk: dict[str, Any] = {}
    """The attributes below, by name."""

    groups = Bulky[list[Group]](list[Group], list)
    """The members of each process group that the rank may have used."""
    host = Bulky[Lane | None](Lane, lambda: None)
    device = Bulky[Device | None](Device, lambda: None)
    comms = Bulky[Comms | None](Comms, lambda: None)
    """In a long trace, these three cover only the first steps."""
    operators = Bulky[list[OperatorTime]](list[OperatorTime], list)
    kernels = Bulky[list[OperatorTime]](list[OperatorTime], list)
    modules = Bulky[list[ModuleRow]](list[ModuleRow], list)
    work = Bulky[list[Operation]](list[Operation], list)
    launched_ns = Bulky[dict[str, int]](dict[str, int], dict)
    """GPU compute time by the operator that launched it."""
    agent = Bulky[AgentRecord | None](AgentRecord, lambda: None)
    """The agent's record, with its history trimmed and without its groups."""
    history = Bulky[HistoryDigest | None](HistoryDigest, lambda: None)
    stacks = Bulky[StackDigest | None](StackDigest, lambda: None)
    turns = Bulky[Turns | None](Turns, lambda: None)

    def has(self, name: BulkyName) -> bool:
        """Return whether a bulky part holds anything, without unpacking it."""
        return bool(self.bulk.get(name))


def encode_digest(digest: RankDigest) -> bytes:
    parts = ((name, part) for name, part in digest.bulk.items() if part)
    bulk = {name: part if isinstance(part, bytes) else pack(part) for name, part in parts}
    body = msgspec.msgpack.encode((pack(replace(digest, bulk={})), bulk))
    return _HEADER + _checksum(body) + body


def is_current(data: bytes) -> bool:
    """Return whether an encoded digest is whole and of this version."""
    # The checksum also covers the bulky parts, in which damage would otherwise show only later.
    return data.startswith(_HEADER + _checksum(data[_BODY_AT:]))


def decode_digest(data: bytes) -> RankDigest | None:
    """Return the digest, or None if it is damaged or of another version and must be rebuilt."""
    if not is_current(data):
        return None
    try:
        packed, bulk = msgspec.msgpack.decode(data[_BODY_AT:], type=tuple[bytes, dict[str, bytes]])
        digest: RankDigest = unpack(packed, RankDigest)
    except msgspec.DecodeError:
        return None
    digest.bulk = bulk
    return digest


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(_CHECKSUM_BYTES)
