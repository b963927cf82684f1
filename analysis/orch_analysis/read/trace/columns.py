"""Gathers batches of decoded events into a Trace, whichever version of Kineto wrote them.

Every event passes through here, so each column is one comprehension over a batch, and whatever can
be worked out per distinct name or thread is worked out once.
"""

import re
import struct
from array import array
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from math import prod
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from orch_analysis.read.trace.events import (
    EXACT_BELOW_US,
    NO_JSON,
    Args,
    CollectiveArgs,
    Event,
    ParsedEvent,
    Slicer,
)
from orch_analysis.read.trace.limits import Notes, Omission
from orch_analysis.read.trace.model import (
    ABSENT,
    GPU_WORK,
    STEP_PREFIX,
    Arguments,
    CommArgs,
    Inputs,
    Kind,
    MemoryEvents,
    Metadata,
    Trace,
    Track,
)
from orch_analysis.spans import rows_where

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_MAX_US = 2**62 // 1000  # With the base time, an end still fits 64 bits.
_STARTS_AT_ZERO_NS = 60 * 10**9
_MEMORY_FIELDS = MemoryEvents.__struct_fields__[1:]

_KINDS = {
    # The old autograd profiler gives its operators no category.
    "": Kind.OPERATOR,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    "runtime": Kind.RUNTIME,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "hip_runtime": Kind.RUNTIME,
    "xpu_runtime": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "memcpy": Kind.MEMCPY,
    "gpu_memcpy": Kind.MEMCPY,
    "memset": Kind.MEMSET,
    "gpu_memset": Kind.MEMSET,
    "gpu_user_annotation": Kind.GPU_ANNOTATION,
    "cuda_sync": Kind.GPU_SYNC,
}
_OTHER_DEVICE = re.compile(r"(?:mtia|hpu|glow|privateuse1)_", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:stream |thread )?(-?\d{1,20})(?: \(.*\))?")
_CONVOLUTIONS = frozenset({"aten::convolution", "aten::convolution_backward"})
_MAX_GROUP_SIZE = 1 << 20


class Numbering(dict[K, int], Generic[K]):
    """Numbers keys in the order in which they are first looked up."""

    def __missing__(self, key: K) -> int:
        self[key] = number = len(self)
        return number


class Column:
    """A growing array. `struct` converts a list several times faster than numpy does."""

    def __init__(self, code: str) -> None:
        self._values: array[Any] = array(code)

    def extend(self, values: list[Any]) -> None:
        layout = struct.Struct(f"{len(values)}{self._values.typecode}")
        self._values.frombytes(layout.pack(*values))

    def extend_with(self, value: int, count: int) -> None:
        self._values += array(self._values.typecode, [value]) * count

    def take(self) -> NDArray[Any]:
        """Return the values and empty the column, so that they are freed with the result."""
        values, self._values = self._values, array(self._values.typecode)
        return np.frombuffer(values, dtype=values.typecode)


class Times:
    """A growing column of timestamps that is exact to the nanosecond."""

    def __init__(self) -> None:
        self._us = Column("d")
        self._extra_ns = Column("h")

    def extend(self, events: Sequence[Event]) -> None:
        self._us.extend([event.ts for event in events])
        if events and events[0].ts >= EXACT_BELOW_US:
            self._extra_ns.extend([event.extra_ns for event in events])
        else:
            self._extra_ns.extend_with(0, len(events))

    def take_ns(self) -> NDArray[np.int64]:
        times = nanoseconds(self._us.take(), invalid=0)
        times += self._extra_ns.take()
        return times


def nanoseconds(us: NDArray[np.float64], invalid: int) -> NDArray[np.int64]:
    """Convert microseconds to integer nanoseconds, in place.

    The whole and fractional parts are converted separately, because `us * 1000` loses digits.
    """
    result = us.view(np.int64)
    for start in range(0, len(us), 1 << 16):
        part = us[start : start + (1 << 16)]
        part[~(np.abs(part) < _MAX_US)] = invalid
        whole = np.floor(part)
        fraction_ns = np.rint((part - whole) * 1000).astype(np.int64)
        result[start : start + len(part)] = whole.astype(np.int64) * 1000 + fraction_ns
    return result


