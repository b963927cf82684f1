"""Runs the recorded steps again with some time taken out, to see what the job would gain.

A rank is its own work, plus the points at which it starts an operation and needs its result. An
operation ends as long after its last member arrives as it really did. So time that overlap hid, or
that a second bottleneck would take over, is not counted as saved.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from orch_analysis.across.operations import UNMATCHED, last_arrivals
from orch_analysis.rank.digest import Phase
from orch_analysis.rank.phases import cut
from orch_analysis.spans import Floats, Ints
from orch_analysis.verdict.comparison import WORK, Comparison, total

# A larger job replays fewer steps, and always at least one.
MAX_OPERATIONS = 100_000
_BACK_TO_BACK_NS = 50_000
_BRISK_QUANTILE = 0.15
_NONE = -1
_ISSUE, _END, _BLOCK = range(3)


class _Script(NamedTuple):
    """One rank's stretches of time, and its events in order."""

    edges: Ints
    column: Ints
    phase: Ints
    event_ns: Ints
    operations: list[int]
    happenings: list[int]


class Replay:
    def __init__(self, view: Comparison) -> None:
        self._view = view
        self._count = _replayable_steps(view)
        table = view.job.operations
        wanted = np.isin(table.step, view.steps[: self._count])
        self._rows = np.flatnonzero(wanted & np.isin(table.rank, view.ranks(view.everyone)))
        self.is_exact = bool(self._count) and (not len(self._rows) or view.job.is_matched())
        """False where ranks' waits for each other are unknown: the busiest then sets the pace."""
        if self.is_exact:
            self._link()
            self._scripts = [self._script(position) for position in view.everyone]
            starts = [0.0] * len(self._scripts)
            lap = self._lap(np.ones_like(view.time), self._transfer_ns, starts)
            self.is_exact = lap is not None

    def step_ms(self, removed: Floats, *, brisk: bool = False) -> float:
        """The job's step time with `removed` taken out, by rank, step and phase.

        With `brisk`, transfers that run on the host's cores are as quick as in their better steps.
        """
        time = self._view.time
        left = np.maximum(time - removed, 0)
        if not self.is_exact:
            return float(total(left, WORK).max(axis=0).mean())
        scale = np.divide(left, time, out=np.ones_like(time), where=time > 0)
        transfer_ns = self._brisk_transfer_ns() if brisk else self._transfer_ns
        # The first lap only settles the ranks into their steady lags behind each other.
        settled = self._lap(scale, transfer_ns, [0.0] * len(self._scripts)) or []
        finished = self._lap(scale, transfer_ns, settled) or []
        return float(np.max(np.subtract(finished, settled))) / self._count / 1e6

    def _link(self) -> None:
        """For each operation: what it waited for, and how long it took from then."""
        table, rows = self._view.job.operations, self._rows
        start, end, match = table.start_ns[rows], table.end_ns[rows], table.match[rows]
        match = np.where(match == UNMATCHED, len(table.match) + np.arange(len(rows)), match)
        _, match, sizes = np.unique(match, return_inverse=True, return_counts=True)
        latest = np.zeros(len(sizes), dtype=np.int64)
        np.maximum.at(latest, match, start)
        # A broadcast can end before its last member arrives, and so did not wait for it.
        awaits_all = start[last_arrivals(match, start, end)] == latest[match]
        since = np.where(awaits_all, latest[match], start)
        # gloo's range for a send or a receive lasts until `wait()`, however early the data came.
        on_host_p2p = table.where([c.is_p2p and not c.on_gpu for c in table.channels])[rows]
        since = np.where(on_host_p2p, np.maximum(since, end - table.blocked_ns[rows]), since)
        previous = np.where(on_host_p2p, _NONE, self._previous_in_group(end))
        since = np.where(previous != _NONE, np.maximum(since, end[previous]), since)
        # One that started as its predecessor ended could have started as soon as it was ready.
        in_queue = (previous != _NONE) & (start - end[previous] < _BACK_TO_BACK_NS)
        self._issue_ns = start - table.queued_ns[rows] * in_queue
        self._match, self._sizes = match.tolist(), sizes.tolist()
        self._awaits_all, self._previous = awaits_all.tolist(), previous.tolist()
        self._transfer_ns: list[float] = (end - since).clip(min=0).tolist()

    def _brisk_transfer_ns(self) -> list[float]:
        """Each is held against those that its rank issued at the same place in other steps."""
        table, rows = self._view.job.operations, self._rows
        on_host = table.where([not channel.on_gpu for channel in table.channels])[rows]
        issued: Counter[tuple[int, int]] = Counter()
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in np.flatnonzero(on_host).tolist():
            rank, step = table.rank[rows[index]], table.step[rows[index]]
            alike[rank, issued[rank, step]].append(index)
            issued[rank, step] += 1
        transfer_ns = np.array(self._transfer_ns, dtype=float)
        for indices in alike.values():
            own_ns = transfer_ns[indices]
            transfer_ns[indices] = own_ns.clip(max=np.quantile(own_ns, _BRISK_QUANTILE))
        brisk_ns: list[float] = transfer_ns.tolist()
        return brisk_ns

    def _previous_in_group(self, end: Ints) -> Ints:
        """A group's operations share its links, so each queues behind the one before."""
        table, rows = self._view.job.operations, self._rows
        lanes: dict[tuple[object, ...], int] = {}
        keys = [(c.group, c.members, c.on_gpu, c.is_p2p) for c in table.channels]
        lane = np.array([lanes.setdefault(key, len(lanes)) for key in keys], dtype=np.int64)
        lane, rank = lane[table.channel[rows]], table.rank[rows]
        order = np.lexsort((end, lane, rank))
        follows = (np.diff(lane[order]) == 0) & (np.diff(rank[order]) == 0)
        previous = np.full(len(rows), _NONE)
        previous[order[1:][follows]] = order[:-1][follows]
        return previous

    def _script(self, position: int) -> _Script:
        view, table = self._view, self._view.job.operations
        digest = view.digests[position]
        assert digest.timeline and digest.steps
        edges, row, phase = cut(digest.timeline, digest.steps)
        columns = np.full(len(digest.steps.numbers) + 1, _NONE)
        columns[view.rows[position, : self._count]] = np.arange(self._count)

        span = table.rows_of(digest.rank)
        own = np.arange(*np.searchsorted(self._rows, [span.start, span.stop]))
        rows = self._rows[own]
        times = np.append(self._issue_ns[own], table.end_ns[rows])
        times += table.offset_ns.get(digest.rank, 0)
        blocked = table.blocked_ns[rows]
        order = np.argsort(times, kind="stable")
        what = np.append(np.full(len(own), _ISSUE), np.where(blocked >= 0, _BLOCK, _END))
        operations = np.tile(own, 2)[order].tolist()
        return _Script(edges, columns[row], phase, times[order], operations, what[order].tolist())

    def _work(self, position: int, scale: Floats) -> list[float]:
        """The rank's own work before each of its events, and after the last."""
        script = self._scripts[position]
        counted = (script.column != _NONE) & (script.phase != Phase.COMMUNICATION)
        lengths = np.diff(script.edges) * scale[position, script.column, script.phase] * counted
        done = np.append(0, np.cumsum(lengths))
        origin = script.edges[0]
        at_events = np.interp(script.event_ns - origin, script.edges - origin, done)
        work: list[float] = np.diff(at_events, prepend=0, append=done[-1]).tolist()
        return work

    def _lap(
        self, scale: Floats, transfer_ns: list[float], starts: list[float]
    ) -> list[float] | None:
        """When each rank finishes, or None if the matches contradict each other."""
        work = [self._work(position, scale) for position in range(len(starts))]
        clocks, cursors = list(starts), [0] * len(starts)
        absent, arrived = list(self._sizes), [0.0] * len(self._sizes)
        # One slot more, which `_NONE` reads as "at no time".
        times = [0.0] * (len(self._match) + 1)
        sleepers: dict[int, list[int]] = defaultdict(list)
        runnable = list(range(len(starts)))
        while runnable:
            rank = runnable.pop()
            script, clock, at = self._scripts[rank], clocks[rank], cursors[rank]
            while at < len(script.operations):
                operation, what = script.operations[at], script.happenings[at]
                match = self._match[operation]
                if what != _ISSUE and self._awaits_all[operation] and absent[match]:
                    sleepers[match].append(rank)
                    break
                clock += work[rank][at]
                at += 1
                if what == _ISSUE:
                    times[operation], arrived[match] = clock, max(arrived[match], clock)
                    absent[match] -= 1
                    if not absent[match]:
                        runnable += sleepers.pop(match, ())
                    continue
                ready = arrived[match] if self._awaits_all[operation] else times[operation]
                ready = max(ready, times[self._previous[operation]])
                times[operation] = ready + transfer_ns[operation]
                if what == _BLOCK:
                    clock = max(clock, times[operation])
            clocks[rank], cursors[rank] = clock, at
        return (
            None if sleepers else [clock + own[-1] for clock, own in zip(clocks, work, strict=True)]
        )


def _replayable_steps(view: Comparison) -> int:
    """How many of the compared steps every rank kept its timeline and operations for."""
    table, steps = view.job.operations, np.array(view.steps)
    per_step = np.bincount(
        np.searchsorted(steps, table.step[np.isin(table.step, steps)]), minlength=len(steps)
    )
    count = max(1, int((per_step.cumsum() <= MAX_OPERATIONS).sum()))
    for digest, rows in zip(view.digests, view.rows, strict=True):
        if digest.timeline is None or digest.steps is None:
            return 0
        count = min(count, int((digest.steps.end_ns[rows] <= digest.timeline.edges[-1]).sum()))
    return count
