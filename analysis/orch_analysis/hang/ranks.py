"""Derives each rank's state from its snapshots: whether it is stuck, busy or waiting."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import inf

from orch_analysis.hang.failures import own_error
from orch_analysis.schema.hang import (
    HangCheck,
    Operation,
    Raised,
    RankSnapshot,
    Recorder,
    ThreadSnapshot,
)
from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import activity_of, communication_call, loader_is_idle, origin

# Above this share of a core, a thread is computing or spinning.
BUSY_CORES = 0.1
# A thread that computes for less than this each time it wakes is only polling.
_POLL_NS = 300_000


class Waiting(IntEnum):
    """Whether a rank is waiting for other ranks."""

    NO = 0
    MAYBE = 1
    YES = 2


@dataclass
class RankState:
    rank: int
    snapshots: list[RankSnapshot]
    """The snapshots, oldest first. There are none for a rank that was not found."""
    is_with_most: bool = False
    """Whether most of the job's ranks, but not all, are on the same lines as this one."""

    @property
    def last(self) -> RankSnapshot | None:
        return self.snapshots[-1] if self.snapshots else None

    @cached_property
    def recorder(self) -> Recorder | None:
        return self._recorders[-1] if self._recorders else None

    @property
    def pending(self) -> list[Operation]:
        return self.recorder.pending if self.recorder else []

    @property
    def stack(self) -> Stack:
        return self._threads[-1].stack if self._threads else ()

    @property
    def communicates(self) -> bool:
        return bool(self.pending or communication_call(self.stack))

    @property
    def stopped(self) -> bool:
        return len(self.snapshots) > 1 and all(
            snapshot.state == "stopped" for snapshot in self.snapshots[-2:]
        )

    @property
    def dead(self) -> bool:
        return self.last is not None and self.last.state == "dead"

    @property
    def unseen(self) -> bool:
        """Whether too little is known to tell if it causes the hang or only waits in it."""
        return not (self.recorder or self.stack or self.stopped or self.dead)

    @property
    def silent(self) -> bool:
        return self.last is not None and self.last.agent == "silent"

    @property
    def holds_gil(self) -> bool:
        """Whether it keeps the GIL while doing something other than waiting for other ranks.

        Some native calls that wait for the GPU, and so for a collective, never release it.
        """
        held = [thread.holds_gil for thread in self._threads[-2:]]
        is_waiting = self.is_with_most or self.communicates
        return held == [True, True] and (self.silent or self._same_stack) and not is_waiting

    @cached_property
    def advanced(self) -> bool:
        """Whether it took a step, or issued or finished a collective."""
        marks = {(r.newest_ns, len(r.pending)) for r in self._recorders}
        steps = [snapshot.step or 0 for snapshot in self.snapshots if snapshot.agent == "answers"]
        return len(marks) > 1 or (len(steps) > 1 and steps[-1] > steps[0])

    @cached_property
    def stuck(self) -> bool:
        """Whether it is seen to be where it was at the first snapshot."""
        if self.advanced or self.dead:
            return False
        # A single snapshot is a dump that was taken because the job hung.
        if self.pending or self.stopped or (len(self.snapshots) == 1 and self.stack):
            return True
        return self._same_stack and (
            self._cannot_have_looped(self._threads) or bool(self.stuck_loader)
        )

    @cached_property
    def stuck_loader(self) -> Stack:
        """The stack of a loader worker that the training thread is waiting for."""
        if activity_of(self.stack) == "data_loading":
            snapshots = [snapshot.loaders for snapshot in self.snapshots if snapshot.loaders]
            for worker in zip(*snapshots, strict=False):
                threads: list[ThreadSnapshot] = list(worker)
                stack = threads[0].stack
                stayed = len(threads) > 1 and all(thread.stack == stack for thread in threads)
                if stayed and not loader_is_idle(stack) and self._cannot_have_looped(threads):
                    return stack
        return ()

    @property
    def has_lost_a_batch(self) -> bool:
        """Whether it waits for loader workers that are all idle, as when one lost a batch."""
        looks = [snapshot.loaders for snapshot in self.snapshots[-2:]]
        are_idle = all(looks) and all(loader_is_idle(one.stack) for look in looks for one in look)
        return len(looks) == 2 and are_idle and activity_of(self.stack) == "data_loading"

    @property
    def hidden_error(self) -> Raised | None:
        return own_error(self.last.handling) if self.last else None

    @cached_property
    def busy(self) -> bool:
        used = [
            (s.steady_ns, s.thread.cpu_ns) for s in self.snapshots if s.thread and s.thread.cpu_ns
        ]
        if len(used) < 2:
            return False
        return used[-1][1] - used[0][1] > BUSY_CORES * (used[-1][0] - used[0][0])

    @cached_property
    def waiting(self) -> Waiting:
        if self.stopped or self.holds_gil or not self.stuck:
            return Waiting.NO
        if self.communicates:
            return Waiting.YES
        if not self.stack or origin(self.stack[-1].file).kind == "python":
            return Waiting.NO
        # `work.wait()` and DDP's wait leave no frame: they sleep on a futex. A wait for the
        # GPU spins. A lock or a long computation looks the same.
        asleep = "futex" in (self._threads[-1].kernel_wait or "")
        in_backward = origin(self.stack[-1].file).path.startswith("torch/autograd/")
        if in_backward and not self.busy and not self.recorder:
            return Waiting.YES
        return Waiting.MAYBE if asleep or self.busy or in_backward else Waiting.NO

    @property
    def stalled_s(self) -> float:
        """For how long it is known to have been stuck."""
        if not self.snapshots:
            return 0
        first, earlier_ns = self.snapshots[0], 0
        if self.pending and self.recorder and self.recorder.newest_ns:
            # Its last sign of life is the last operation that it issued.
            earlier_ns = max(first.time_ns - self.recorder.newest_ns, 0)
        return (self.snapshots[-1].steady_ns - first.steady_ns + earlier_ns) / 1e9

    def _cannot_have_looped(self, threads: list[ThreadSnapshot]) -> bool:
        """Return whether a thread that is on the same line has really stayed there.

        With no step count, a thread that has woken may be back on that line a step later.
        """
        counts_steps = any(snapshot.step is not None for snapshot in self.snapshots)
        wakeups = [thread.wakeups for thread in threads if thread.wakeups is not None]
        if counts_steps or len(wakeups) < 2 or wakeups[0] == wakeups[-1]:
            return counts_steps or len(wakeups) > 1
        # An agent that has seen no step would have seen one by now, if this were a training loop.
        has_agent = all(snapshot.agent == "answers" for snapshot in self.snapshots)
        cpu_ns = (threads[-1].cpu_ns or inf) - (threads[0].cpu_ns or 0)
        return has_agent and cpu_ns < _POLL_NS * (wakeups[-1] - wakeups[0])

    @cached_property
    def _recorders(self) -> list[Recorder]:
        return [snapshot.recorder for snapshot in self.snapshots if snapshot.recorder]

    @cached_property
    def _threads(self) -> list[ThreadSnapshot]:
        return [snapshot.thread for snapshot in self.snapshots if snapshot.thread]

    @property
    def _same_stack(self) -> bool:
        # Compare by file and line, since py-spy and the agent name methods differently.
        stacks = {tuple(frame[1:] for frame in thread.stack) for thread in self._threads}
        return len(self._threads) > 1 and len(stacks) == 1


def rank_states(check: HangCheck) -> dict[int, RankState]:
    """Return the state of every rank that was seen, or that the world size or a group implies."""
    snapshots: dict[int, list[RankSnapshot]] = defaultdict(list)
    for moment in check.looks:
        for snapshot in moment:
            snapshots[snapshot.rank].append(snapshot)
    expected = {*snapshots, *range(check.world_size or 0)}
    for seen in snapshots.values():
        for group in seen[-1].recorder.groups.values() if seen[-1].recorder else ():
            expected.update(group.ranks)
    states = {rank: RankState(rank, snapshots.get(rank, [])) for rank in sorted(expected)}
    places = {rank: tuple(frame[1:] for frame in state.stack) for rank, state in states.items()}
    counts = Counter(filter(None, places.values()))
    for rank, state in states.items():
        state.is_with_most = len(states) / 2 < counts[places[rank]] < len(states)
    return states
