"""Accounts for the time of a rank that has a GPU, and ties the GPU's lane to the host's.

The GPU sets such a rank's pace. Its work belongs to the phase that launched it, and its idle time
to whatever the host was doing then.
"""

import re
from statistics import median
from typing import NamedTuple

import numpy as np

from orch_analysis.read.trace.model import ABSENT, Kind, MemoryEvents
from orch_analysis.reduce.digest import (
    DEVICE_PARTS,
    KERNELS_OF,
    Comms,
    Device,
    Lane,
    Part,
    Steps,
    Timeline,
    Wait,
)
from orch_analysis.reduce.events import ALLOCATES, CLOCK_SLACK_NS, Events, Tag
from orch_analysis.reduce.interruptions import interruptions
from orch_analysis.reduce.phases import Layer, joined, label_at
from orch_analysis.schema.summary import GpuIdle, GpuTime
from orch_analysis.spans import (
    NEVER,
    NO_ROWS,
    Ints,
    Spans,
    changes,
    distinct,
    in_order,
    is_any,
    latest_before,
    lengths,
    rows_where,
)

_SYNCHRONISES = re.compile(r"Synchronize|Memcpy")
_FREES = re.compile(r"Free")
# A call that usually returns in microseconds and took this long was waiting for room in the queue.
_SLOW_CALL_NS = 50_000
_LONG_SILENCE_NS = 500_000
# The replay needs few of a step's launches: they are thinned to about this many groups.
_LAUNCH_GROUPS_PER_STEP = 8


def gpu_time(events: Events) -> GpuTime | None:
    if not len(events.gpu):
        return None
    span_ns = int(events.end[events.gpu].max() - events.start[events.gpu[0]])
    compute, comm = events.compute_spans, events.spans(events.tagged(Tag.COMM_KERNEL))
    busy_ns, compute_ns, comm_ns = events.gpu_spans.total_ns, compute.total_ns, comm.total_ns
    overlap_pct = 100 * compute.overlap_ns(comm) / comm_ns if comm_ns else None
    return GpuTime(
        span_us=span_ns / 1e3,
        idle_us=(span_ns - busy_ns) / 1e3,
        compute_us=compute_ns / 1e3,
        non_compute_us=(busy_ns - compute_ns) / 1e3,
        overlap_pct=None if overlap_pct is None else round(overlap_pct, 2),
    )


def gpu_idle(events: Events) -> GpuIdle | None:
    """Return why the GPU was idle. A gap is the host's until the next launch call has returned."""
    if not len(events.gpu):
        return None
    following = events.gpu[1:]
    idle_from = np.maximum.accumulate(events.end[events.gpu])[:-1]
    gap = np.maximum(events.start[following] - idle_from, 0)
    launch = events.launch[following]
    known = launch != ABSENT
    host_bound_ns = int(np.minimum(np.maximum(events.end[launch] - idle_from, 0), gap)[known].sum())
    return GpuIdle(
        host_bound_us=host_bound_ns / 1e3,
        queued_us=(int(gap[known].sum()) - host_bound_ns) / 1e3,
        unknown_us=int(gap[~known].sum()) / 1e3,
    )


def idle_after_ns(events: Events, times: Ints) -> Ints:
    """Return for how long after each time the GPU starts no compute kernel."""
    starts = events.start[events.compute]
    if not len(starts):
        return 0 * times
    following = starts.take(starts.searchsorted(times), mode="clip")
    idle: Ints = np.maximum(following - times, 0)
    return idle


def peak_memory_bytes(memory: MemoryEvents) -> int | None:
    """Return the most that torch had allocated on a GPU, or on the host if it used no GPU."""
    if not len(memory.time_ns):
        return None
    on_gpu = memory.device_type != 0
    allocated = memory.allocated_bytes[on_gpu] if on_gpu.any() else memory.allocated_bytes
    allocated = allocated[allocated != ABSENT]
    return int(allocated.max()) if len(allocated) else None


class HostWaits(NamedTuple):
    """The times for which the host waited for the GPU."""

    rows: Ints
    """The call in which each wait happened, or ABSENT."""
    since_ns: Ints
    until_ns: Ints
    why: Ints

    @property
    def layer(self) -> Layer:
        return Part.DEVICE_WAIT, Spans.union(self.since_ns, self.until_ns)


_NO_WAITS = HostWaits(NO_ROWS, NO_ROWS, NO_ROWS, NO_ROWS)


