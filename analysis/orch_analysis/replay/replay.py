"""Runs the recorded steps again with a fix applied, to see how long they would take.

Each lane keeps its own work, and each operation its transfer time, while every wait is worked out
again. So time that overlap hid, or that a second bottleneck would take over, is not saved.
"""

from itertools import count

import numpy as np

from orch_analysis.align.operations import UNMATCHED, grouped
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Fix, Remedy
from orch_analysis.ledger.ledger import WORK, Ledger, only, ratio, total
from orch_analysis.reduce.digest import Part, Wait
from orch_analysis.replay.graph import NONE, Graph, build_graph
from orch_analysis.spans import Floats, Ints, Mask

_QUICK_QUANTILE = 0.15
_CUTS: dict[Remedy, Wait] = {
    "no_sync": Wait.SYNCHRONIZATION,
    "no_frees": Wait.ALLOCATOR,
    "no_waits": Wait.OTHER,
}


class Replay:
    def __init__(self, ledger: Ledger, positions: Ints) -> None:
        """Prepare to replay the ranks at these positions in the ledger."""
        self._ledger, self._known_ms = ledger, dict[int, float]()
        self._graph = graph = build_graph(ledger, positions)
        table = ledger.job.operations
        rows = graph.rows if graph else np.zeros(0, dtype=np.int64)
        self.is_exact = graph is not None and (not len(rows) or ledger.job.is_matched())
        """False where ranks' waits for each other are unknown: the busiest then sets the pace."""
        self._on_host = table.where([not channel.on_gpu for channel in table.channels])[rows]
        self._exchanges = table.where([channel.is_exchange for channel in table.channels])[rows]
        self._repeats = table.where([channel.is_repeated for channel in table.channels])[rows]
        self._latency_ms = np.array([c.latency_ns / 1e6 for c in table.channels])[
            table.channel[rows]
        ]
        # A GPU that stands for longer than its peers' with work queued is waiting for one of them.
        queued = only(ledger.own, [Part.QUEUED])
        self._waits = queued - queued.min(axis=0)
        if graph:
            is_wait = (table.match[rows] == UNMATCHED) & (not self.is_exact)
            # Only what a rank stands still beyond the least can be a wait for a rank on record.
            still_ms = ledger.time[:, :, Part.COMMUNICATION].mean(axis=1)
            kept = ratio(np.full_like(still_ms, still_ms.min()), still_ms, otherwise=1)
            kept = kept[np.searchsorted(ledger.ranks, table.rank[rows])]
            self._transfer_ms = graph.transfer_ms * np.where(is_wait, kept, 1)
            self._quick_ms = self._quickest(rows)

    def step_ms(self, fix: Fix, quiet: float = 0) -> float:
        """Return the mean step time.

        `quiet` moves the transfers that run on the host, and so need its cores, from their recorded
        times (0) to those of their better steps (1).
        """
        ledger, graph = self._ledger, self._graph
        scale = ratio((ledger.own - self._waits - fix.removed).clip(min=0), ledger.own, otherwise=1)
        busiest_ms = total(ledger.time * scale, WORK).max(axis=0)
        if graph is None:
            return float(busiest_ms.mean())
        quiet = 1 if "no_rivals" in fix.remedies else quiet
        transfer_ms = self._transfer_ms + quiet * (self._quick_ms - self._transfer_ms)
        if "no_transfers" in fix.remedies:
            # What comes and goes in a host's transfers is the scheduler's, unless it is a stall.
            slow_ms = (self._quick_ms - self._latency_ms).clip(min=0)
            stalled_ms = transfer_ms - self._quick_ms
            slow_ms += stalled_ms * (stalled_ms >= limits.STALL_MS)
            transfer_ms = np.where(self._on_host, transfer_ms - slow_ms, 0)
        if "no_repeats" in fix.remedies:
            transfer_ms = np.where(self._repeats, 0, transfer_ms)
        second = graph.second.copy()
        for remedy in fix.remedies & _CUTS.keys():
            second[graph.host_waits[_CUTS[remedy]]] = NONE
        work_ms = graph.work_ms * scale.ravel()[graph.work_cell]
        delay_ms = np.bincount(graph.work_node, work_ms, len(second)).astype(float)
        # Many fixes change nothing that the graph holds, or the same as an earlier one.
        key = hash((second.tobytes(), delay_ms.round(9).tobytes(), transfer_ms.tobytes()))
        if key not in self._known_ms:
            self._known_ms[key] = _steady_step_ms(graph, graph.first, second, delay_ms, transfer_ms)
        step_ms = self._known_ms[key]
        if "no_bubble" in fix.remedies:
            alone = graph.first.copy()
            alone[graph.ends[self._exchanges]] = graph.issues[self._exchanges]
            full_ms = _steady_step_ms(graph, alone, second, delay_ms, transfer_ms)
            step_ms = min(step_ms, full_ms / (1 - limits.HEALTHY_BUBBLE))
        # Steps beyond the graph differ from those in it as their busiest rank's work does.
        return step_ms + float(busiest_ms.mean() - busiest_ms[: graph.steps].mean())

    def _quickest(self, rows: Ints) -> Floats:
        """Hold each transfer on a host against those at the same place in other steps."""
        table = self._ledger.job.operations
        quick_ms: Floats = self._transfer_ms.copy()
        place, on_host = np.zeros_like(rows), np.flatnonzero(self._on_host)
        for own in grouped(on_host, table.rank[rows], table.step[rows]):
            place[own] = np.arange(len(own))
        for alike in grouped(on_host, table.rank[rows], place):
            ordered = np.sort(quick_ms[alike])
            quick_ms[alike] = quick_ms[alike].clip(max=ordered[int(len(alike) * _QUICK_QUANTILE)])
        return quick_ms


