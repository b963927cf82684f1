"""Reads a snapshot of torch's CUDA allocator, in any of its formats since torch 1.4."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from orch_analysis.errors import InputError
from orch_analysis.read import pickles
from orch_analysis.read.files import decode_text
from orch_analysis.read.memory_error import GpuState
from orch_analysis.schema.stacks import Stack

MAX_BYTES = 512 << 20
# More allocations than these after an error mean that the job went on.
_AFTER_AN_ERROR = 8
_LIVE_BYTES = {"alloc": 1, "free_completed": -1}
_RESERVED_BYTES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_Size = Annotated[int, Meta(ge=0, le=2**62)]
_Address = Annotated[int, Meta(ge=0)]
StateKind = Literal["weights", "gradients", "optimizer_state"]


class Block(NamedTuple):
    address: int
    size: int
    stack: Stack
    pinned_bytes: int = 0
    """Its share of the holes in its segment, which cannot be given back while it lives."""


class Notes(Struct):
    """What orch's agent adds to a snapshot, under the key `orch`."""

    device: int | None = None
    asked_bytes: _Size | None = None
    total_bytes: _Size | None = None
    free_bytes: _Size | None = None
    allowed_bytes: _Size | None = None
    frames: Any = None
    step: int | None = None
    is_between_steps: bool = False
    peak_bytes: _Size | None = None
    grown_bytes: _Size | None = None
    """How much more is allocated between steps than earlier in the run."""
    addresses: dict[StateKind, list[_Address]] = {}


@dataclass(kw_only=True)
class Snapshot:
    """One GPU as it was at an error, or else at the recorded peak, or else at the snapshot."""

    gpu: GpuState
    blocks: list[Block] = field(default_factory=list)
    """The live ones, the oldest first as far as their addresses tell."""
    reserved_bytes: int = 0
    largest_hole_bytes: int | None = None
    is_expandable: bool = False
    is_at_peak: bool = False
    notes: Notes = field(default_factory=Notes)
    warnings: list[str] = field(default_factory=list)


class _Allocation(Struct):
    frames: Any = None


class _Block(Struct, gc=False):
    size: _Size
    state: str
    frames: Any = None
    history: list[_Allocation] = []
    """Where torch 1.13 and 2.0 keep the frames."""


class _Segment(Struct):
    address: _Address
    total_size: _Size
    blocks: list[_Block]
    device: int = 0
    is_expandable: bool = False


class _Event(Struct, gc=False):
    action: str
    size: _Size = 0
    addr: _Address = 0
    device_free: _Size | None = None
    frames: Any = None


class _Document(Struct):
    segments: list[_Segment]
    device_traces: list[list[_Event]] = []
    allocator_settings: dict[str, Any] = {}
    orch: Notes = msgspec.field(default_factory=Notes)


def is_snapshot(head: bytes) -> bool:
    """Return whether a file that begins like this is a snapshot, or its list of segments."""
    text = decode_text(head)
    is_data = head.startswith(pickles.MAGIC) or text.lstrip().startswith(("{", "["))
    return is_data and any(key in text for key in ("total_size", "device_traces"))


def read_snapshot(data: bytes, name: str, error: GpuState | None = None) -> Snapshot:
    """Return the GPU that ran out of memory, or else the fullest. `error` is from the job's log."""
    document = _decode(data, name)
    notes, stacks = document.orch, pickles.Stacks()
    reserved: Counter[int] = Counter()
    for segment in document.segments:
        reserved[segment.device] += segment.total_size
    traces = dict(enumerate(document.device_traces))
    failed = [device for device, events in traces.items() if _error_in(events) is not None]
    wanted = [notes.device, error.device if error else None, *failed, *dict(reserved.most_common())]
    device = next((one for one in wanted if one is not None and one in reserved), 0)
    # CUDA hands out falling addresses, and an expandable segment grows upwards.
    segments = [segment for segment in document.segments if segment.device == device]
    segments.sort(key=lambda one: one.address if one.is_expandable else -one.address)
    holes = [b.size for segment in segments for b in segment.blocks if b.state == "inactive"]
    snapshot = Snapshot(
        gpu=_gpu_state(notes, error, stacks),
        blocks=[block for segment in segments for block in _live_blocks(segment, stacks)],
        reserved_bytes=reserved[device],
        largest_hole_bytes=max(holes, default=0),
        is_expandable=any(segment.is_expandable for segment in segments)
        or document.allocator_settings.get("expandable_segments") is True,
        notes=notes,
    )
    if len(reserved) > 1:
        snapshot.warnings.append(f"It uses {len(reserved)} GPUs, and only GPU {device} is shown.")
    if notes.device is None:
        _go_back(snapshot, traces.get(device, []), stacks)
    return snapshot


