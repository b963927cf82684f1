"""Labels every moment of the host's time with a phase, and adds up such timelines by step."""

from collections.abc import Sequence

import numpy as np

from orch_analysis.read.trace.model import ABSENT
from orch_analysis.reduce.digest import Part, Phase, Steps, Timeline
from orch_analysis.reduce.events import Events, Tag
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import (
    Ints,
    Spans,
    changes,
    distinct,
    in_order,
    is_any,
    latest_before,
    lengths,
)

Layer = tuple[int, Spans]
"""A label, such as a `Phase` or a `Part`, and the times that get it."""


def blank_timeline(events: Events) -> Timeline:
    """Return a timeline that spans the trace, and labels all of it as Python."""
    return Timeline(np.array([events.start.min(), events.end.max()]), np.array([int(Phase.PYTHON)]))


def paint(timeline: Timeline, layers: Sequence[Layer]) -> Timeline:
    """Return the timeline with every moment relabelled by the last layer that covers it, if any."""
    layers = [(own, spans) for own, spans in layers if len(spans.start)]
    if not layers:
        return timeline
    edges = distinct(timeline.edges, *(times for _, spans in layers for times in spans))
    edges = edges[(edges >= timeline.edges[0]) & (edges <= timeline.edges[-1])]
    label = label_at(timeline, edges[:-1])
    for own, spans in layers:
        label[spans.covers(edges[:-1])] = int(own)
    return joined(edges, label)


def joined(edges: Ints, label: Ints) -> Timeline:
    """Return a timeline in which neighbouring segments with the same label are merged."""
    is_new = changes(label)
    return Timeline(np.concatenate([edges[:-1][is_new], edges[-1:]]), label[is_new])


def label_at(timeline: Timeline, times: Ints) -> Ints:
    return timeline.label.take(timeline.edges.searchsorted(times, side="right") - 1, mode="clip")


def spans_of(timeline: Timeline, *labels: int) -> Spans:
    return Spans.of_segments(timeline.edges, is_any(timeline.label, *labels))


def time_by_step(
    timeline: Timeline, steps: Steps, labels: type[Phase | Part], within: Spans | None = None
) -> Ints:
    """Return a table of nanoseconds by step and label, of all time or only of that `within`."""
    edges = distinct(timeline.edges, steps.start_ns, steps.end_ns, *(within or ()))
    step, label = step_at(steps, edges[:-1]), label_at(timeline, edges[:-1])
    if within is not None:
        step[~within.covers(edges[:-1])] = -1
    table = np.zeros((len(steps.numbers), len(labels)), dtype=np.int64)
    np.add.at(table, (step, label), lengths(edges) * (step >= 0))
    return table


def covered_by_step(spans: Spans, steps: Steps) -> Ints:
    return spans.time_between(steps.start_ns, steps.end_ns)


def host_layers(events: Events, steps: Steps | None) -> list[Layer]:
    """Return the intervals of each phase on the host. Where layers overlap, the later one wins."""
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
    """Return the optimizer's intervals.

    An optimizer that takes a closure runs the whole step, so only the part after backward counts.
    """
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
        rows = np.concatenate([events.operators, launches[launches != ABSENT]])
        rows = events.on_training_thread(rows[~events.has(rows, Tag.COMM_CALL)])
    for spans in others:
        if len(spans.start):
            rows = rows[~spans.covers(events.start[rows])]
    return events.spans(rows)


def _differentiated(events: Events, backward: Spans) -> Ints:
    """Return the operators whose gradients were computed."""
    sequence = events.trace.sequence
    rows = events.operators
    rows = events.by_start(rows[sequence[rows] != ABSENT])
    in_backward = backward.covers(events.start[rows])
    wanted = sequence[rows[events.has(rows, Tag.BACKWARD)]]
    rows = events.on_training_thread(rows[~in_backward & np.isin(sequence[rows], wanted)])
    # Operators that make no graph node carry the next one's number, so only the last counts.
    return rows[np.append(sequence[rows][1:] != sequence[rows][:-1], True)] if len(rows) else rows


def _bridge(spans: Spans, breaks: Sequence[Ints]) -> Spans:
    """Close each gap in which no other phase begins, since it is the interpreter between calls."""
    if len(spans.start) < 2:
        return spans
    opens = changes(in_order(*breaks).searchsorted(spans.start, side="right"))
    return Spans(spans.start[opens], spans.end[np.concatenate([opens[1:], opens[:1]])])
