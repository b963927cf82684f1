"""Finds a rank's operations with other ranks, and for how long it was blocked in each.

NCCL's, RCCL's and custom operations run as GPU kernels. gloo's run on the host.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from orch_analysis.read.trace.model import ABSENT, CommArgs, Inputs, Kind
from orch_analysis.reduce.costs import ELEMENT_BYTES
from orch_analysis.reduce.digest import Channel, Comms, Phase, Steps, Timeline
from orch_analysis.reduce.events import CLOCK_SLACK_NS, Events, Tag, look_up
from orch_analysis.reduce.kernels import collective_of
from orch_analysis.reduce.packing import group_of
from orch_analysis.reduce.phases import spans_of
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import (
    NEVER,
    NO_ROWS,
    NO_SPANS,
    Ints,
    Mask,
    Spans,
    in_order,
    is_any,
    latest_before,
    lengths,
    rows_where,
)

# As in `nccl:send 0->1` and `nccl:recv 1<-0`: the rank itself, then its peer, within the group.
_PEER = re.compile(r" \d+(?:->|<-)(\d+)")

_LONG_SILENCE_NS = 1_000_000
_SILENCES_LOOKED_AT = 3

# gloo's threads must wake for each operation.
_GLOO_LATENCY_NS = 25_000_000


class _Found(NamedTuple):
    """The operations of one backend, as columns."""

    rows: Ints
    issued_ns: Ints
    """When the host issued each one, which decides its step."""
    start_ns: Ints
    queued_ns: Ints
    blocked_ns: Ints
    described: list[tuple[Channel, int]]
    """Each one's channel and size in bytes."""


_NOTHING = _Found(NO_ROWS, NO_ROWS, NO_ROWS, NO_ROWS, NO_ROWS, [])


def find_comms(events: Events, rank: int, steps: Steps, work: Timeline) -> Comms | None:
    parts = [_nccl_operations(events, rank), _gloo_operations(events, work)]
    rows, issued_ns, start_ns, queued_ns, blocked_ns = map(
        np.concatenate, zip(parts[0][:5], parts[1][:5], strict=True)
    )
    if not len(rows):
        return None
    described = [pair for part in parts for pair in part.described]
    for at in _repeated(events, work, issued_ns, described):
        described[at] = replace(described[at][0], is_repeated=True), described[at][1]
    channels: dict[Channel, int] = {}
    channel = [channels.setdefault(found, len(channels)) for found, _ in described]
    comms = Comms(
        channels=list(channels),
        channel=np.array(channel),
        step=step_at(steps, issued_ns),
        start_ns=start_ns,
        duration_ns=events.end[rows] - start_ns,
        queued_ns=queued_ns,
        blocked_ns=blocked_ns,
        size_bytes=np.array([size for _, size in described]),
    )
    return comms.take(issued_ns.argsort(kind="stable"))


def _repeated(
    events: Events, work: Timeline, issued_ns: Ints, described: list[tuple[Channel, int]]
) -> Iterator[int]:
    """Yield the all-reduces of gradients that the next backward pass repeats, with no update."""
    passes = spans_of(work, Phase.BACKWARD).start
    updates = events.start[events.tagged(Tag.OPTIMIZER_STEP)].searchsorted(passes)
    if not len(updates) or (lengths(updates) > 0).all() or not updates.any():
        return
    by_pass: dict[int, list[int]] = defaultdict(list)
    numbers = (passes.searchsorted(issued_ns, side="right") - 1).tolist()
    for at in rows_where(events.gradient_hooks.covers(issued_ns)).tolist():
        if described[at][0].kind == "all_reduce":
            by_pass[numbers[at]].append(at)
    for (number, own), (later, following) in pairwise(sorted(by_pass.items())):
        is_alike = [described[at] for at in own] == [described[at] for at in following]
        if is_alike and updates[number] == updates[later]:
            yield from own


def blocked_spans(comms: Comms | None, *, on_gpu: bool) -> Spans:
    if comms is None or all(channel.on_gpu != on_gpu for channel in comms.channels):
        return NO_SPANS
    rows = np.array([channel.on_gpu == on_gpu for channel in comms.channels])[comms.channel]
    end = comms.end_ns[rows]
    return Spans.union(end - comms.blocked_ns[rows], end)