def _decode(data: bytes, name: str) -> _Document:
    try:
        is_pickle = data.startswith(pickles.MAGIC)
        loaded = pickles.load_plain(data) if is_pickle else msgspec.json.decode(decode_text(data))
        loaded = {"segments": loaded} if isinstance(loaded, list) else loaded
        _check_size(loaded, len(data))
        return msgspec.convert(loaded, _Document)
    except (ValueError, msgspec.DecodeError, RecursionError) as cause:
        raise InputError(
            f"{name} is not a usable memory snapshot: {cause}. Write it again with "
            "`torch.cuda.memory._dump_snapshot()`."
        ) from None


def _check_size(loaded: Any, size_bytes: int) -> None:
    """Refuse a pickle that names the same lists again and again, which would take for ever."""

    def items(holder: Any, key: str) -> list[Any]:
        found = holder.get(key) if isinstance(holder, dict) else None
        return found if isinstance(found, list) else []

    lists = [items(segment, "blocks") for segment in items(loaded, "segments")]
    lists += [one for one in items(loaded, "device_traces") if isinstance(one, list)]
    if sum(map(len, lists)) > size_bytes or (
        sum(len(items(one, "history")) for some in lists for one in some) > size_bytes
    ):
        raise ValueError("it repeats itself far more than a snapshot does")


def _live_blocks(segment: _Segment, stacks: pickles.Stacks) -> list[Block]:
    addresses = accumulate((block.size for block in segment.blocks), initial=segment.address)
    live = [
        pair for pair in zip(addresses, segment.blocks, strict=False) if pair[1].state != "inactive"
    ]
    pinned = (segment.total_size - sum(block.size for _, block in live)) // (len(live) or 1)
    return [
        Block(address, b.size, stacks.of(b.history[0].frames if b.history else b.frames), pinned)
        for address, b in live
    ]


def _gpu_state(notes: Notes, error: GpuState | None, stacks: pickles.Stacks) -> GpuState:
    """Return the error's figures, with the agent's exact ones in place of the rounded."""
    names = ("asked_bytes", "total_bytes", "free_bytes", "allowed_bytes")
    exact = {name: value for name in names if (value := getattr(notes, name)) is not None}
    state = replace(error or GpuState(), **exact)
    state.stack = stacks.of(notes.frames) or state.stack
    return state


def _error_in(events: list[_Event]) -> int | None:
    """Return the index of an error that the events end with."""
    later = 0
    for at in reversed(range(len(events))):
        later += events[at].action == "alloc"
        if events[at].action == "oom" or later > _AFTER_AN_ERROR:
            return at if events[at].action == "oom" else None
    return None


def _go_back(snapshot: Snapshot, events: list[_Event], stacks: pickles.Stacks) -> None:
    """Undo the events since the error, or else since the peak: a snapshot is often taken later."""
    gpu = snapshot.gpu
    if (moment := _error_in(events)) is not None:
        error = events[moment]
        gpu.asked_bytes, gpu.stack = error.size, stacks.of(error.frames) or gpu.stack
        gpu.free_bytes = gpu.free_bytes if error.device_free is None else error.device_free
    elif events:
        totals = list(accumulate(e.size * _LIVE_BYTES.get(e.action, 0) for e in events))
        moment, snapshot.is_at_peak = len(totals) - 1 - totals[::-1].index(max(totals)), True
    if moment is None or not (later := events[moment + 1 :]):
        return
    live, freed = {block.address: block for block in snapshot.blocks}, dict[int, int]()
    for event in reversed(later):
        snapshot.reserved_bytes -= event.size * _RESERVED_BYTES.get(event.action, 0)
        if event.action == "alloc":
            live.pop(event.addr, None)
            freed.pop(event.addr, None)
        elif event.action == "free_completed":
            freed[event.addr] = event.size
    made = {e.addr: e for e in events[: moment + 1] if e.action == "alloc" and e.addr in freed}
    for address, size in freed.items():
        frames = made[address].frames if address in made else None
        live[address] = Block(address, size, stacks.of(frames))
    snapshot.blocks, snapshot.largest_hole_bytes = list(live.values()), None
