"""Gathers batches of decoded events into a Trace.

Every event passes through here, so each column is one comprehension over a batch, and whatever
can be worked out per distinct name or thread is worked out once.
"""

import struct
from array import array
from collections.abc import Hashable
from functools import cache, partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from orch_analysis.trace import dialects
from orch_analysis.trace.events import EXACT_BELOW_US, NO_JSON, Args, ParsedEvent, Slicer
from orch_analysis.trace.model import (
    ABSENT,
    GPU_WORK,
    CommArgs,
    Inputs,
    MemoryEvents,
    Metadata,
    Trace,
    Track,
)
from orch_analysis.trace.notes import Loss, Notes

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_MAX_US = 2**62 // 1000  # With the base time, an end still fits 64 bits.
_STARTS_AT_ZERO_NS = 60 * 10**9
_MEMORY_FIELDS = MemoryEvents.__struct_fields__[1:]


class _Numbering(dict[K, int], Generic[K]):
    """Numbers keys in the order in which they are first looked up."""

    def __missing__(self, key: K) -> int:
        self[key] = number = len(self)
        return number


class _Column:
    """A growing array. `struct.pack` converts a list several times faster than numpy does."""

    def __init__(self, code: str) -> None:
        self._values: array[Any] = array(code)

    def extend(self, values: list[Any]) -> None:
        self._values.frombytes(struct.pack(f"{len(values)}{self._values.typecode}", *values))

    def extend_with(self, value: int, count: int) -> None:
        self._values += array(self._values.typecode, [value]) * count

    def take(self) -> NDArray[Any]:
        """Hands the values over, so that they are freed with the result."""
        values, self._values = self._values, array(self._values.typecode)
        return np.frombuffer(values, dtype=values.typecode)


class _Times:
    def __init__(self) -> None:
        self._us = _Column("d")
        self._extra_ns = _Column("h")

    def extend(self, events: list[ParsedEvent]) -> None:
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
    """Converts in place. Whole and fractional parts go apart, as `us * 1000` loses digits."""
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
        self._slicer: Slicer[ParsedEvent] = Slicer(notes)
        self._rows = 0
        self._sites: _Numbering[tuple[str, str, int | str, int | str]] = _Numbering()
        self._shapes: _Numbering[tuple[bytes, bytes]] = _Numbering()
        self._site, self._inputs = _Column("i"), _Column("i")
        self._start, self._duration_us = _Times(), _Column("d")
        self._correlation, self._external_id = _Column("q"), _Column("q")
        self._sequence = _Column("q")
        self._comms: dict[int, CommArgs] = {}
        self._flops: dict[int, float] = {}
        self._memory_time = _Times()
        self._memory = {name: _Column("q") for name in _MEMORY_FIELDS}

    def add(self, events: list[ParsedEvent]) -> None:
        slices, others = self._slicer.split(events)
        sites = self._sites
        self._site.extend([sites[e.cat, e.name, e.pid, e.tid] for e in slices])
        self._start.extend(slices)
        self._duration_us.extend([e.dur for e in slices])
        self._add_args([e.args for e in slices])
        self._rows += len(slices)
        if allocations := [e for e in others if e.name == "[memory]"]:
            self._add_memory(allocations)

    def _add_args(self, args: list[Args]) -> None:
        self._correlation.extend([a.correlation for a in args])
        self._sequence.extend([a.sequence for a in args])
        self._external_id.extend(
            [a.external_id if a.external_id != ABSENT else a.old_external_id for a in args]
        )
        shapes = self._shapes
        self._inputs.extend(
            [ABSENT if a.dims is NO_JSON else shapes[bytes(a.dims), bytes(a.types)] for a in args]
        )
        if [a for a in args if a.collective or a.flops]:
            self._add_rare_args(args)

    def _add_rare_args(self, args: list[Args]) -> None:
        for row, a in enumerate(args, self._rows):
            if a.collective:
                self._comms[row] = dialects.comm_args_of(a)
            if a.flops:
                self._flops[row] = a.flops

    def _add_memory(self, events: list[ParsedEvent]) -> None:
        self._memory_time.extend(events)
        args = [event.args for event in events]
        for name, column in self._memory.items():
            column.extend(list(map(attrgetter(name), args)))

    def build(self, metadata: Metadata) -> Trace:
        self._slicer.finish()
        names: _Numbering[str] = _Numbering()
        tracks: _Numbering[Track] = _Numbering()
        inputs: _Numbering[Inputs] = _Numbering()
        kind_of, track_of = dialects.kind_of, cache(dialects.track_of)
        site_kind = np.array([kind_of(cat, name) for cat, name, _, _ in self._sites], np.uint8)
        site_name = np.array([names[name] for _, name, _, _ in self._sites], np.int32)
        site_track = np.array([tracks[track_of(p, t)] for _, _, p, t in self._sites], np.int32)
        shape_inputs = [inputs[dialects.inputs_of(*shape)] for shape in self._shapes]

        site = self._site.take()
        start_ns, duration_ns = self._start.take_ns(), nanoseconds(self._duration_us.take(), -1)
        dropped = _badly_timed(site_kind[site], start_ns, duration_ns)
        self._notes.counts[Loss.BAD_TIME] += len(dropped)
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
            names=list(names),
            tracks=list(tracks),
            input_table=list(inputs),
            comms=_renumbered(self._comms, dropped),
            flops=_renumbered(self._flops, dropped),
            memory=MemoryEvents(
                time_ns=self._memory_time.take_ns() + metadata.base_time_ns,
                **{name: column.take() for name, column in self._memory.items()},
            ),
            metadata=metadata,
            warnings=self._notes.warnings(),
            cut_off=self._notes.cut_off,
            dropped=tuple(dropped.tolist()),
        )


def _badly_timed(
    kind: NDArray[np.uint8], start_ns: NDArray[np.int64], duration_ns: NDArray[np.int64]
) -> NDArray[np.intp]:
    """CUPTI leaves a zero where it lost a time. On the host, zero may be where the clock starts."""
    zero = start_ns == 0
    if zero.any() and (zero.all() or start_ns[~zero].min() < _STARTS_AT_ZERO_NS):
        zero &= np.isin(kind, GPU_WORK)
    return np.flatnonzero(zero | (duration_ns < 0))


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