def silences(events: Events) -> Spans:
    """Return the silences: long gaps between the host's events, outside loading and compiling."""
    seen = is_any(events.trace.kind, Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME)
    seen &= events.launching_tracks[events.trace.track]
    marks = in_order(events.start[seen], events.end[seen])
    long = rows_where(lengths(marks) >= _LONG_SILENCE_NS)
    long = long[~events.spans(events.tagged(Tag.DATA | Tag.COMPILE)).covers(marks[long])]
    return Spans(marks[long], marks[long + 1])


def host_waits(events: Events, silent: Spans) -> HostWaits:
    found = _in_calls(events), _in_silences(events, silent)
    rows, since, until, why = map(np.concatenate, zip(*found, strict=True))
    waited = rows_where(until > since)
    waited = waited[until[waited].argsort(kind="stable")]
    waited = waited[changes(until[waited])]
    return HostWaits(rows[waited], since[waited], until[waited], why[waited])


def _in_calls(events: Events) -> HostWaits:
    """Return the waits in runtime calls. Each lasts until the last GPU work that ended in it."""
    calls = events.launching_calls
    synchronises, allocates = events.named(calls, _SYNCHRONISES), events.named(calls, ALLOCATES)
    may_wait = synchronises | (events.trace.duration_ns[calls] >= _SLOW_CALL_NS)
    may_wait[allocates] = events.named(calls[allocates], _FREES)
    if not len(rows := calls[may_wait]):
        return _NO_WAITS
    why = np.where(synchronises, Wait.SYNCHRONIZATION, Wait.OTHER)
    why[allocates] = Wait.ALLOCATOR
    start, end = events.start[rows], events.end[rows]
    slack_ns = np.where(end - start >= _LONG_SILENCE_NS, CLOCK_SLACK_NS, 1)
    until = latest_before(np.sort(events.end[events.gpu]), end + slack_ns, start)
    # A stream can wait for another rank's signal, with no kernel to show it.
    outlasts = np.isin(rows, events.synchronisations) & (end - until >= _LONG_SILENCE_NS)
    return HostWaits(rows, start, np.where(outlasts, end, until), why[may_wait])


def _in_silences(events: Events, silent: Spans) -> HostWaits:
    """Return the waits with no call on record: long silences that end just after the GPU's work.

    Under TORCH_NCCL_BLOCKING_WAIT the host sleeps in no CUDA call, and some traces omit them.
    """
    since, end = silent
    if not len(since):
        return _NO_WAITS
    until = latest_before(events.gpu_spans.end, end + 1, since)
    # The GPU is not idle if work that was launched before the silence begins after it.
    upcoming = np.concatenate([events.launched_ns(events.gpu), NEVER])
    is_idle = upcoming[events.start[events.gpu].searchsorted(until)] >= since
    reads = events.tagged(Tag.READS_DEVICE)
    rows = np.concatenate([[ABSENT], reads])[events.start[reads].searchsorted(since, side="right")]
    rows[events.end[rows] < until] = ABSENT
    # Any other operator is taken to be working, unless it resumed just as a collective ended.
    may_wait = (rows != ABSENT) | ~events.operator_spans.covers(since)
    until = np.where(may_wait & is_idle & (until - since >= 4 * (end - until)), until, since)
    collectives = in_order(events.end[events.tagged(Tag.COMM_KERNEL)])
    released = latest_before(collectives, end + CLOCK_SLACK_NS, since)
    until = np.maximum(until, np.where(released - since >= 10 * (end - released), released, since))
    why = np.where(rows == ABSENT, int(Wait.OTHER), int(Wait.SYNCHRONIZATION))
    return HostWaits(rows, since, until, why)


def gpu_timelines(
    events: Events, steps: Steps, work: Timeline, phases: Timeline, parts: Timeline, blocked: Spans
) -> tuple[Timeline, Timeline]:
    """Return the GPU's timeline by `Phase` and by `Part`.

    `phases` and `parts` are the host's. `work` is `phases` without the pauses and waits, which
    launch nothing, and `blocked` is when the GPU stood still for other ranks.
    """
    if not len(events.work):
        return phases, parts
    held_from, reach = _held(events)
    copying = events.spans(events.bus_copies)
    start = events.start[events.work]
    gaps = events.gpu_gaps(CLOCK_SLACK_NS)
    interrupted = interruptions(events, steps)
    edges = distinct(
        phases.edges, parts.edges, held_from, start, reach, *blocked, *copying, *gaps, *interrupted
    )
    times = edges[:-1]
    at = held_from.searchsorted(times, side="right") - 1
    held = (at >= 0) & (times < reach[at])
    phase = label_at(phases, times)
    phase[held] = _launched_in(events, work)[at[held]]
    part = label_at(parts, times)
    # A host that waits while the main streams are empty waits for work on another stream.
    busy = held | is_any(part, Part.DEVICE_WAIT)
    # The driver holds queued work back while it maps and unmaps memory.
    if len(events.allocator_calls):
        busy &= (part != Part.ALLOCATOR) | events.work_spans.covers(times)
    part[busy] = np.array(KERNELS_OF)[phase[busy]]
    if len(copying.start):
        part[busy & copying.covers(times) & ~events.compute_spans.covers(times)] = Part.COPY
    part[busy & gaps.covers(times)] = Part.QUEUED
    part[busy & interrupted.covers(times)] = Part.INTERRUPTED
    stands_still = blocked.covers(times)
    phase[stands_still] = part[stands_still] = Part.COMMUNICATION
    return joined(edges, phase), joined(edges, part)


