"""One rank's trace as columns, the same for every generation of Kineto."""

from enum import IntEnum

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

STEP_PREFIX = "ProfilerStep#"
ABSENT = -1
"""The value in an integer column for an event that has none."""


class Kind(IntEnum):
    OTHER = 0
    OPERATOR = 1
    """`cpu_op`. Traces from before 2022 file their annotations here too."""
    ANNOTATION = 2
    """A `record_function` range on the host. `ProfilerStep#N` is always one."""
    PYTHON = 3
    RUNTIME = 4
    """A call into the CUDA or HIP runtime or driver."""
    KERNEL = 5
    MEMCPY = 6
    MEMSET = 7
    GPU_ANNOTATION = 8
    """An annotation repeated over the kernels that it launched. It is not GPU work."""
    GPU_SYNC = 9


GPU_WORK = (Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET)


class Track(Struct, frozen=True):
    """A host thread, or for GPU events a device (`pid`) and a stream (`tid`).

    Both are integers wherever the file's spelling allows: "4000" is 4000, "stream 7" is 7.
    """

    pid: int | str
    tid: int | str


class CommArgs(Struct, frozen=True, kw_only=True):
    """What NCCL and RCCL record on `record_param_comms` and on the kernel that it launches."""

    name: str
    """As recorded: `allreduce`, `_allgather_base`, `send`, `wait`..."""
    group: str | None = None
    group_ranks: tuple[int, ...] | None = None
    """None where the trace leaves them out, or shortens them and gives no stride."""
    in_elements: int | None = None
    out_elements: int | None = None
    dtype: str | None = None
    src: int | None = None
    dst: int | None = None
    """`src` and `dst` are global ranks."""


class Inputs(Struct, frozen=True):
    """An operator's `Input Dims` and `Input type`, each as compact JSON text."""

    dims: str
    types: str


class Arguments(Struct, frozen=True):
    """An operator's `Input Strides` and `Concrete Inputs`, each as JSON text."""

    strides: bytes
    values: bytes


class MemoryEvents(Struct, kw_only=True):
    """One row per allocation or release."""

    time_ns: NDArray[np.int64]
    device_type: NDArray[np.int64]
    """torch's DeviceType: 0 is the CPU, 1 is CUDA and ROCm."""
    device_id: NDArray[np.int64]
    address: NDArray[np.int64]
    change_bytes: NDArray[np.int64]
    allocated_bytes: NDArray[np.int64]
    """The total so far, which is ABSENT in traces from before 2022."""


class ProcessGroup(Struct, frozen=True, kw_only=True):
    name: str
    ranks: tuple[int, ...] | None = None


class Metadata(Struct, kw_only=True):
    """What the file records about itself. Anything that it omits is None or empty."""

    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    base_time_ns: int = 0
    groups: list[ProcessGroup] = []
    with_modules: bool = False
    setup: dict[str, str] = {}
    """The GPU's model, and the versions of CUDA and NCCL."""


class Trace(Struct, kw_only=True):
    """Every event that has a duration, one row each, in the file's order (not sorted by time).

    Events with a zero timestamp or a negative duration are left out, and counted in `warnings`.
    """

    kind: NDArray[np.uint8]
    name: NDArray[np.int32]
    """Index into `names`."""
    track: NDArray[np.int32]
    """Index into `tracks`."""
    start_ns: NDArray[np.int64]
    """Unix time on the rank's own clock: the base time is already added."""
    duration_ns: NDArray[np.int64]
    correlation: NDArray[np.int64]
    """Ties GPU work to the runtime call that launched it."""
    external_id: NDArray[np.int64]
    """Ties GPU work and runtime calls to the operator around them."""
    sequence: NDArray[np.int64]
    """Autograd's number, shared by a forward operator and its backward."""
    inputs: NDArray[np.int32]
    """Index into `input_table`, or ABSENT."""
    blocks: NDArray[np.float32]
    """How many thread blocks a kernel ran, or 0."""

    names: list[str]
    tracks: list[Track]
    input_table: list[Inputs]
    comms: dict[int, CommArgs]
    """Collective arguments by row, for the few rows that have them. `flops` is keyed alike."""
    flops: dict[int, float]
    arguments: dict[int, Arguments]
    """By row, for convolutions, whose cost their shapes alone do not give."""
    memory: MemoryEvents
    metadata: Metadata
    warnings: list[str]
    """Repairs and dropped events. They do not name the file: the caller knows it."""
    cut_off: bool
    """The file ends early, so the rows are only its first ones."""
    dropped: tuple[int, ...] = ()
    """The row numbers that the events left out for their bad times would have had."""

    def __len__(self) -> int:
        return len(self.kind)
