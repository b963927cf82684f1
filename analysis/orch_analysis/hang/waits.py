"""Builds the graph of which ranks wait for which, and follows it to the ranks at fault."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from orch_analysis.hang.ranks import RankState, Waiting
from orch_analysis.schema.hang import DEFAULT_GROUP, Operation
from orch_analysis.stacks.code import communication_call, is_in_module_call

# Every member passes these the same shape. Others may be uneven by design. NCCL runs an uneven
# `all_gather` or `reduce_scatter` as a batch of other operations, which it records by their names.
SAME_SHAPE = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "gather"),
    *("_all_gather_base", "_reduce_scatter_base"),
)
# A member can finish these before the others have begun.
ONE_SIDED = ("broadcast", "reduce", "gather", "scatter")
# Sends and receives that were issued within this time are one batch.
_BATCH_NS = 2_000_000


@dataclass
class Wait:
    """Ranks that wait in one place, and the ranks that they wait for."""

    operation: Operation | None
    """None where only their stacks show the wait."""
    waiters: list[int]
    absent: set[int] = field(default_factory=set)
    """The ranks that are known not to have arrived."""
    unknown: set[int] = field(default_factory=set)
    """The ranks that may or may not have arrived."""
    passed: set[int] = field(default_factory=set)
    """Members that have finished this operation."""
    ended: bool = False
    """The operation ended although some members never issued it."""


def find_waits(states: dict[int, RankState], *, live: bool) -> list[Wait]:
    """Return the waits that the flight recorders and the stacks show."""
    members = _members(states)
    entered: dict[tuple[object, ...], Wait] = {}
    waits = []
    for state in states.values():
        if state.waiting == Waiting.NO:
            continue
        for operation in state.pending:
            if operation.p2p:
                waits.append(_wait_for_peer(state.rank, operation, states))
            else:
                wait = entered.setdefault(_identity(operation), Wait(operation, []))
                wait.waiters.append(state.rank)
    for wait in entered.values():
        _sort_members(wait, members, states)
    waits += entered.values()
    if not live:
        return waits or list(_timed_out(states, members)) or list(_unrecorded(states))
    return waits + list(_unrecorded(states)) or list(_unmatched_batches(states))


def _members(states: dict[int, RankState]) -> dict[str, set[int]]:
    members: dict[str, set[int]] = defaultdict(set)
    defaults = set()
    for state in states.values():
        for name, group in state.recorder.groups.items() if state.recorder else ():
            members[name].update(group.ranks, [state.rank])
            if group.description == DEFAULT_GROUP:
                defaults.add(name)
    return members | {name: set(states) for name in defaults}


def _identity(operation: Operation) -> tuple[object, ...]:
    """Return a key for the operation. Operations that differ in it never complete each other."""
    sizes = operation.sizes if operation.name in SAME_SHAPE else ""
    return operation.group, operation.sequence, operation.name, sizes


def _sort_members(wait: Wait, members: dict[str, set[int]], states: dict[int, RankState]) -> None:
    """Add each member of the group that is not a waiter to `absent`, `unknown` or `passed`."""
    operation = wait.operation
    assert operation is not None
    ours = states[wait.waiters[0]].recorder
    assert ours is not None
    # Dumps of active entries only do not show what a rank has finished, but its count does.
    our_group = ours.groups[operation.group]
    count_is_of_collectives = our_group.counted == our_group.issued
    for rank in members[operation.group].difference(wait.waiters):
        state = states[rank]
        if state.stopped or state.dead or state.holds_gil:
            wait.absent.add(rank)
        elif state.recorder is None:
            may_be_in = state.unseen or (state.silent and state.waiting != Waiting.NO)
            (wait.unknown if may_be_in else wait.absent).add(rank)
        else:
            group = state.recorder.groups.get(operation.group)
            issued = group.issued if group else 0
            if group and group.counted and count_is_of_collectives:
                issued = max(issued, group.counted)
            in_another = any(
                not other.p2p and _identity(other)[:2] == _identity(operation)[:2]
                for other in state.pending
            )
            behind = issued < operation.sequence or in_another
            (wait.absent if behind else wait.passed).add(rank)


def _wait_for_peer(rank: int, operation: Operation, states: dict[int, RankState]) -> Wait:
    wait = Wait(operation, [rank])
    peer = None if operation.peer is None else states.get(operation.peer)
    if peer is not None:
        other_end = ("recv" if operation.name == "send" else "send", operation.group, rank)
        if peer.unseen:
            wait.unknown.add(peer.rank)
        elif all((other.name, other.group, other.peer) != other_end for other in peer.pending):
            wait.absent.add(peer.rank)
    return wait


def _unmatched_batches(states: dict[int, RankState]) -> Iterator[Wait]:
    """Yield the sends and receives of each rank's last batch that no peer's last batch answers.

    nccl2 records those as finished at once, so a deadlock in them leaves nothing pending.
    """
    if not all(state.stuck and state.recorder for state in states.values()):
        return
    batches = {
        rank: [op for op in own.latest if op.p2p and own.newest_ns - op.created_ns < _BATCH_NS]
        for rank, state in states.items()
        if (own := state.recorder)
    }
    for rank, batch in batches.items():
        for operation in batch:
            other_end = ("recv" if operation.name == "send" else "send", operation.group, rank)
            theirs = batches.get(-1 if operation.peer is None else operation.peer)
            if theirs and all((op.name, op.group, op.peer) != other_end for op in theirs):
                yield Wait(operation, [rank], absent={operation.peer or 0})


def _timed_out(states: dict[int, RankState], members: dict[str, set[int]]) -> Iterator[Wait]:
    """Yield the collectives that ended although some members never issued them.

    gloo records a collective that timed out just like one that finished.
    """
    recorders = {rank: state.recorder for rank, state in states.items() if state.recorder}
    for name, ranks in members.items():
        issued = {
            rank: recorder.groups[name].issued if name in recorder.groups else 0
            for rank in ranks
            if (recorder := recorders.get(rank)) and recorder.latest
        }
        behind = min(issued.values(), default=0)
        ahead = sorted(rank for rank in issued if issued[rank] > behind)
        latest = recorders[ahead[0]].latest if ahead else []
        beyond = [op for op in latest if op.group == name and op.sequence > behind and not op.p2p]
        # A rank that went on to repeat itself was only dumped later than the others.
        went_on = len({(op.name, op.sizes, op.site) for op in beyond}) < len(beyond)
        if beyond and beyond[0].sequence == behind + 1 and not went_on:
            is_final = beyond[-1] == latest[-1]
            if is_final and beyond[0].name not in ONE_SIDED:
                yield Wait(beyond[0], ahead, absent=set(issued) - set(ahead), ended=True)


def _unrecorded(states: dict[int, RankState]) -> Iterator[Wait]:
    """Yield the waits that only stacks show: gloo's sends and receives, and all with no agent.

    A stack does not show whom a rank waits for. It is taken to wait for the ranks that are least
    likely to be waiting themselves or, if all are waiting, for those that do so somewhere else.
    """
    seen = [state for state in states.values() if not state.unseen]
    unseen = {rank for rank, state in states.items() if state.unseen}
    least = min((state.waiting for state in seen), default=Waiting.NO)
    suspects = {state.rank for state in seen if state.waiting == least}
    places: dict[tuple[Waiting, tuple[str, ...]], list[int]] = defaultdict(list)
    for state in seen:
        if state.waiting != Waiting.NO and not state.pending:
            places[state.waiting, _place(state)].append(state.rank)
    for (waiting, _), ranks in places.items():
        if waiting > least:
            yield Wait(None, ranks, absent=suspects)
        elif waiting == Waiting.YES and unseen:
            yield Wait(None, ranks, unknown=unseen)
        elif waiting == Waiting.YES:
            yield Wait(None, ranks, absent=suspects - set(ranks))


def _place(state: RankState) -> tuple[str, ...]:
    call = communication_call(state.stack)
    outer = state.stack[: state.stack.index(call) + 1] if call else state.stack
    return tuple(f"{frame.file_name}:{frame.line}" for frame in outer)


@dataclass
class Blame:
    kind: Literal["absent", "deadlock", "unseen", "arrived", "blocked"]
    """Why these ranks are blamed.

    absent: they have not reached what the others wait in.
    deadlock: they wait in a cycle with the others, and are the ones out of order.
    unseen: every chain ends at ranks of which nothing is known.
    arrived: every member is in the operation, and it does not finish.
    blocked: they are stuck, and nobody is seen to wait for them.
    """
    ranks: list[int]


def find_culprits(states: dict[int, RankState], waits: list[Wait]) -> Blame | None:
    """Return the ranks at the end of every chain of waits, or None if nothing is held up."""
    stalled = _stalled_on_device(states, waits)
    waits_of: dict[int, list[Wait]] = defaultdict(list)
    for wait in waits:
        for rank in set(wait.waiters) - stalled:
            if wait.absent or wait.unknown:
                waits_of[rank].append(wait)
    awaited = {rank for wait in waits if set(wait.waiters) - stalled for rank in wait.absent}
    # A rank held up in an operation that all members have entered is a culprit only if no
    # other chain explains it: its stream may be queued behind one of their waits.
    ends = (awaited | stalled) - waits_of.keys()
    if sure := {rank for rank in ends if rank in stalled or not states[rank].pending}:
        return Blame("absent", sorted(sure))
    if cycles := _cycles(waits_of):
        odd = {rank for cycle in cycles for rank in _out_of_order(cycle, states, waits_of)}
        return Blame("deadlock", sorted(odd))
    if unseen := {rank for wait in waits for rank in wait.unknown}:
        return Blame("unseen", sorted(unseen))
    if frozen := [rank for rank, state in states.items() if state.stopped]:
        return Blame("blocked", frozen)
    if waits:
        return Blame("arrived", sorted(ends or {rank for wait in waits for rank in wait.waiters}))
    return _blocked(states)


def _stalled_on_device(states: dict[int, RankState], waits: list[Wait]) -> set[int]:
    """Return the ranks whose oldest pending operation other members' GPUs have begun or finished.

    A GPU's host runs ahead, so such a rank seems to wait in everything that it issued since.
    """
    stalled: set[int] = set()
    for wait in waits:
        if (operation := wait.operation) and not (wait.absent or wait.unknown):
            oldest = {
                rank: first
                for rank in wait.waiters
                if ((first := states[rank].pending[0]).group, first.sequence)
                == (operation.group, operation.sequence)
            }
            is_under_way = any(first.has_started for first in oldest.values())
            late = (
                rank for rank, first in oldest.items() if is_under_way and not first.has_started
            )
            stalled.update(oldest if wait.passed else late)
    return stalled


def _cycles(waits_of: dict[int, list[Wait]]) -> list[set[int]]:
    """Return the closed cycles of the wait graph: sets of ranks that wait only for each other."""
    cycles: list[set[int]] = []
    settled: set[int] = set()
    awaits = {rank: set().union(*(w.absent for w in waits)) for rank, waits in waits_of.items()}
    awaited_by: dict[int, set[int]] = defaultdict(set)
    for rank, others in awaits.items():
        for other in others:
            awaited_by[other].add(rank)
    for rank in awaits:
        if rank not in settled:
            ahead, behind = _reach(rank, awaits), _reach(rank, awaited_by)
            if len(ahead) > 1 and ahead <= behind:
                cycles.append(ahead)
            # A rank that can reach this one is either in the same cycle or in no closed cycle.
            settled |= behind
    return cycles


def _reach(start: int, edges: dict[int, set[int]]) -> set[int]:
    found, frontier = {start}, {start}
    while frontier:
        frontier = set().union(*(edges.get(rank, ()) for rank in frontier)) - found
        found |= frontier
    return found


def _out_of_order(
    cycle: set[int], states: dict[int, RankState], waits_of: dict[int, list[Wait]]
) -> set[int]:
    """Return the ranks of a deadlock that left the common order, or all if nothing shows which."""

    def order(rank: int) -> str | None:
        pending = states[rank].pending
        return pending[0].order if pending else None

    def step(rank: int) -> int:
        return (last.step or 0) if (last := states[rank].last) else 0

    sides: dict[int, set[int]] = defaultdict(set)
    for rank in cycle:
        sides[id(waits_of[rank][0])].add(rank)
    largest = max(map(len, sides.values()))
    smaller = set().union(*(side for side in sides.values() if len(side) < largest))
    slowest = min(map(step, cycle))
    someone_is_in_order = any(order(rank) == "usual" for rank in cycle)
    is_level = slowest == max(map(step, cycle))
    calls = (communication_call(states[rank].stack) for rank in cycle)
    has_barrier = any(call.name == "barrier" for call in calls if call)
    signs: Iterable[Callable[[int], bool]] = (
        lambda rank: states[rank].hidden_error is not None,
        lambda rank: someone_is_in_order and order(rank) == "early",
        lambda rank: rank in smaller,
        # A barrier is where ranks wait for work that only some do, and that must not communicate.
        lambda rank: has_barrier and is_level and is_in_module_call(states[rank].stack),
        lambda rank: someone_is_in_order and order(rank) != "usual",
        lambda rank: step(rank) > slowest,
    )
    return next((odd for sign in signs if (odd := set(filter(sign, cycle)))), cycle)


def _blocked(states: dict[int, RankState]) -> Blame | None:
    """Return the stuck ranks of a job with no visible wait, if no rank moves or computes."""
    seen = [state for state in states.values() if not (state.unseen or state.dead)]
    # One snapshot cannot show that nothing moves.
    if not seen or not all(state.stuck and len(state.snapshots) > 1 for state in seen):
        return None
    if all(state.busy and not state.silent for state in seen):
        return None
    by_line: dict[object, list[int]] = defaultdict(list)
    for state in seen:
        by_line[tuple(frame.line for frame in state.stack)].append(state.rank)
    most = max(by_line.values(), key=len)
    # If most ranks are on one line that could be a wait, the few that are elsewhere are to blame.
    outvoted = len(seen) > len(most) > len(seen) / 2 and states[most[0]].waiting == Waiting.MAYBE
    return Blame("blocked", [s.rank for s in seen if not (outvoted and s.rank in most)])
