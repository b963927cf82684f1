"""The fields of an event that orch reads, and decoders that tolerate wrong types in them."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.json import Decoder

from orch_analysis.read.trace.limits import Notes, Omission, Repair
from orch_analysis.read.trace.model import ABSENT

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

NO_JSON = Raw()

# Decoding a batch twice costs what the lean decoder saves on five, so the full one stays a while.
_FULL_BATCHES = 32

# Up to here a float holds microseconds to the nanosecond. Kineto's base time keeps `ts` below it.
EXACT_BELOW_US = float(2**43)


class Args(Struct, frozen=True, gc=False):
    """The arguments that orch reads. Each field costs time on every event, so there are few."""

    external_id: Int64 = field(default=ABSENT, name="External id")
    correlation: Int64 = ABSENT
    sequence: Int64 = field(default=ABSENT, name="Sequence number")
    old_external_id: Int64 = field(default=ABSENT, name="external id")
    dims: Raw = field(default=NO_JSON, name="Input Dims")
    types: Raw = field(default=NO_JSON, name="Input type")
    strides: Raw = field(default=NO_JSON, name="Input Strides")
    values: Raw = field(default=NO_JSON, name="Concrete Inputs")
    flops: float = 0.0
    grid: tuple[int, ...] = ()

    allocated_bytes: Int64 = field(default=ABSENT, name="Total Allocated")
    address: Int64 = field(default=ABSENT, name="Addr")
    change_bytes: Int64 = field(default=0, name="Bytes")
    device_id: Int64 = field(default=ABSENT, name="Device Id")
    device_type: Int64 = field(default=ABSENT, name="Device Type")

    collective: str | None = field(default=None, name="Collective name")


class CollectiveArgs(Args, frozen=True, gc=False):
    group: str | int | None = field(default=None, name="Process Group Name")
    group_size: int | None = field(default=None, name="Group size")
    group_ranks: Raw = field(default=NO_JSON, name="Process Group Ranks")
    rank_start: int | None = field(default=None, name="Global rank start")
    rank_stride: int | None = field(default=None, name="Global rank stride")
    in_elements: int | None = field(default=None, name="In msg nelems")
    out_elements: int | None = field(default=None, name="Out msg nelems")
    dtype: str | None = None
    src: int | None = field(default=None, name="Src Rank")
    dst: int | None = field(default=None, name="Dst Rank")


class Event(Struct, gc=False):
    """The common fields, in the order in which Kineto writes them, which decodes fastest."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = -1.0
    extra_ns: Annotated[int, Meta(ge=0, lt=1000)] = field(default=0, name="orch extra ns")
    """The nanoseconds that `ts` could not hold. The decoder sets it: no file has this key."""


class ParsedEvent(Event, gc=False):
    args: Args = Args()


class CollectiveEvent(ParsedEvent, gc=False):
    args: CollectiveArgs = CollectiveArgs()


class WholeEvent(Event, gc=False):
    """An event whose arguments stay as the JSON that they were."""

    args: Raw = NO_JSON
    id: Raw = NO_JSON


E = TypeVar("E", bound=Event)


class _ExactTime(Struct, gc=False):
    ts: Decimal = Decimal(0)


_ITEMS = Decoder(list[Raw])
_MEMBERS = Decoder(dict[str, Raw])


@cache
def lenient_decoder(expected: Any) -> Decoder[Any]:
    """Return a shared decoder that also converts values, such as "3" to 3."""
    return Decoder(expected, strict=False)


