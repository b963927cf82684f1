"""Follows the trainers' waits to the processes whose work ends them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.roles.grid import TICK_MS, Grid, Member, runs
from orch_analysis.schema.stacks import Place
from orch_analysis.spans import Mask

# The share of a wait that handing its result over can take.
_HANDING_OVER = 0.15
_LEAST_TICKS = 5
_RESTS_SEEN = 0.25


class Holdup(NamedTuple):
    """Ticks for which the trainers waited for one member."""

    member: Member
    start: int
    end: int
    is_sure: bool
    """Its work ended when the wait did. If not, it never stops, as a queue's producer does."""

    @property
    def ticks(self) -> int:
        return self.end - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.end)


class Holdups:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._others = [(one, runs(one.works)) for one in grid.members if not one.part.leads]
        self.works = {one.rank: one.works for one in grid.members}
        direct, waiting = _waits(grid.leaders)
        ends = grid.leaders[0].step_ends
        # Samples can miss the short work between two waits, but its step is on record.
        waiting[ends[ends > 0] - 1] = False
        waits = [wait for wait in runs(waiting) if wait[1] - wait[0] > grid.period]
        self.by_wait, self.held = self._follow_all(waits, direct)
        # A collective that was seen to wait for another role does so when samples miss its end too.
        lines = self.waiting_lines()
        for one in grid.leaders:
            direct |= one.where(
                p.frame is not None and p.frame.location in lines for p in one.places
            )
        self.by_wait, self.held = self._follow_all(waits, direct)
        self.updates = max(len(ends) - 1, 0)
        waited = np.diff(np.concatenate([[0], self.held.cumsum()])[ends])
        # A step is a batch: the updates from one wait to the next. A weight sync is far shorter.
        batches = (
            int((waited > max(_LEAST_TICKS, np.median(waited[waited > 1]) / 4)).sum())
            if (waited > 1).any()
            else 0
        )
        self.steps = batches or self.updates or len(self.by_wait) or 1
        self.step_ms = grid.ticks * TICK_MS / self.steps

    @property
    def is_in_turn(self) -> bool:
        """Whether the roles take turns, so that time saved in one is saved in all."""
        return are_sure([one for wait in self.by_wait for one in wait])

    def waiting_lines(self) -> set[str]:
        """Return the lines on which trainers wait for other roles."""
        places = (place for one in self._grid.leaders for place in one.samples(self.held))
        return {place.frame.location for place in places if place.may_wait and place.frame}

    def by_role(self) -> dict[str, list[Holdup]]:
        """Return the roles that hold the job up for long, each with its share of each wait."""
        found: dict[str, list[Holdup]] = defaultdict(list)
        for wait in self.by_wait:
            for role in {one.member.part.role for one in wait}:
                own = [one for one in wait if one.member.part.role == role]
                longest = max(own, key=lambda one: one.ticks)
                start = max(longest.end - sum(one.ticks for one in own), 0)
                found[role].append(longest._replace(start=start))
        least = limits.LARGE * self._grid.ticks
        return {role: own for role, own in found.items() if sum(o.ticks for o in own) >= least}

    def _follow_all(
        self, waits: list[tuple[int, int]], direct: Mask
    ) -> tuple[list[list[Holdup]], Mask]:
        """Return the holdups of each wait that has any, and the ticks that they cover."""
        found = [list(self._follow(a, b, bool(direct[a:b].any()))) for a, b in waits]
        held = np.zeros(self._grid.ticks, bool)
        for holdup in (one for wait in found for one in wait):
            held[holdup.span] = True
        return list(filter(None, found)), held

    def _follow(self, start: int, end: int, is_direct: bool) -> Iterator[Holdup]:
        """Walk back from a wait's end, through whoever finished just as the next one began."""
        until = end
        while until - start > self._grid.blur * (until < end):
            slack = max(self._grid.blur, (until - start) * _HANDING_OVER)
            ended = [
                (a, member)
                for member, spells in self._others
                for a, b in spells
                if abs(b - until) <= slack and until - a > max(b - until, self._grid.period)
            ]
            if not ended:
                break
            since, member = min(ended, key=lambda one: one[0])
            yield Holdup(member, max(since, start), until, True)
            until = since
        # Trainers also wait for each other in collectives, which a busy bystander does not explain.
        if is_direct and until - start > end - until:
            busy = [m for m, _ in self._others if _is_producer(m, self.works[m.rank][start:until])]
            yield from (Holdup(member, start, until, False) for member in busy[:1])

    def described(self) -> str:
        """Return a sentence on where the trainers wait, and one on what a step is."""
        leaders = self._grid.leaders
        seen = sum((one.samples(self.held) for one in leaders), Counter[Place]())
        frame = next((p.frame for p, _ in seen.most_common() if p.may_wait and p.frame), None)
        updates = f", which makes {self.updates / self.steps:.3g} updates" * (
            self.updates > self.steps
        )
        where = f" at {frame.location}" if frame else ""
        return (
            f"The role {leaders[0].part.role} waits{where}, and is not at fault. "
            f"A step is one batch{updates}."
        )


def are_sure(holdups: list[Holdup]) -> bool:
    """Return whether the role rests when the waits end. Samples miss many a short rest."""
    sure = sum(one.ticks for one in holdups if one.is_sure)
    return sure > _RESTS_SEEN * sum(one.ticks for one in holdups)


def _waits(trainers: list[Member]) -> tuple[Mask, Mask]:
    """Return when any trainer waits outside a collective, and when the job waits in any way.

    One trainer that waits keeps the rest waiting. In a collective it may be waiting for them.
    """
    direct, blocked, at_rest = [], [], []
    for one in trainers:
        direct.append(one.where(p.may_wait and p.hint not in ("peers", None) for p in one.places))
        blocked.append(one.where(p.hint == "peers" for p in one.places))
        # DDP's wait leaves no frame.
        at_rest.append(one.where(p.may_wait or p.activity == "backward" for p in one.places))
    any_direct = np.any(direct, axis=0)
    return any_direct, any_direct | (np.any(blocked, axis=0) & np.all(at_rest, axis=0))


def _is_producer(member: Member, works: Mask) -> bool:
    """Return whether it worked throughout. A process with no model may only be sleeping."""
    is_awake = member.part.has_model or any(p.hint != "asleep" for p in member.places[:1])
    return bool(is_awake and works.mean() >= limits.SATURATED)
