"""Gathers all ranks' operations in one table, and matches the records of each operation.

gloo and older NCCL traces do not record an operation's group or peer, so those are inferred.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from orch_analysis.align.steps import Alignment
from orch_analysis.reduce.digest import Channel, Comms, RankDigest
from orch_analysis.reduce.packing import Group
from orch_analysis.spans import Ints, Mask, rows_where

UNMATCHED = -1
SLACK_NS = 2_000_000
"""How far apart two ranks' records of one moment can be, once their clocks are aligned."""
# This bounds the merge's memory: in a larger job, only the first steps' operations are matched.
MAX_OPERATIONS = 1_500_000
# No member leaves one of these before the last has arrived.
SYNCHRONISING = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})

# Clocks that NTP synchronises may differ by this much.
_CLOCK_SLACK_NS = 500_000


class Operations(Struct, kw_only=True):
    """All ranks' operations as columns. Each rank's rows are together, in order of issue."""

    channels: list[Channel]
    channel: Ints
    rank: Ints
    step: Ints
    start_ns: Ints
    end_ns: Ints
    queued_ns: Ints
    blocked_ns: Ints
    size_bytes: Ints
    match: Ints
    """A number that is shared by the rows that record one operation on several ranks."""
    offset_ns: dict[int, int] = {}
    """By rank: what was taken off its times to put them on the common clock."""

    def where(self, flags: Sequence[bool]) -> Mask:
        """Return a mask of the rows whose channel's flag is set."""
        return np.array(flags, dtype=bool)[self.channel]

    def rows_of(self, rank: int) -> slice:
        return slice(*self.rank.searchsorted((rank, rank + 1)).tolist())

    def reassign(self, rows: Sequence[int], channels: Sequence[Channel]) -> None:
        known = {channel: index for index, channel in enumerate(self.channels)}
        self.channel[list(rows)] = [known.setdefault(channel, len(known)) for channel in channels]
        self.channels = list(known)


def gather(digests: Sequence[RankDigest], alignment: Alignment) -> Operations:
    """Return the unmatched table of the operations in `digests`, which must be in order of rank."""
    channels: dict[Channel, int] = {}
    # The columns grow in place, since joining the ranks' parts would hold the table twice.
    columns = [bytearray() for _ in range(8)]
    for rank, comms, step in _aligned(digests, alignment):
        renamed = np.array([channels.setdefault(c, len(channels)) for c in comms.channels])
        times = comms.start_ns, comms.end_ns, comms.queued_ns, comms.blocked_ns
        own = renamed[comms.channel], np.full(len(step), rank), step, *times, comms.size_bytes
        for column, values in zip(columns, own, strict=True):
            column += values.astype(np.int64, copy=False).data
    channel, ranks, step, start, end, queued, blocked, size = (
        np.frombuffer(column, np.int64) for column in columns
    )
    return Operations(
        channels=list(channels),
        channel=channel,
        rank=ranks,
        step=step,
        start_ns=start,
        end_ns=end,
        queued_ns=queued,
        blocked_ns=blocked,
        size_bytes=size,
        match=np.full_like(ranks, UNMATCHED),
    )