def _steady_step_ms(
    graph: Graph, first: Ints, second: Ints, delay_ms: Floats, transfer_ms: Floats
) -> float:
    """Run two laps. The first only settles the lanes into their steady lags behind each other."""
    second_ms = np.zeros(len(second))
    second_ms[graph.ends] = transfer_ms
    lanes = len(graph.finishes)
    # Most of the time goes to the loop below, which needs only the nodes where two paths meet.
    is_kept = np.append(second != NONE, True)
    is_kept[:lanes] = is_kept[graph.finishes] = True
    kept, number = np.flatnonzero(is_kept[:-1])[lanes:], np.cumsum(is_kept) - 1
    origin, since_ms = _origins(first, delay_ms + second_ms, is_kept)
    # A view yields Python numbers as a list does, without holding them all at once.
    columns = [
        column.data
        for before, after_ms in ((first, delay_ms + second_ms), (second, second_ms))
        for column in (number[origin[before[kept]]], since_ms[before[kept]] + after_ms[kept])
    ]
    finishes = number[graph.finishes].tolist()
    # One slot more, which `NONE` reads as "at no time".
    times = [0.0] * number[NONE] + [-np.inf]
    for _ in range(2):
        starts = times[:lanes] = [times[node] for node in finishes]
        for node, a, after_a, b, after_b in zip(count(lanes), *columns):
            one, other = times[a] + after_a, times[b] + after_b
            times[node] = one if one > other else other
    return float(np.max(np.array([times[node] for node in finishes]) - starts)) / graph.steps


def _origins(first: Ints, delay_ms: Floats, is_kept: Mask) -> tuple[Ints, Floats]:
    """Return the nearest kept node at or before each node, and the delay since that one."""
    origin = np.where(is_kept, np.arange(len(is_kept)), np.append(first, NONE))
    since_ms = np.append(delay_ms, 0) * ~is_kept
    while len(far := np.flatnonzero(~is_kept[origin])):
        since_ms[far] += since_ms[origin[far]]
        origin[far] = origin[origin[far]]
    return origin, since_ms
