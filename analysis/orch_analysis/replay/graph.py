"""Turns the recorded steps into a graph of what waited for what.

Each rank has a lane for its host and, if it has one, for its GPU. A node is a moment on a lane, a
rank's arrival at an operation, or an operation's end. It comes after at most two earlier nodes,
each by some delay. For the first that is the lane's own work in between; the second is whatever
else the node waited for.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from orch_analysis.align.operations import SLACK_NS, UNMATCHED, last_arrivals
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.reduce.digest import Lane, Part, Wait
from orch_analysis.reduce.phases import label_at
from orch_analysis.spans import Floats, Ints, Mask, distinct

NONE = -1
# A larger job replays fewer steps, and always at least one.
MAX_NODES = 120_000
_BACK_TO_BACK_NS = 50_000
_ALWAYS = np.array([np.iinfo(np.int64).min, np.iinfo(np.int64).max])


class Kind(IntEnum):
    """Nodes at the same moment are taken in this order, which puts each after what it needs."""

    START = 0
    END = auto()
    RESUME = auto()
    DONE = auto()
    HOST_RESUME = auto()
    LAUNCH = auto()
    LAUNCHED = auto()
    ISSUE = auto()
    ARRIVAL = auto()
    FINISH = auto()


Points = dict[Kind, Ints]


@dataclass(frozen=True, kw_only=True)
class Graph:
    """Nodes are numbered in an order in which they can be worked out, the lanes' starts first."""

    steps: int
    first: Ints
    second: Ints
    finishes: Ints
    """The last node of each lane."""
    work_node: Ints
    work_cell: Ints
    work_ms: Floats
    """Pieces of work: the node that each leads up to, and its flat index in the ledger."""
    host_waits: dict[Wait, Ints]
    """The nodes at which a host waits for its GPU."""
    rows: Ints
    """The operations, as rows of the job's table. The arrays below follow them."""
    ends: Ints
    issues: Ints
    transfer_ms: Floats


class _Operations(NamedTuple):
    """The operations of the replayed steps, in the order of the job's table."""

    rank: Ints
    on_gpu: Mask
    blocks: Mask
    issue_ns: Ints
    end_ns: Ints
    ends: Ints
    issues: Ints
    """These two are nodes. Each rank fills in its own issues."""