def _nccl_operations(events: Events, rank: int) -> _Found:
    rows = events.tagged(Tag.COMM_KERNEL)
    if not len(rows):
        return _NOTHING
    launch = events.launch[rows]
    issued_ns = events.launched_ns(rows)
    start, end = events.start[rows], events.end[rows]
    working = events.work_spans
    blocked_ns = _silence_before(start, end, working, working.end)
    # The work that waited for a long kernel can be recorded as starting just before its end.
    early_ns = (end - start) // 100
    nearly_ns = _silence_before(start, end - early_ns, working, working.end)
    blocked_ns = np.where(
        nearly_ns > np.maximum(blocked_ns, 10 * early_ns), nearly_ns + early_ns, blocked_ns
    )
    blocked_ns[_host_lags(events, end)] = -1
    # A CUDA graph's kernels share one launch, which says nothing of when each was ready.
    in_graph = events.shares_a_launch(rows)
    queued_ns = np.maximum(start - _ready(events, issued_ns), 0) * ~in_graph
    if len(launch) / 2 < np.count_nonzero(launch != ABSENT) < len(launch):
        # The few with no launch were issued before the trace began, and belong to no step of it.
        early = (launch == ABSENT) & (start < start[launch != ABSENT][0])
        issued_ns = np.where(early, events.start.min() - 1, issued_ns)
    return _Found(rows, issued_ns, start, queued_ns, blocked_ns, _described(events, rows, rank))


def _described(events: Events, kernels: Ints, rank: int) -> list[tuple[Channel, int]]:
    """Return each kernel's channel and size, from its arguments or from the calls around it."""
    trace = events.trace
    annotated = np.array(list(trace.comms), dtype=np.int64)
    calls = annotated[~is_any(trace.kind[annotated], Kind.KERNEL)]
    recorded = look_up(calls, trace.external_id, kernels)
    ranges = _enclosing(events, events.tagged(Tag.NCCL_RANGE), events.launch[kernels])
    groups = {group.name: group.ranks for group in trace.metadata.groups}

    def describe(
        kernel: int, label: int, inputs: int, args: CommArgs | None
    ) -> tuple[Channel, int]:
        names = [trace.names[name] for name in (label, kernel) if name != ABSENT]
        members = (args.group_ranks or groups.get(args.group or "")) if args else None
        if members is None and not (args and args.group) and len(groups) == 1:
            (members,) = groups.values()
        size = _recorded_bytes(args) if args else _input_bytes(trace.input_table, inputs)
        return _gpu_channel(rank, names, args, members), size

    in_range = ranges != ABSENT
    columns = (
        trace.name[kernels].tolist(),
        np.where(in_range, trace.name[ranges], ABSENT).tolist(),
        np.where(in_range, trace.inputs[ranges], ABSENT).tolist(),
        [
            trace.comms.get(row) or trace.comms.get(other)
            for row, other in zip(kernels.tolist(), recorded.tolist(), strict=True)
        ],
    )
    return list(map(cache(describe), *columns))


def _ready(events: Events, issued_ns: Ints) -> Ints:
    """Return when each collective could start: once the work launched before it has ended."""
    launched_ns = events.work_launched_ns
    order = launched_ns.argsort(kind="stable")
    done = np.maximum.accumulate(np.concatenate([[0], events.end[events.work[order]]]))
    ready: Ints = np.maximum(issued_ns, done[launched_ns[order].searchsorted(issued_ns)])
    return ready


def _host_lags(events: Events, times: Ints) -> Mask:
    """Return whether at each time the host was still preparing work, so nothing was blocked."""
    launched_ns = np.concatenate([events.work_launched_ns, NEVER])
    unlaunched = launched_ns[events.start[events.work].searchsorted(times)] > times
    phases = events.spans(events.tagged(Tag.DATA | Tag.OPTIMIZER))
    lags: Mask = unlaunched & (events.operator_spans.covers(times) | phases.covers(times))
    if not lags.any():
        return lags
    calls = np.concatenate([events.runtime, events.tagged(Tag.COMM_CALL | Tag.READS_DEVICE)])
    waiting = events.spans(calls)
    long_calls = events.spans(calls[events.trace.duration_ns[calls] > CLOCK_SLACK_NS])
    return lags & ~(waiting.covers(times) | long_calls.covers(times - CLOCK_SLACK_NS))


def _gpu_channel(
    rank: int, names: Sequence[str], args: CommArgs | None, members: tuple[int, ...] | None
) -> Channel:
    kinds = map(collective_of, [args.name, *names] if args else names)
    kind = next(filter(None, kinds), None) or _function_name(names[-1])
    group = args.group if args else None
    if kind in ("send", "recv"):
        peer = (args.dst if kind == "send" else args.src) if args else None
        if peer is None and members and (match := _PEER.search(names[0])):
            peer = members[int(match[1])] if int(match[1]) < len(members) else None
        if peer is None or peer < 0:
            members = None
        else:
            members = (rank, peer) if kind == "send" else (peer, rank)
    return Channel(kind=kind, group=group, members=members and group_of(members), on_gpu=True)


def _function_name(kernel: str) -> str:
    plain = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split("[(<]", plain, maxsplit=1)[0][:80]


def _enclosing(events: Events, ranges: Ints, calls: Ints) -> Ints:
    """Return the range in which each call was made, or ABSENT."""
    if not len(ranges):
        return np.full(len(calls), ABSENT)
    found = ranges[events.start[ranges].searchsorted(events.start[calls], side="right") - 1]
    inside = (events.start[found] <= events.start[calls]) & (
        events.start[calls] <= events.end[found]
    )
    return np.where(inside & (calls != ABSENT), found, ABSENT)


