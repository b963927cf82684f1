"""Finds a rank's operations with other ranks, and for how long it stood still for each."""

import re
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np

from orch_analysis.rank.digest import Channel, Comms, Phase, Steps, Timeline
from orch_analysis.rank.events import Events, Tag, look_up
from orch_analysis.rank.steps import step_at
from orch_analysis.spans import Ints, Spans, latest_before
from orch_analysis.trace.model import ABSENT, CommArgs, Inputs, Kind

# Longer names first: `reduce` is part of two others.
_KINDS = (
    *("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier"),
    *("send_recv", "send", "recv", "reduce", "gather", "scatter"),
)
_ELEMENT_BYTES = {
    **dict.fromkeys(("byte", "char", "bool", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int", "complexfloat"), 8),
}
# As in `nccl:send 0->1` and `nccl:recv 1<-0`: the rank itself, then its peer, within the group.
_PEER = re.compile(r" \d+(?:->|<-)(\d+)")


class _Found(NamedTuple):
    rows: Ints
    issued_ns: Ints
    """When the host asked for it, which ties it to a step."""
    start_ns: Ints
    blocked_ns: Ints
    described: list[tuple[Channel, int]]
    """With the size in bytes."""


def find_comms(events: Events, rank: int, steps: Steps | None, work: Timeline) -> Comms | None:
    parts = [_kernels(events, rank), _gloo(events, work)]
    rows, issued_ns, start_ns, blocked_ns = map(np.append, parts[0][:4], parts[1][:4])
    if not len(rows):
        return None
    described = [pair for part in parts for pair in part.described]
    channels: dict[Channel, int] = {}
    channel = [channels.setdefault(found, len(channels)) for found, _ in described]
    comms = Comms(
        channels=list(channels),
        channel=np.array(channel),
        step=step_at(steps, issued_ns) if steps else np.zeros_like(rows),
        start_ns=start_ns,
        duration_ns=events.end[rows] - start_ns,
        blocked_ns=blocked_ns,
        size_bytes=np.array([size for _, size in described]),
    )
    return comms.take(np.argsort(issued_ns, kind="stable"))


def blocked_spans(comms: Comms | None, *, on_gpu: bool) -> Spans:
    if comms is None:
        return Spans.of([])
    rows = np.array([channel.on_gpu == on_gpu for channel in comms.channels])[comms.channel]
    end = comms.end_ns[rows]
    return Spans.union(end - comms.blocked_ns[rows], end)


@cache
def kind_of(name: str) -> str | None:
    """One name for `nccl:all_reduce`, `allreduce` and `ncclDevKernel_AllReduce_Sum`."""
    letters = re.sub("[^a-z]", "", name.partition("(")[0].lower())
    if "crossdevicereduce" in letters:
        return "all_reduce"
    if letters.endswith("coalesced") and not any(k.replace("_", "") in letters for k in _KINDS):
        return "send_recv"
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), None)


def _kernels(events: Events, rank: int) -> _Found:
    trace, rows = events.trace, events.tagged(Tag.COMM_KERNEL)
    launch = events.launch[rows]
    issued_ns = np.where(launch != ABSENT, events.start[launch], events.start[rows])
    annotated = np.array(list(trace.comms), dtype=np.int64)
    recorded = look_up(annotated[trace.kind[annotated] != Kind.KERNEL], trace.external_id, rows)
    ranges = _enclosing(events, events.tagged(Tag.NCCL_RANGE), launch)
    groups = {group.name: group.ranks for group in trace.metadata.groups}

    @cache
    def describe(
        kernel: int, label: int, inputs: int, args: CommArgs | None
    ) -> tuple[Channel, int]:
        names = [trace.names[name] for name in (label, kernel) if name != ABSENT]
        members = (args.group_ranks or groups.get(args.group or "")) if args else None
        if members is None and not (args and args.group) and len(groups) == 1:
            (members,) = groups.values()
        size = _recorded_bytes(args) if args else _input_bytes(trace.input_table, inputs)
        return _gpu_channel(rank, names, args, members), size

    columns = (
        trace.name[rows].tolist(),
        np.where(ranges != ABSENT, trace.name[ranges], ABSENT).tolist(),
        np.where(ranges != ABSENT, trace.inputs[ranges], ABSENT).tolist(),
        [
            trace.comms.get(row) or trace.comms.get(other)
            for row, other in zip(rows.tolist(), recorded.tolist(), strict=True)
        ],
    )
    working = events.spans(events.gpu[~events.has(events.gpu, Tag.COMM_KERNEL)])
    blocked_ns = _blocked(events.start[rows], events.end[rows], working, working.end)
    return _Found(rows, issued_ns, events.start[rows], blocked_ns, list(map(describe, *columns)))