class _Builder:
    """Collects nodes in any order, each with its time on the common clock."""

    def __init__(self) -> None:
        self.count = 0
        self.times: list[Ints] = []
        self.kinds: list[Ints] = []
        self.first: list[tuple[Ints, Ints]] = []
        self.second: list[tuple[Ints, Ints]] = []
        """Each pair holds some nodes, and those that they come after."""
        self.work: list[tuple[Ints, Ints, Floats]] = []
        self.finishes: list[int] = []
        self.host_waits: list[tuple[Ints, Ints]] = [(np.zeros(0, dtype=np.int64),) * 2]

    def add(self, kind: Kind, times_ns: Ints) -> Ints:
        self.times.append(times_ns)
        self.kinds.append(np.full(len(times_ns), int(kind)))
        self.count += len(times_ns)
        return np.arange(self.count - len(times_ns), self.count)

    def add_rank(self, ledger: Ledger, position: int, count: int, operations: _Operations) -> None:
        digest, rows = ledger.digests[position], ledger.rows[position, :count]
        steps, device = digest.steps, digest.device
        assert steps and digest.host and steps.host_edges_ns is not None
        offset_ns = ledger.job.operations.offset_ns.get(digest.rank, 0)
        own = np.arange(*np.searchsorted(operations.rank, [digest.rank, digest.rank + 1]))

        def add_lane(lane: Lane, bounds: Ints, issued: Ints, points: Points) -> Points:
            awaited = issued[operations.blocks[issued]]
            points[Kind.ISSUE] = operations.issue_ns[issued] + offset_ns
            points[Kind.RESUME] = operations.end_ns[awaited] + offset_ns
            nodes = {kind: self.add(kind, times - offset_ns) for kind, times in points.items()}
            self._chain(lane, bounds, position * ledger.time[0].size, points, nodes)
            operations.issues[issued] = nodes[Kind.ISSUE]
            self.second.append((nodes[Kind.RESUME], operations.ends[awaited]))
            return nodes

        on_host, on_gpu = own[~operations.on_gpu[own]], own[operations.on_gpu[own]]
        host_bounds = steps.host_edges_ns[:, rows]
        if device is None:
            add_lane(digest.host, host_bounds, on_host, {})
            return
        bounds = np.array([steps.start_ns[rows], steps.end_ns[rows]])
        launches = (device.launch_ns >= host_bounds[0, 0]) & (device.launched_ns <= bounds[1, -1])
        waits = (device.wait_ns > bounds[0, 0]) & (device.wait_ns <= host_bounds[1, -1])
        points = {Kind.LAUNCH: device.launch_ns[launches], Kind.HOST_RESUME: device.wait_ns[waits]}
        host = add_lane(digest.host, host_bounds, on_host, points)
        points = {Kind.LAUNCHED: device.launched_ns[launches], Kind.DONE: device.wait_ns[waits]}
        gpu = add_lane(device.lane, bounds, on_gpu, points)
        self.second.append((gpu[Kind.LAUNCHED], host[Kind.LAUNCH]))
        self.second.append((host[Kind.HOST_RESUME], gpu[Kind.DONE]))
        self.host_waits.append((host[Kind.HOST_RESUME], device.wait[waits]))

    def _chain(self, lane: Lane, bounds: Ints, cell: int, points: Points, nodes: Points) -> None:
        """Link a lane's nodes in order, and note the work between them.

        `bounds` holds the steps' starts and ends, and `cell` is the rank's first in the ledger.
        """
        times, on_lane = (np.concatenate(list(column.values())) for column in (points, nodes))
        kinds = np.concatenate([np.full(len(own), int(kind)) for kind, own in points.items()])
        order = np.lexsort((kinds, times))
        start, finish = self.add(Kind.START, _ALWAYS[:1]), self.add(Kind.FINISH, _ALWAYS[1:])
        chain = np.concatenate([start, on_lane[order], finish])
        self.first.append((chain[1:], chain[:-1]))
        self.finishes.append(int(finish[0]))

        cuts = np.concatenate([lane.edges, times, bounds.ravel()])
        edges, origin = distinct(cuts.clip(bounds[0, 0], bounds[1, -1])), lane.edges[0]
        done = np.interp(edges - origin, lane.edges - origin, np.append(0, np.cumsum(lane.work_ns)))
        begins, work_ms = edges[:-1], np.diff(done) / 1e6
        step = np.searchsorted(bounds[0], begins, side="right") - 1
        cells = cell + step * len(Part) + label_at(lane, begins)
        leads_to = chain[1 + np.searchsorted(times[order], begins, side="right")]
        kept = (work_ms > 0) & (begins < bounds[1, step])
        self.work.append((leads_to[kept], cells[kept], work_ms[kept]))

    def numbers(self) -> Ints:
        """Return each node's place in time, which is after all that it waited for."""
        return np.argsort(np.lexsort((np.concatenate(self.kinds), np.concatenate(self.times))))


def build_graph(ledger: Ledger, positions: Ints) -> Graph | None:
    """Return the graph of the ranks at these positions in the ledger.

    Return None if their digests hold no lanes for the first of the ledger's steps.
    """
    if not (count := _replayable_steps(ledger, positions)):
        return None
    table, builder = ledger.job.operations, _Builder()
    is_replayed = np.isin(table.rank, ledger.ranks[positions])
    rows = np.flatnonzero(is_replayed & np.isin(table.step, ledger.steps[:count]))
    start_ns, end_ns = _consistent_times(ledger, rows)
    last, previous, issue_ns, transfer_ms = _meetings(ledger, rows, start_ns, end_ns, positions)
    ends, issues = builder.add(Kind.END, end_ns), np.zeros_like(rows)
    on_gpu = table.where([channel.on_gpu for channel in table.channels])[rows]
    blocks, match = table.blocked_ns[rows] >= 0, table.match[rows]
    operations = _Operations(table.rank[rows], on_gpu, blocks, issue_ns, end_ns, ends, issues)
    for position in positions.tolist():
        builder.add_rank(ledger, position, count, operations)

    # Each arrival follows the one before it, so an end needs only the last that it waited for.
    arrivals, order = builder.add(Kind.ARRIVAL, start_ns), np.lexsort((start_ns, match))
    follows = (np.diff(match[order]) == 0) & (match[order][1:] != UNMATCHED)
    builder.first += [(arrivals, issues), (ends, arrivals[last])]
    builder.second.append((arrivals[order[1:][follows]], arrivals[order[:-1][follows]]))
    builder.second.append((ends[previous != NONE], ends[previous[previous != NONE]]))

    number = builder.numbers()
    first, second = np.full((2, builder.count), NONE)
    for column, links in (first, builder.first), (second, builder.second):
        later, earlier = (number[np.concatenate(side)] for side in zip(*links, strict=True))
        column[later] = np.where(earlier < later, earlier, NONE)
    work_node, work_cell, work_ms = map(np.concatenate, zip(*builder.work, strict=True))
    wait_node, why = map(np.concatenate, zip(*builder.host_waits, strict=True))
    return Graph(
        steps=count,
        first=first,
        second=second,
        finishes=number[builder.finishes],
        work_node=number[work_node],
        work_cell=work_cell,
        work_ms=work_ms,
        host_waits={wait: number[wait_node[why == wait]] for wait in Wait},
        rows=rows,
        ends=number[ends],
        issues=number[issues],
        transfer_ms=transfer_ms,
    )