def _gloo_operations(events: Events, work: Timeline) -> _Found:
    trace, rows = events.trace, events.tagged(Tag.GLOO)
    if not len(rows):
        return _NOTHING
    busy, marks = _host_activity(events)
    described = []
    flows = zip(*(side.tolist() for side in _flows(events, rows, work)), strict=True)
    for row, (before, after) in zip(rows.tolist(), flows, strict=True):
        kind = collective_of(events.name(row)) or events.name(row).removeprefix("gloo:")
        flow = {"send": before, "recv": after}.get(kind, 0)
        size = _input_bytes(trace.input_table, int(trace.inputs[row]))
        # The range for a send or a receive lasts until `wait()`, however early the data came.
        is_in_order = kind not in ("send", "recv")
        channel = Channel(
            kind=kind, flow=flow, latency_ns=_GLOO_LATENCY_NS, is_in_order=is_in_order
        )
        described.append((channel, size))
    start_ns = _gloo_starts(events, rows)
    end_ns = events.end[rows]
    blocked_ns = _silence_before(start_ns, end_ns, busy, marks)
    elsewhere = trace.track[rows] != events.training_track
    late_ns = np.where(elsewhere, _silence_before_late_end(start_ns, end_ns, busy, marks), -1)
    blocked_ns = np.maximum(blocked_ns, late_ns)
    return _Found(rows, start_ns, start_ns, 0 * rows, blocked_ns, described)


def _gloo_starts(events: Events, rows: Ints) -> Ints:
    """Return when the rank made each call, which can be well before gloo's thread wakes."""
    calls = [row for row in events.tagged(Tag.COMM_CALL) if events.name(row).startswith("c10d::")]
    start = events.start[rows]
    return np.minimum(start, events.start[calls]) if len(calls) == len(rows) else start


def _host_activity(events: Events) -> tuple[Spans, Ints]:
    """Return when the training thread was certainly working, and the times of all its events.

    gloo's waits leave no event. They show as gaps between events, either outside operators or
    inside one that communicates or holds an annotation, as FSDP's hooks do.
    """
    rows = events.on_training_thread(events.host)
    rows = rows[~events.has(rows, Tag.GLOO | Tag.STEP)]
    calls = events.has(rows, Tag.COMM_CALL)
    may_wait = calls | is_any(events.trace.kind[rows], Kind.ANNOTATION)
    starts = np.sort(events.start[rows[may_wait]])
    holds_one = starts.searchsorted(events.end[rows]) > np.searchsorted(starts, events.start[rows])
    busy = events.spans(rows[~holds_one | events.has(rows, Tag.DATA)])
    return busy, in_order(events.start[rows], events.end[rows[~calls]])


def _silence_before_late_end(start: Ints, end: Ints, busy: Spans, marks: Ints) -> Ints:
    """Return the blocked time of each operation whose end was recorded late, or -1.

    gloo's thread wakes the rank and then records the end, which is late if the thread lost its core
    in between. So a long gap that ended just before an operation did was a wait for it.
    """
    long = rows_where(lengths(marks) >= _LONG_SILENCE_NS)
    long = long[~busy.covers(marks[long])]
    blocked = np.full(len(end), -1)
    for back in range(1, min(len(long), _SILENCES_LOOKED_AT) + 1):
        at = long[(marks[long].searchsorted(end) - back).clip(min=0)]
        since, until = np.maximum(marks[at], start), marks[at + 1]
        was_wait = (until <= end) & (
            until - since >= np.maximum(2 * (end - until), _LONG_SILENCE_NS)
        )
        blocked = np.where(was_wait, end - since, blocked)
    return blocked


def _flows(events: Events, rows: Ints, work: Timeline) -> tuple[Ints, Ints]:
    """Return the pass just before each operation and the one just after: 1 forward, -1 backward."""
    passes = rows_where(is_any(work.label, Phase.FORWARD, Phase.BACKWARD))
    flow = np.concatenate([[0], np.where(work.label[passes] == Phase.FORWARD, 1, -1), [0]])
    before = work.edges[passes].searchsorted(events.start[rows], side="right")
    after = np.searchsorted(work.edges[passes + 1], events.end[rows], side="right") + 1
    return flow[before], flow[after]


def _silence_before(start: Ints, end: Ints, busy: Spans, marks: Ints) -> Ints:
    """Return the idle time that leads up to each operation's end, or -1 if the rank was busy then.

    Earlier gaps are not counted, since the rank was not waiting for this operation in them.
    """
    since = np.maximum(start, latest_before(marks, end, start))
    return np.where(busy.covers(end - 1), -1, end - since)


def _element_bytes(dtype: str) -> int | None:
    return ELEMENT_BYTES.get(dtype.removeprefix("c10::").lower())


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
