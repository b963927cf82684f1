"""Adds up a trace's time and kept memory by operator, and its time by kernel."""

import re

import numpy as np

from orch_analysis.read.trace.model import ABSENT, Kind
from orch_analysis.reduce.digest import OperatorTime, Steps
from orch_analysis.reduce.events import Events, Tag
from orch_analysis.reduce.steps import step_at
from orch_analysis.schema.records import FORWARD_RANGE
from orch_analysis.spans import Ints, is_any, rows_where

MAX_NAME_CHARS = 300
_ATEN = re.compile("^aten::")


class CallTree:
    """Host operators, annotations and runtime calls, each with the one that encloses it."""

    def __init__(self, events: Events) -> None:
        self.events = events
        trace = events.trace
        rows = events.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME)
        # gloo's ranges overlap the thread's other work, and steps and orch's ranges are no work.
        rows = rows[~events.has(rows, Tag.GLOO | Tag.STEP)]
        if FORWARD_RANGE in trace.names:
            rows = rows[trace.name[rows] != trace.names.index(FORWARD_RANGE)]
        self.rows = rows
        """Each thread's are in order of start, with a caller before what it calls."""
        self.parent = np.full(len(trace), ABSENT)
        tracks = trace.track[rows]
        for track in rows_where(np.bincount(tracks)).tolist():
            own = rows[is_own := tracks == track]
            rows[is_own] = own = own[np.lexsort((-events.end[own], events.start[own]))]
            self.parent[own] = _parents(events, own)

    def self_ns(self) -> Ints:
        """Return each row's duration less that of its children."""
        events, is_child = self.events, self.parent != ABSENT
        parents = self.parent[is_child]
        inside_ns = events.end[parents]
        np.minimum(inside_ns, events.end[is_child], out=inside_ns)
        inside_ns -= events.start[is_child]
        own_ns = events.trace.duration_ns.copy()
        np.subtract.at(own_ns, parents, inside_ns)
        return np.maximum(own_ns, 0, out=own_ns)

    def launchers(self, gpu_rows: Ints) -> Ints:
        """Return the innermost operator around each piece of GPU work's launch, or ABSENT."""
        launch = self.events.launch[gpu_rows]
        found = np.where(launch != ABSENT, self.parent[launch], ABSENT)
        # A runtime call can wrap a driver call.
        wrapped = (found != ABSENT) & is_any(self.events.trace.kind[found], Kind.RUNTIME)
        return np.where(wrapped, self.parent[found], found)

    def innermost_at(self, times: Ints) -> Ints:
        """Return the latest call that is still open on a launching thread, or ABSENT."""
        events, latest = self.events, np.full(len(times), ABSENT)
        tracks = events.trace.track[self.rows]
        # Each thread apart: NCCL's watchdog makes short calls while the training thread is in one.
        for track in rows_where(events.launching_tracks).tolist():
            rows = self.rows[tracks == track]
            begun = events.start[rows].searchsorted(times, side="right")
            found = np.concatenate([[ABSENT], rows])[begun]
            while (ended := (found != ABSENT) & (events.end[found] <= times)).any():
                found[ended] = self.parent[found[ended]]
            is_later = (latest == ABSENT) | (events.start[found] > events.start[latest])
            latest = np.where((found != ABSENT) & is_later, found, latest)
        return latest

    def outermost_operators(self, rows: Ints) -> Ints:
        """Return the outermost `aten::` operator around each row, or else the row itself."""
        found, above = rows.copy(), self.parent[rows]
        while (live := rows_where(above != ABSENT)).size:
            called = live[self.events.named(above[live], _ATEN)]
            found[called] = above[called]
            above[live] = self.parent[above[live]]
        return found


def _parents(events: Events, rows: Ints) -> Ints:
    """Return the row that encloses each of one thread's rows, or ABSENT. They must be in order."""
    start = events.start[rows]
    end = np.maximum(events.end[rows], start + 1)
    # The parent is the nearest earlier event that is still open. Start from the previous
    # event, and while it has ended, jump to that one's own candidate.
    parent = np.arange(-1, len(rows) - 1)
    pending = rows_where(end[:-1] <= start[1:]) + 1
    while len(pending):
        parent[pending] = candidates = parent[parent[pending]]
        pending = pending[(candidates >= 0) & (end[candidates] <= start[pending])]
    return np.where(parent >= 0, rows[parent], ABSENT)


def top_operators(tree: CallTree, limit: int) -> list[OperatorTime]:
    return _by_name(tree.events, tree.rows, tree.self_ns()[tree.rows], limit)


def top_kernels(events: Events, limit: int) -> list[OperatorTime]:
    return _by_name(events, events.gpu, events.trace.duration_ns[events.gpu], limit)


def top_launchers(tree: CallTree, limit: int) -> dict[str, int]:
    events = tree.events
    launchers = tree.launchers(events.compute)
    known = launchers != ABSENT
    kernel_ns = events.trace.duration_ns[events.compute[known]]
    return {row.name: row.self_ns for row in _by_name(events, launchers[known], kernel_ns, limit)}


def top_holders(tree: CallTree, calls: Ints, time_ns: Ints, limit: int) -> dict[str, int]:
    """Return the time of these host calls, added up by the operator that made them."""
    known = rows_where(calls != ABSENT)
    if not len(known):
        return {}
    holders = tree.outermost_operators(calls[known])
    return {row.name: row.self_ns for row in _by_name(tree.events, holders, time_ns[known], limit)}


def top_keepers(tree: CallTree, steps: Steps, limit: int) -> dict[str, int]:
    """Return the bytes a step that each operator allocates and that the trace never frees.

    The last step is left out, since the next would free its tensors. So is an operator that keeps
    memory in only a few steps, as for a buffer that is made once.
    """
    memory, count = tree.events.trace.memory, len(steps.numbers) - 1
    if not len(memory.time_ns):
        return {}
    newest_first = memory.time_ns.argsort(kind="stable")[::-1]
    last = newest_first[np.unique(memory.address[newest_first], return_index=True)[1]]
    step = step_at(steps, memory.time_ns[last])
    is_kept = (memory.change_bytes[last] > 0) & (memory.address[last] != ABSENT)
    last, step = (values[is_kept & (step >= 0) & (step < count)] for values in (last, step))
    calls = tree.innermost_at(memory.time_ns[last])
    last, step, calls = (values[calls != ABSENT] for values in (last, step, calls))
    names = tree.events.trace.name[tree.outermost_operators(calls)]
    steady = [name for name in set(names.tolist()) if len(set(step[names == name])) > count / 2]
    if not steady:
        return {}
    rows = is_any(names, *steady)
    return top_holders(tree, calls[rows], memory.change_bytes[last[rows]] // max(count, 1), limit)


def _by_name(events: Events, rows: Ints, self_ns: Ints, limit: int) -> list[OperatorTime]:
    names = events.trace.name[rows]
    counts = np.bincount(names)
    totals, selves = np.bincount(names, events.trace.duration_ns[rows]), np.bincount(names, self_ns)
    used = rows_where(counts)
    table: dict[str, OperatorTime] = {}
    for name in used[(-selves[used]).argsort(kind="stable")[:limit]].tolist():
        text = events.trace.names[name][:MAX_NAME_CHARS]
        row = table.setdefault(text, OperatorTime(text, 0, 0, 0))
        row.count += int(counts[name])
        row.total_ns += int(totals[name])
        row.self_ns += int(selves[name])
    return list(table.values())
