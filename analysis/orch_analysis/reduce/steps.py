"""Finds where a rank's steps begin and end."""

from itertools import pairwise
from statistics import median

import numpy as np
from msgspec.structs import replace

from orch_analysis.read.trace.model import ABSENT, Kind
from orch_analysis.reduce.digest import Steps, StepSource
from orch_analysis.reduce.events import CLOCK_SLACK_NS, Events, Tag
from orch_analysis.schema.records import AgentRecord, step_spans
from orch_analysis.spans import Ints, distinct, is_any

MAX_STEPS = 2000
MIN_REPEATS = 4
_MARKERS_TRIED = 50


def marked_steps(events: Events) -> Steps | None:
    """Return the steps that `ProfilerStep#N` ranges mark. Each lasts until the next one begins."""
    rows = _whole_step_ranges(events)
    by_number = {int(events.name(row).rpartition("#")[2]): row for row in rows.tolist()}
    if not by_number:
        return None
    rows = events.by_start(np.array(list(by_number.values())))
    number_of = {row: number for number, row in by_number.items()}
    numbers = [number_of[row] for row in rows.tolist()]
    start, end = events.start[rows], events.end[rows]
    consecutive = np.array([b == a + 1 for a, b in pairwise(numbers)], dtype=bool)
    end[:-1] = np.where(consecutive, start[1:], np.minimum(end[:-1], start[1:]))
    # Stopping a profiler just after `prof.step()` leaves the stub of one more step.
    is_stub = len(rows) > 1 and end[-1] - start[-1] < median((end - start)[:-1].tolist()) / 2
    if is_stub and not (events.start[events.operators] >= start[-1]).any():
        numbers, start, end = numbers[:-1], start[:-1], end[:-1]
    return Steps(numbers=numbers, start_ns=start, end_ns=end)


def has_no_whole_step(events: Events) -> bool:
    """Return whether orch's agent had to cut the trace short within its first step."""
    return bool(len(events.tagged(Tag.CUT))) and not len(_whole_step_ranges(events))


def _whole_step_ranges(events: Events) -> Ints:
    rows, cuts = events.on_training_thread(events.tagged(Tag.STEP)), events.tagged(Tag.CUT)
    return rows[events.end[rows] <= events.start[cuts[0]]] if len(cuts) else rows


def inferred_steps(events: Events) -> Steps | None:
    """Return steps that run from one optimizer update to the next, numbered from 1."""
    updates = events.on_training_thread(events.tagged(Tag.OPTIMIZER_STEP))
    if not len(updates):
        return None
    last = updates[events.end[updates].argmax()]
    ends = events.spans(updates[events.trace.name[updates] == events.trace.name[last]]).end
    if len(ends) < 2:
        return None
    return _between(ends, "optimizer")


def repeated_steps(events: Events) -> Steps | None:
    """Return steps that run between occurrences of the rarest event that repeats throughout.

    A collective is best, since it recurs alike on every rank; then a kernel; then an operator.
    """
    rows = events.gpu if len(events.gpu) else events.by_start(events.host)
    if not len(rows):
        return None
    times_ns = events.launched_ns(rows) if len(events.gpu) else events.start[rows]
    names, span_ns = events.trace.name[rows], np.ptp(times_ns)
    counts = np.bincount(names)
    communicates = np.bincount(names, events.has(rows, Tag.COMM_KERNEL | Tag.GLOO)) > 0
    repeating = np.flatnonzero(counts >= MIN_REPEATS).tolist()
    repeating.sort(key=lambda n: (counts[n], not communicates[n], events.trace.names[n]))
    for name in repeating[:_MARKERS_TRIED]:
        marks = distinct(times_ns[names == name])
        if len(marks) >= MIN_REPEATS and np.median(np.diff(marks)) * len(marks) >= span_ns * 0.75:
            # Cut just after the launch, so that the marker ends a step on both host and GPU.
            return _between(marks + 1, "repeats")
    return None


def whole_trace(events: Events) -> Steps | None:
    """Return one step that spans all the work, for a trace in which nothing repeats."""
    rows = np.append(events.host, events.gpu)
    if not len(rows):
        return None
    return _between(np.array([events.start[rows].min(), events.end[rows].max()]), "whole")


def _between(marks_ns: Ints, source: StepSource) -> Steps:
    numbers = list(range(1, len(marks_ns)))
    return Steps(numbers=numbers, start_ns=marks_ns[:-1], end_ns=marks_ns[1:], source=source)


def boundary_steps(agent: AgentRecord) -> Steps | None:
    """Return the window's steps as the agent timed them, for a session without a trace."""
    window = range(agent.first_step or 0, agent.end_step or 0)
    spans = [span for span in step_spans(agent.boundaries) if span.step in window]
    if not spans:
        return None
    numbers, start_ns, end_ns = np.array(spans).T
    return Steps(numbers=numbers.tolist(), start_ns=start_ns, end_ns=end_ns)


def first_steps(steps: Steps, count: int) -> Steps:
    return replace(
        steps,
        numbers=steps.numbers[:count],
        start_ns=steps.start_ns[:count],
        end_ns=steps.end_ns[:count],
    )


def step_at(steps: Steps, times: Ints) -> Ints:
    """Return the index of the step that holds each time, or -1."""
    at = steps.start_ns.searchsorted(times, side="right") - 1
    return np.where((at >= 0) & (times < steps.end_ns[at]), at, -1)


def device_steps(events: Events, host: Steps) -> Steps:
    """Return the steps on the GPU, where each ends when the work that it launched does."""
    rows = events.gpu[events.launch[events.gpu] != ABSENT]
    step = step_at(host, events.start[events.launch[rows]])
    rows, step = rows[step >= 0], step[step >= 0]
    if not len(rows):
        return host
    end = host.end_ns.copy()
    np.maximum.at(end, step, events.end[rows])
    end = np.maximum.accumulate(end)
    start = host.start_ns.copy()
    start[1:] = np.maximum(start[1:], end[:-1])
    # Work from before the trace may still be draining: it is in no step.
    is_kernel = is_any(events.trace.kind[rows], Kind.KERNEL)
    if len(kernels := rows[is_kernel & ~events.has(rows, Tag.COMM_KERNEL)]):
        start[0] += max(events.start[kernels[0]] - events.end[events.launch[kernels[0]]], 0)
    # The step may begin by reading a result of that work.
    if not events.has(first := events.gpu[:1], Tag.COMM_KERNEL)[0] and first[0] == rows[0]:
        waited_ns = events.start[first[0]] - events.start[events.launch[first[0]]] - CLOCK_SLACK_NS
        start[0] = max(start[0], host.start_ns[0] + waited_ns)
    # On another stream, the step's own work can overtake it.
    unlaunched = events.compute[events.launch[events.compute] == ABSENT]
    if len(unlaunched) and (drained_ns := events.end[unlaunched].max()) < (start[0] + end[0]) / 2:
        start[0] = max(start[0], drained_ns)
    start[0] = min(start[0], end[0])
    return replace(host, start_ns=start, end_ns=end)