class TraceBuilder:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._slicer: Slicer[ParsedEvent] = Slicer(notes, ignored_phases="sf")
        self._rows, self._has_convolutions = 0, False
        self._sites: Numbering[tuple[str, str, int | str, int | str]] = Numbering()
        self._shapes: Numbering[tuple[bytes, bytes]] = Numbering()
        self._site, self._inputs = Column("i"), Column("i")
        self._start, self._duration_us = Times(), Column("d")
        self._correlation, self._external_id = Column("q"), Column("q")
        self._sequence = Column("q")
        self._blocks = Column("f")
        self._comms: dict[int, CommArgs] = {}
        self._flops: dict[int, float] = {}
        self._arguments: dict[int, Arguments] = {}
        self._memory_time = Times()
        self._memory = {name: Column("q") for name in _MEMORY_FIELDS}

    def add(self, events: list[ParsedEvent]) -> None:
        slices, others = self._slicer.split(events)
        sites, known = self._sites, len(self._sites)
        self._site.extend([sites[e.cat, e.name, e.pid, e.tid] for e in slices])
        new = islice(reversed(sites), len(sites) - known)
        self._has_convolutions |= any(name in _CONVOLUTIONS for _, name, _, _ in new)
        self._start.extend(slices)
        self._duration_us.extend([e.dur for e in slices])
        self._add_args([e.args for e in slices])
        if self._has_convolutions:
            self._arguments |= {
                row: Arguments(bytes(e.args.strides), bytes(e.args.values))
                for row, e in enumerate(slices, self._rows)
                if e.name in _CONVOLUTIONS
            }
        self._rows += len(slices)
        if allocations := [e for e in others if e.name == "[memory]"]:
            self._add_memory(allocations)

    def _add_args(self, args: list[Args]) -> None:
        self._correlation.extend([a.correlation for a in args])
        self._sequence.extend([a.sequence for a in args])
        self._external_id.extend(
            [a.external_id if a.external_id != ABSENT else a.old_external_id for a in args]
        )
        self._blocks.extend([_block_count(a.grid) if a.grid else 0 for a in args])
        shapes = self._shapes
        self._inputs.extend(
            [ABSENT if a.dims is NO_JSON else shapes[bytes(a.dims), bytes(a.types)] for a in args]
        )
        if [a for a in args if a.collective or a.flops]:
            self._add_rare_args(args)

    def _add_rare_args(self, args: list[Args]) -> None:
        for row, a in enumerate(args, self._rows):
            if a.collective and isinstance(a, CollectiveArgs):
                self._comms[row] = comm_args_of(a)
            if a.flops:
                self._flops[row] = a.flops

    def _add_memory(self, events: list[ParsedEvent]) -> None:
        self._memory_time.extend(events)
        args = [event.args for event in events]
        self._memory["device_type"].extend([a.device_type for a in args])
        self._memory["device_id"].extend([a.device_id for a in args])
        self._memory["address"].extend([a.address for a in args])
        self._memory["change_bytes"].extend([a.change_bytes for a in args])
        self._memory["allocated_bytes"].extend([a.allocated_bytes for a in args])

    def build(self, metadata: Metadata) -> Trace:
        self._slicer.finish()
        names: Numbering[str] = Numbering()
        tracks: Numbering[Track] = Numbering()
        inputs: Numbering[Inputs] = Numbering()
        site_kind = np.fromiter((kind_of(cat, name) for cat, name, _, _ in self._sites), np.uint8)
        site_name = np.array([names[name] for _, name, _, _ in self._sites], np.int32)
        site_track = np.array([tracks[track_of(p, t)] for _, _, p, t in self._sites], np.int32)
        shape_inputs = [inputs[inputs_of(*shape)] for shape in self._shapes]

        site = self._site.take()
        unknown = sorted(filter(_OTHER_DEVICE.match, {cat for cat, _, _, _ in self._sites}))
        unread = [f"left out the work of a device that orch does not know ({', '.join(unknown)})"]
        start_ns, duration_ns = self._start.take_ns(), nanoseconds(self._duration_us.take(), -1)
        dropped = _badly_timed(site_kind[site], start_ns, duration_ns)
        self._notes.counts[Omission.BAD_TIME] += len(dropped)
        kept = partial(_without, dropped)
        site, start_ns, duration_ns = kept(site), kept(start_ns), kept(duration_ns)
        start_ns += metadata.base_time_ns
        return Trace(
            kind=site_kind[site],
            name=site_name[site],
            track=site_track[site],
            start_ns=start_ns,
            duration_ns=duration_ns,
            correlation=kept(self._correlation.take()),
            external_id=kept(self._external_id.take()),
            sequence=kept(self._sequence.take()),
            inputs=np.array([*shape_inputs, ABSENT], np.int32)[kept(self._inputs.take())],
            blocks=kept(self._blocks.take()),
            names=list(names),
            tracks=list(tracks),
            input_table=list(inputs),
            comms=_renumbered(self._comms, dropped),
            flops=_renumbered(self._flops, dropped),
            arguments=_renumbered(self._arguments, dropped),
            memory=MemoryEvents(
                time_ns=self._memory_time.take_ns() + metadata.base_time_ns,
                **{name: column.take() for name, column in self._memory.items()},
            ),
            metadata=metadata,
            warnings=self._notes.warnings() + unread * bool(unknown),
            cut_off=self._notes.cut_off,
            dropped=tuple(dropped.tolist()),
        )