def _consistent_times(ledger: Ledger, rows: Ints) -> tuple[Ints, Ints]:
    """Return starts and ends, moving back an arrival that clock skew put after another's exit."""
    table = ledger.job.operations
    start, match = table.start_ns[rows], table.match[rows]
    end = np.maximum(table.end_ns[rows], start + 1)
    first_end = np.full(len(table.match) + 1, np.iinfo(np.int64).max)
    np.minimum.at(first_end, match, end)
    late_ns = start - first_end[match]
    on_gpu = table.where([channel.on_gpu for channel in table.channels])[rows]
    is_skewed = on_gpu & (match != UNMATCHED) & (late_ns >= 0) & (late_ns < SLACK_NS)
    return np.where(is_skewed, first_end[match] - 1, start), end


def _meetings(
    ledger: Ledger, rows: Ints, start: Ints, end: Ints, positions: Ints
) -> tuple[Ints, Ints, Ints, Floats]:
    """Work out what each operation waited for.

    Returns the last arrival and the earlier operation that it needed, when it was ready to start,
    and how long it took once it could.
    """
    table = ledger.job.operations
    last = last_arrivals(table.match[rows], start, end)
    since = start[last]
    if len(positions) < len(ledger.ranks):
        # A wait for a rank that is not replayed is no part of the transfer.
        since = np.maximum(since, table.start_ns[ledger.job.last_arrival[rows]])
    in_order = table.where([channel.is_in_order for channel in table.channels])[rows]
    since = np.where(in_order, since, np.maximum(since, end - table.blocked_ns[rows]))
    previous = np.where(in_order, _previous_in_group(ledger, rows), NONE)
    since = np.where(previous != NONE, np.maximum(since, end[previous]), since)
    # One that started as its predecessor ended could have started as soon as it was ready.
    in_queue = (previous != NONE) & (start - end[previous] < _BACK_TO_BACK_NS)
    return last, previous, start - table.queued_ns[rows] * in_queue, (end - since).clip(min=0) / 1e6


def _previous_in_group(ledger: Ledger, rows: Ints) -> Ints:
    """Return the operation that each queues behind, since a group's operations share links."""
    table = ledger.job.operations
    queues: dict[tuple[object, ...], int] = {}
    keys = [(c.group, c.members, c.on_gpu, c.is_exchange) for c in table.channels]
    queue = np.array([queues.setdefault(key, len(queues)) for key in keys], dtype=np.int64)
    queue, rank = queue[table.channel[rows]], table.rank[rows]
    order = np.lexsort((table.end_ns[rows], queue, rank))
    follows = (np.diff(queue[order]) == 0) & (np.diff(rank[order]) == 0)
    previous = np.full(len(rows), NONE)
    previous[order[1:][follows]] = order[:-1][follows]
    return previous


def _replayable_steps(ledger: Ledger, positions: Ints) -> int:
    """Return for how many steps every rank kept its detail, as far as the budget allows."""
    count, nodes_per_step = len(ledger.steps), 0.0
    for position in positions.tolist():
        digest, rows = ledger.digests[position], ledger.rows[position]
        if not digest.has("host") or digest.steps is None:
            return 0
        count = min(count, int((rows < digest.steps.detailed).sum()))
        ties = len(digest.device.launch_ns) + len(digest.device.wait_ns) if digest.device else 0
        operations = len(digest.comms.step) if digest.comms else 0
        nodes_per_step += (2 * ties + 4 * operations) / digest.steps.detailed
    return min(count, max(int(MAX_NODES / max(nodes_per_step, 1)), 1))