def _held(events: Events) -> tuple[Ints, Ints]:
    """Return from when each piece of work held the GPU, and when it and all before it had ended.

    A gap before work that is already queued is not the host's doing, so the work holds that too.
    """
    rows = events.work
    reach, queued_ns = np.maximum.accumulate(events.end[rows]), _queued_ns(events, rows)
    queued_ns[1:] = np.maximum(queued_ns[1:], reach[:-1])
    return np.minimum(events.start[rows], queued_ns), reach


def _launched_in(events: Events, work: Timeline) -> Ints:
    """Return the phase that launched each piece of work."""
    phase = label_at(work, events.work_launched_ns)
    has_launch = events.launch[events.work] != ABSENT
    # With no launch in the trace, a kernel's neighbour is a better guide than the host.
    known = np.maximum.accumulate(np.where(has_launch, np.arange(len(phase)), -1))
    return np.where(known >= 0, phase[known], phase)


def _queued_ns(events: Events, rows: Ints) -> Ints:
    """Return when each row's launch call returned. One that loads a kernel's code can take long."""
    launch, start = events.launch[rows], events.start[rows]
    return np.where(launch != ABSENT, np.minimum(events.end[launch], start), start)


def device_lane(
    events: Events, parts: Timeline, steps: Steps, waits: HostWaits, comms: Comms | None
) -> Device:
    """Return the GPU's lane from its timeline `parts`, with only the detail that a replay needs."""
    working = is_any(parts.label, *DEVICE_PARTS)
    latest = np.maximum.accumulate(np.where(working, np.arange(len(working)), 0))
    kinds = joined(parts.edges, np.where(working, parts.label, int(Part.OTHER_KERNELS))[latest])
    meetings = [comms.start_ns - comms.queued_ns, comms.start_ns, comms.end_ns] if comms else []
    marks = in_order(steps.start_ns, steps.end_ns, waits.until_ns, *meetings)
    launch_ns, launched_ns = _key_launches(events, steps, marks)
    edges = distinct(kinds.edges, marks, launched_ns)
    work_ns = lengths(Spans.of_segments(parts.edges, working).time_before(edges))
    return Device(
        lane=Lane(edges, label_at(kinds, edges[:-1]), work_ns),
        launch_ns=launch_ns,
        launched_ns=launched_ns,
        wait_ns=waits.until_ns,
        wait=waits.why,
    )


def _key_launches(events: Events, steps: Steps, marks: Ints) -> tuple[Ints, Ints]:
    """Return the start and effect of enough launches for a replay to reproduce the GPU's idle time.

    Between two marks those are the first, which bounds how early the GPU can begin, and the last
    that the GPU was idle for, which bounds how early it can end. Collectives are all kept.
    """
    rows = events.work
    idle_from = np.maximum.accumulate(np.concatenate([[0], events.end[rows]]))[:-1]
    known = events.launch[rows] != ABSENT
    launch_ns, start_ns = _queued_ns(events, rows[known]), events.start[rows[known]]
    launched_ns = np.minimum(np.maximum(launch_ns, idle_from[known]), start_ns)
    group_ns = max(
        int(median((steps.end_ns - steps.start_ns).tolist())) // _LAUNCH_GROUPS_PER_STEP, 1
    )
    group = marks.searchsorted(start_ns, side="right")
    group += (launch_ns - steps.start_ns[0]) // group_ns
    kept = changes(group)
    awaited = rows_where(launch_ns == launched_ns)
    kept[awaited[lengths(np.concatenate([group[awaited], group[-1:] + 1])) != 0]] = True
    collectives = events.tagged(Tag.COMM_KERNEL)
    collectives = collectives[events.launch[collectives] != ABSENT]
    return (
        np.concatenate([launch_ns[kept], events.launched_ns(collectives)]),
        np.concatenate([launched_ns[kept], events.start[collectives]]),
    )