def _aligned(
    digests: Sequence[RankDigest], alignment: Alignment
) -> Iterator[tuple[int, Comms, Ints]]:
    for digest in digests:
        if comms := digest.comms:
            step = alignment.numbers[digest.rank][comms.step]
            rows = rows_where(step >= 0)
            if len(rows) > (share := MAX_OPERATIONS // len(digests)):
                rows = rows[step[rows] < max(step[rows[share]], step[rows[0]] + 1)]
            yield digest.rank, comms.take(rows), step[rows]


def match(operations: Operations) -> None:
    """Match the nth operation of a step on each member, if all have equally many in that step."""
    lanes: dict[tuple[object, ...], int] = {}
    lane = np.array([lanes.setdefault(_lane(c), len(lanes)) for c in operations.channels])
    lacks_peer = [c.is_p2p and c.members is None for c in operations.channels]
    rows = np.flatnonzero(~operations.where(lacks_peer))
    if not len(rows):
        return
    keys = operations.rank[rows], operations.step[rows], lane[operations.channel[rows]]
    order = np.lexsort(keys)
    rank, step, lane = (key[order] for key in keys)
    opens_slot = np.append(True, (step[1:] != step[:-1]) | (lane[1:] != lane[:-1]))
    run_starts = np.flatnonzero(opens_slot | np.append(True, rank[1:] != rank[:-1]))
    counts = np.diff(run_starts, append=len(rows))
    first_runs = np.flatnonzero(opens_slot[run_starts])
    agreed = np.minimum.reduceat(counts, first_runs) == np.maximum.reduceat(counts, first_runs)
    agreed &= np.diff(first_runs, append=len(counts)) > 1
    slot = np.cumsum(opens_slot) - 1
    nth = np.arange(len(rows)) - np.repeat(run_starts, counts)
    operations.match[rows[order]] = np.where(
        agreed[slot], run_starts[first_runs][slot] + nth, UNMATCHED
    )


def _lane(channel: Channel) -> tuple[object, ...]:
    return "p2p" if channel.is_p2p else channel.kind, channel.group, channel.members, channel.on_gpu


def grouped(rows: Ints, *keys: Ints) -> list[Ints]:
    """Return the rows split by their values in the columns `keys`, keeping their order."""
    rows, firsts = sorted_groups(rows, *keys)
    return np.split(rows, firsts[1:]) if len(rows) else []


def sorted_groups(rows: Ints, *keys: Ints) -> tuple[Ints, Ints]:
    """Return the rows of `grouped` end to end, and where each group begins among them."""
    rows = rows[np.lexsort([key[rows] for key in reversed(keys)])]
    changes = np.logical_or.reduce([np.diff(key[rows]) != 0 for key in keys])
    return rows, np.flatnonzero(np.append(len(rows) > 0, changes))


def last_arrivals(match: Ints, start_ns: Ints, end_ns: Ints) -> Ints:
    """Return for each row that of the last member to arrive before it ended, which may be itself.

    A broadcast or a send can end without waiting for everyone. Times are on one clock.
    """
    count = len(match)
    # Sorted together by match and then time, each end follows the arrivals that preceded it.
    order = np.lexsort((np.append(start_ns, end_ns), np.append(match, match)))
    is_arrival = order < count
    arrivals_before = rows_where(~is_arrival) - np.arange(count)
    last = np.empty(count, dtype=np.int64)
    last[order[~is_arrival] - count] = order[is_arrival][arrivals_before - 1]
    return np.where(match == UNMATCHED, np.arange(count), last)


def infer_groups(operations: Operations, digests: Sequence[RankDigest]) -> None:
    """Assign each unlabelled collective to one of its rank's groups, if there is a choice."""
    unlabelled = [not (c.is_p2p or c.group or c.members) for c in operations.channels]
    if not any(unlabelled):
        return
    groups = {digest.rank: digest.groups for digest in digests if digest.has("comms")}
    if len({group for own in groups.values() for group in own}) < 2:
        return
    rows = np.flatnonzero(operations.where(unlabelled))
    widest_first = {rank: sorted(own, key=len, reverse=True) for rank, own in groups.items()}
    found: dict[int, Group] = {}
    for alike in grouped(rows, operations.channel, operations.step):
        found |= _match_groups(operations, alike, widest_first)
    operations.reassign(
        list(found),
        [replace(operations.channels[operations.channel[r]], members=g) for r, g in found.items()],
    )


def _match_groups(
    operations: Operations, rows: Ints, groups: Mapping[int, Sequence[Group]]
) -> dict[int, Group]:
    """Return the group of each row.

    Taken in the order in which they end, each operation belongs to the widest group whose members
    had all arrived by then.
    """
    queues = {
        int(operations.rank[own[0]]): deque(own.tolist()) for own in grouped(rows, operations.rank)
    }
    start_ns, end_ns = operations.start_ns, operations.end_ns
    synchronises = operations.channels[operations.channel[rows[0]]].kind in SYNCHRONISING
    heads = [(end_ns[queue[0]], queue[0], rank) for rank, queue in queues.items()]
    heapq.heapify(heads)
    found: dict[int, Group] = {}

    def has_arrived(rank: int, by_ns: int) -> bool:
        if rank not in groups:
            return True
        queue = queues.get(rank)
        return bool(queue and (not synchronises or start_ns[queue[0]] <= by_ns + _CLOCK_SLACK_NS))

    while heads:
        ended_ns, row, rank = heapq.heappop(heads)
        if row in found or not groups[rank]:
            continue
        met = (g for g in groups[rank] if all(has_arrived(member, ended_ns) for member in g))
        group = next(met, groups[rank][0])
        for member in group:
            if queue := queues.get(member):
                found[queue.popleft()] = group
                if queue:
                    heapq.heappush(heads, (end_ns[queue[0]], queue[0], member))
    return found


def infer_peers(operations: Operations, world_size: int) -> None:
    """Pair sends with receives, by finding the pipeline layout in which their counts balance.

    Activations go a fixed number of ranks one way, and gradients come back.
    """
    rows = np.flatnonzero(
        operations.where([c.is_p2p and not c.members for c in operations.channels])
    )
    ends = list(zip(operations.rank[rows].tolist(), operations.channel[rows].tolist(), strict=True))
    counts = Counter(ends)
    strides = [k for size in range(1, world_size) if world_size % size == 0 for k in (size, -size)]
    for stride in strides if ends else []:
        paired, balance = {}, Counter[Group]()
        for (rank, index), count in counts.items():
            channel = operations.channels[index]
            flow = 1 if world_size == 2 else channel.flow
            hop = stride * flow if channel.kind == "send" else -stride * flow
            peer = (rank + hop) % world_size
            pair = (rank, peer) if channel.kind == "send" else (peer, rank)
            paired[rank, index] = replace(channel, members=pair)
            balance[pair] += count if channel.kind == "send" else -count
        # A trace that is cut short, or a step that one rank lacks, leaves a few over.
        if sum(map(abs, balance.values())) <= len(ends) / 10:
            operations.reassign(rows.tolist(), [paired[end] for end in ends])
            return