def _gpu_channel(
    rank: int, names: Sequence[str], args: CommArgs | None, members: tuple[int, ...] | None
) -> Channel:
    kinds = map(kind_of, [args.name, *names] if args else names)
    kind = next(filter(None, kinds), None) or _function_name(names[-1])
    group = args.group if args else None
    if kind in ("send", "recv"):
        peer = (args.dst if kind == "send" else args.src) if args else None
        if peer is None and (match := _PEER.search(names[0])):
            peer = int(match[1])
        if members and peer is not None and 0 <= peer < len(members):
            members = (rank, members[peer]) if kind == "send" else (members[peer], rank)
        else:
            members = None
    return Channel(kind=kind, group=group, members=members, on_gpu=True)


def _function_name(kernel: str) -> str:
    plain = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split("[(<]", plain, maxsplit=1)[0][:80]


def _enclosing(events: Events, ranges: Ints, calls: Ints) -> Ints:
    """The range that each call was made in, or ABSENT."""
    if not len(ranges):
        return np.full(len(calls), ABSENT)
    found = ranges[np.searchsorted(events.start[ranges], events.start[calls], side="right") - 1]
    inside = (events.start[found] <= events.start[calls]) & (
        events.start[calls] <= events.end[found]
    )
    return np.where(inside & (calls != ABSENT), found, ABSENT)


def _gloo(events: Events, work: Timeline) -> _Found:
    trace, rows = events.trace, events.tagged(Tag.GLOO)
    if not len(rows):
        return _Found(rows, rows, rows, rows, [])
    busy, marks = _host_activity(events)
    described = []
    flows = zip(*(side.tolist() for side in _flows(events, rows, work)), strict=True)
    for row, (before, after) in zip(rows.tolist(), flows, strict=True):
        kind = kind_of(events.name(row)) or events.name(row).removeprefix("gloo:")
        flow = {"send": before, "recv": after}.get(kind, 0)
        size = _input_bytes(trace.input_table, int(trace.inputs[row]))
        described.append((Channel(kind=kind, flow=flow), size))
    start_ns = _gloo_starts(events, rows)
    blocked_ns = _blocked(start_ns, events.end[rows], busy, marks)
    return _Found(rows, start_ns, start_ns, blocked_ns, described)


def _gloo_starts(events: Events, rows: Ints) -> Ints:
    """A rank arrives when it makes the call, which can be well before gloo's thread wakes."""
    calls = [row for row in events.tagged(Tag.COMM_CALL) if events.name(row).startswith("c10d::")]
    start = events.start[rows]
    return np.minimum(start, events.start[calls]) if len(calls) == len(rows) else start


def _host_activity(events: Events) -> tuple[Spans, Ints]:
    """When the training thread was certainly working, and each moment at which it was seen.

    gloo's waits leave no event. They show as silence, outside operators or inside one that
    communicates or holds an annotation, as FSDP's hooks do.
    """
    rows = events.on_training_thread(events.host)
    rows = rows[~events.has(rows, Tag.GLOO | Tag.STEP)]
    calls = events.has(rows, Tag.COMM_CALL)
    may_wait = calls | (events.trace.kind[rows] == Kind.ANNOTATION)
    starts = np.sort(events.start[rows[may_wait]])
    holds_one = np.searchsorted(starts, events.end[rows]) > np.searchsorted(
        starts, events.start[rows]
    )
    busy = events.spans(rows[~holds_one | events.has(rows, Tag.DATA)])
    return busy, np.sort(np.append(events.start[rows], events.end[rows[~calls]]))


def _blocked(start: Ints, end: Ints, busy: Spans, marks: Ints) -> Ints:
    """The silence that leads up to each operation's end. Earlier gaps were not for its sake."""
    since = np.maximum(start, latest_before(marks, end, start))
    return np.where(busy.covers(end - 1), -1, end - since)


def _flows(events: Events, rows: Ints, work: Timeline) -> tuple[Ints, Ints]:
    """Which pass ran just before each operation, and which just after: 1 forward, -1 backward."""
    passes = np.flatnonzero(np.isin(work.phase, (Phase.FORWARD, Phase.BACKWARD)))
    flow = np.concatenate([[0], np.where(work.phase[passes] == Phase.FORWARD, 1, -1), [0]])
    before = np.searchsorted(work.edges[passes], events.start[rows], side="right")
    after = np.searchsorted(work.edges[passes + 1], events.end[rows], side="right") + 1
    return flow[before], flow[after]


def _element_bytes(dtype: str) -> int | None:
    return _ELEMENT_BYTES.get(dtype.removeprefix("c10::").lower())


def _recorded_bytes(args: CommArgs) -> int:
    elements = max(args.in_elements or 0, args.out_elements or 0)
    width = _element_bytes(args.dtype or "")
    return elements * width if elements and width else ABSENT


def _input_bytes(table: Sequence[Inputs], index: int) -> int:
    if index == ABSENT:
        return ABSENT
    try:
        dims = msgspec.json.decode(table[index].dims, type=list[list[int]])
        widths = map(_element_bytes, msgspec.json.decode(table[index].types, type=list[str]))
    except msgspec.DecodeError:
        return ABSENT
    size = sum(prod(shape) * (width or 0) for shape, width in zip(dims, widths, strict=False))
    return size if 0 < size < 2**62 else ABSENT