class EventDecoder(Generic[E]):
    """Decodes an array of events. It drops a field of the wrong type and keeps its event."""

    def __init__(self, event_type: type[E], notes: Notes) -> None:
        self._one: Decoder[E] = lenient_decoder(event_type)
        self._many: Decoder[list[E]] = lenient_decoder(list[event_type])  # type: ignore[valid-type]
        self._notes = notes

    def __call__(self, text: bytes) -> list[E]:
        try:
            events = self._many.decode(text)
        except msgspec.ValidationError:
            events = [self._salvage(item) for item in _ITEMS.decode(text)]
        if events and max(events[0].ts, events[len(events) // 2].ts) >= EXACT_BELOW_US:
            _restore_nanoseconds(events, text)
        return events

    def _salvage(self, item: Raw) -> E:
        with suppress(msgspec.ValidationError):
            return self._one.decode(item)
        members = _members(item)
        if members is None:
            self._notes.counts[Omission.UNREADABLE] += 1
            return self._one.decode(b"{}")
        if args := _members(members.get("args", Raw(b"{}"))):
            usable = {key: value for key, value in args.items() if self._fits("args", {key: value})}
            self._count_unusable(args, usable)
            members["args"] = Raw(msgspec.json.encode(usable))
        usable = {key: value for key, value in members.items() if self._fits(key, value)}
        self._count_unusable(members, usable)
        return self._one.decode(msgspec.json.encode(usable))

    def _fits(self, key: str, value: object) -> bool:
        try:
            self._one.decode(msgspec.json.encode({key: value}))
        except msgspec.ValidationError:
            return False
        return True

    def _count_unusable(self, given: dict[str, Raw], usable: dict[str, Raw]) -> None:
        lost = [key for key in given.keys() - usable.keys() if bytes(given[key]) != b"null"]
        self._notes.counts[Repair.FIELD_TYPE] += len(lost)


class ParsingDecoder:
    """Decodes the many fields of collectives only in the parts of a file that have collectives."""

    def __init__(self, notes: Notes) -> None:
        self._lean = EventDecoder(ParsedEvent, notes)
        self._full = EventDecoder(CollectiveEvent, notes)
        self._notes = notes
        self._full_batches_left = 0

    def __call__(self, text: bytes) -> list[ParsedEvent]:
        if not self._full_batches_left:
            counts = self._notes.counts.copy()
            events = self._lean(text)
            if not [event for event in events if event.args.collective]:
                return events
            self._notes.counts = counts
            self._full_batches_left = _FULL_BATCHES
        self._full_batches_left -= 1
        return list(self._full(text))


def _members(value: Raw) -> dict[str, Raw] | None:
    try:
        return _MEMBERS.decode(value)
    except msgspec.ValidationError:
        return None


def _restore_nanoseconds(events: list[E], text: bytes) -> None:
    """Decode the timestamps again, since a float cannot hold Unix time in nanoseconds."""
    # A writer that keeps nanoseconds gives nearly every event some.
    if all(event.ts.is_integer() for event in events[:: len(events) // 32 + 1]):
        return
    with suppress(msgspec.ValidationError, ArithmeticError, ValueError):
        for event, exact in zip(
            events, msgspec.json.decode(text, type=list[_ExactTime]), strict=True
        ):
            if event.ts >= EXACT_BELOW_US:
                event.ts, event.extra_ns = float(int(exact.ts)), int(exact.ts % 1 * 1000)


class Slicer(Generic[E]):
    """Picks the events that have a duration, making one of each begin and end pair."""

    def __init__(self, notes: Notes, ignored_phases: Iterable[str] = ()) -> None:
        self._ignored = frozenset(ignored_phases)
        self._open: defaultdict[tuple[int | str, int | str], list[E]] = defaultdict(list)
        self._notes = notes

    def split(self, events: list[E]) -> tuple[list[E], list[E]]:
        """Return the slices, in the order in which the file ends them, and the other events."""
        slices, others = [], []
        for event in events:
            phase = event.ph
            if phase == "X":
                slices.append(event)
            elif phase in self._ignored:
                continue
            elif phase == "B":
                self._open[event.pid, event.tid].append(event)
            elif phase == "E":
                slices += self._close(event)
            else:
                others.append(event)
        return slices, others

    def finish(self) -> None:
        self._notes.counts[Omission.UNPAIRED] += sum(map(len, self._open.values()))

    def _close(self, end: E) -> list[E]:
        begun = self._open[end.pid, end.tid]
        if not begun:
            self._notes.counts[Omission.UNPAIRED] += 1
            return []
        begin = begun.pop()
        begin.dur = end.ts - begin.ts + (end.extra_ns - begin.extra_ns) / 1000
        return [begin]