@lru_cache(maxsize=4096)
def _block_count(grid: tuple[int, ...]) -> int:
    return min(abs(prod(grid)), 2**62)


def _badly_timed(
    kind: NDArray[np.uint8], start_ns: NDArray[np.int64], duration_ns: NDArray[np.int64]
) -> NDArray[np.intp]:
    """Return the rows whose times cannot be right.

    CUPTI writes a zero where it lost a time. On the host, zero may be where the clock starts.
    """
    zero = start_ns == 0
    if zero.any() and (zero.all() or start_ns[~zero].min() < _STARTS_AT_ZERO_NS):
        zero &= np.isin(kind, GPU_WORK)
    return rows_where(zero | (duration_ns < 0))


def _without(rows: NDArray[np.intp], column: NDArray[Any]) -> NDArray[Any]:
    return np.delete(column, rows) if len(rows) else column


def _renumbered(by_row: dict[int, V], dropped: NDArray[np.intp]) -> dict[int, V]:
    if not len(dropped):
        return by_row
    gone = set(dropped.tolist())
    shifts = np.searchsorted(dropped, list(by_row)).tolist()
    return {
        row - shift: value
        for (row, value), shift in zip(by_row.items(), shifts, strict=True)
        if row not in gone
    }


def kind_of(category: str, name: str) -> Kind:
    kind = _KINDS.get(category.strip().lower(), Kind.OTHER)
    return Kind.ANNOTATION if kind is Kind.OPERATOR and name.startswith(STEP_PREFIX) else kind


@lru_cache(maxsize=1024)
def track_of(pid: int | str, tid: int | str) -> Track:
    return Track(_number_if_any(pid), _number_if_any(tid))


def _number_if_any(label: int | str) -> int | str:
    match = _NUMBERED.fullmatch(label) if isinstance(label, str) else None
    return int(match[1]) if match else label


def inputs_of(dims: bytes, types: bytes) -> Inputs:
    return Inputs(*(msgspec.json.format(raw or b"[]", indent=-1).decode() for raw in (dims, types)))


def comm_args_of(args: CollectiveArgs) -> CommArgs:
    return CommArgs(
        name=args.collective or "",
        group=None if args.group in (None, "") else str(args.group),
        group_ranks=_group_ranks(
            bytes(args.group_ranks), args.rank_start, args.rank_stride, args.group_size
        ),
        in_elements=args.in_elements,
        out_elements=args.out_elements,
        dtype=args.dtype,
        src=args.src,
        dst=args.dst,
    )


@lru_cache(maxsize=256)  # Also lets the rows of a large group share one tuple.
def _group_ranks(
    text: bytes, start: int | None, stride: int | None, size: int | None
) -> tuple[int, ...] | None:
    """Return a group's members, from their list or else from their start and stride.

    torch prints the list inside a string, and past 30 ranks shortens it with dots.
    """
    with suppress(msgspec.DecodeError):
        listed = msgspec.json.decode(text.strip(b'"'), type=tuple[int, ...])
        if listed and size in (None, len(listed)):
            return listed
    if start is None or start < 0 or not stride or stride < 0 or not size:
        return None
    return tuple(range(start, start + stride * size, stride)) if size <= _MAX_GROUP_SIZE else None
