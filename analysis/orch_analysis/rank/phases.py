"""Gives every moment of a rank one phase: first on the host, then on the GPU that it feeds."""

from collections.abc import Sequence

import numpy as np

from orch_analysis.rank.digest import Phase, Steps, Timeline
from orch_analysis.rank.events import Events, Tag
from orch_analysis.rank.steps import step_at
from orch_analysis.spans import Ints, Spans, distinct, latest_before
from orch_analysis.trace.model import ABSENT

Layer = tuple[Phase, Spans]


def host_layers(events: Events, steps: Steps | None) -> list[Layer]:
    """What the host was doing. Where layers overlap, the later one holds."""
    data = events.spans(events.on_training_thread(events.tagged(Tag.DATA)))
    backward = events.spans(events.tagged(Tag.BACKWARD))
    optimizer = _optimizer(events, backward)
    forward = _forward(events, backward, [data, backward, optimizer])
    breaks = [data.start, optimizer.start, *([steps.start_ns] if steps else [])]
    return [
        (Phase.OPTIMIZER, optimizer),
        (Phase.FORWARD, _bridge(forward, [*breaks, backward.start])),
        (Phase.BACKWARD, _bridge(backward, [*breaks, forward.start])),
        (Phase.DATA_LOADING, data),
    ]


def _optimizer(events: Events, backward: Spans) -> Spans:
    """An optimizer that takes a closure runs the whole step: its own part follows the backward."""
    rows = events.on_training_thread(events.tagged(Tag.OPTIMIZER))
    start, end = events.start[rows], events.end[rows]
    return Spans.union(np.maximum(start, latest_before(backward.end, end, start)), end)


def _forward(events: Events, backward: Spans, others: Sequence[Spans]) -> Spans:
    rows = events.on_training_thread(events.tagged(Tag.FORWARD))
    if len(backward.start):
        rows = np.append(rows, _differentiated(events, backward))
    elif not len(rows):
        # Without a backward pass, whatever the model runs is forward.
        launches = events.launch[events.compute]
        rows = events.on_training_thread(np.append(events.operators, launches[launches != ABSENT]))
        rows = rows[~events.has(rows, Tag.COMM_CALL)]
    for spans in others:
        rows = rows[~spans.covers(events.start[rows])]
    return events.spans(rows)


def _differentiated(events: Events, backward: Spans) -> Ints:
    """The operators whose gradients were computed."""
    sequence = events.trace.sequence
    rows = events.by_start(events.operators[sequence[events.operators] != ABSENT])
    in_backward = backward.covers(events.start[rows])
    wanted = sequence[rows[events.has(rows, Tag.BACKWARD)]]
    rows = events.on_training_thread(rows[~in_backward & np.isin(sequence[rows], wanted)])
    # Operators that make no graph node carry the next one's number, so only the last counts.
    return rows[np.append(sequence[rows][1:] != sequence[rows][:-1], True)] if len(rows) else rows


def _bridge(spans: Spans, breaks: Sequence[Ints]) -> Spans:
    """Closes each gap in which nothing else begins: it is the interpreter between two calls."""
    marks = np.sort(np.concatenate(breaks))
    before = np.searchsorted(marks, spans.start, side="right")
    end = spans.end.copy()
    end[:-1] = np.where(before[1:] == before[:-1], spans.start[1:], end[:-1])
    return Spans.union(spans.start, end)


def paint(layers: Sequence[Layer], start_ns: int, end_ns: int) -> Timeline:
    points = [times for _, spans in layers for times in spans]
    edges = distinct(np.clip(np.concatenate([[start_ns, end_ns], *points]), start_ns, end_ns))
    phase = np.full(len(edges) - 1, int(Phase.PYTHON))
    for label, spans in layers:
        phase[spans.covers(edges[:-1])] = label
    return _joined(edges, phase)


def _joined(edges: Ints, phase: Ints) -> Timeline:
    changes = np.flatnonzero(np.diff(phase, prepend=-1))
    return Timeline(np.append(edges[changes], edges[-1]), phase[changes])


def phase_at(timeline: Timeline, times: Ints) -> Ints:
    at = np.searchsorted(timeline.edges, times, side="right") - 1
    return timeline.phase[np.clip(at, 0, len(timeline.phase) - 1)]


def device_timeline(events: Events, work: Timeline, host: Timeline, blocked: Spans) -> Timeline:
    """GPU work belongs to the phase that launched it, and idle time to what the host was doing.

    `work` is the host's timeline without its pauses and waits, which launch nothing.
    """
    rows = events.work
    if not len(rows):
        return host
    start, end, launch = events.start[rows], events.end[rows], events.launch[rows]
    launched_ns = events.launched_ns(rows)
    phase = phase_at(work, launched_ns)
    # With no launch in the trace, a kernel's neighbour is a better guide than the host.
    known = np.maximum.accumulate(np.where(launch != ABSENT, np.arange(len(rows)), -1))
    phase = np.where(known >= 0, phase[known], phase)
    # A gap before work that is already queued is not the host's doing.
    reach = np.maximum.accumulate(end)
    held_from = np.minimum(start, np.maximum(launched_ns, np.append(launched_ns[0], reach[:-1])))

    edges = distinct(np.concatenate([host.edges, held_from, reach, *blocked]))
    at = np.searchsorted(held_from, edges[:-1], side="right") - 1
    held = (at >= 0) & (edges[:-1] < reach[at])
    painted = np.where(held, phase[at], phase_at(host, edges[:-1]))
    painted[blocked.covers(edges[:-1])] = Phase.COMMUNICATION
    return _joined(edges, painted)


def cut(timeline: Timeline, steps: Steps) -> tuple[Ints, Ints, Ints]:
    """The timeline split at step boundaries: edges, then each stretch's step index and phase."""
    edges = distinct(np.concatenate([timeline.edges, steps.start_ns, steps.end_ns]))
    return edges, step_at(steps, edges[:-1]), phase_at(timeline, edges[:-1])


def time_by_phase(timeline: Timeline, steps: Steps, within: Spans | None = None) -> Ints:
    """By step and phase; with `within`, only the time that it covers."""
    edges, step, phase = cut(timeline, steps)
    lengths = np.diff(edges if within is None else within.time_before(edges))
    table = np.zeros((len(steps.numbers), len(Phase)), dtype=np.int64)
    np.add.at(table, (step[step >= 0], phase[step >= 0]), lengths[step >= 0])
    return table
