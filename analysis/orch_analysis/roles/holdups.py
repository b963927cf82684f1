"""Follows the trainers' waits to the processes whose work ends them, and says who is at fault."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.roles.grid import TICK_MS, Grid, Member, runs
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Place
from orch_analysis.spans import Mask
from orch_analysis.stacks.line import Samples, lines_of
from orch_analysis.wording import ms, name_ranks

CAUSE = "role_wait"
# The share of a wait that handing its result over can take.
_HANDING_OVER = 0.15
_LEAST_TICKS = 5
# Members that differ by less than this share of the wait are equally slow.
_UNEVEN = 0.25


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


class Holdups:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._others = [(one, runs(one.works)) for one in grid.members if not one.part.leads]
        self._works = {one.rank: one.works for one in grid.members}
        direct, waiting = _waits(grid.leaders)
        waits = [wait for wait in runs(waiting) if wait[1] - wait[0] > 1]
        self.by_wait = [
            found for a, b in waits if (found := list(self._follow(a, b, bool(direct[a:b].any()))))
        ]
        self.held = np.zeros(grid.ticks, bool)
        for holdup in (one for wait in self.by_wait for one in wait):
            self.held[holdup.start : holdup.end] = True
        ends = grid.leaders[0].step_ends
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
        return _are_sure([one for wait in self.by_wait for one in wait])

    def waiting_lines(self) -> set[str]:
        """Return the lines on which trainers wait for other roles."""
        places = (place for one in self._grid.leaders for place in one.samples(self.held))
        return {place.frame.location for place in places if place.may_wait and place.frame}

    def findings(self) -> list[Finding]:
        by_role: dict[str, list[Holdup]] = defaultdict(list)
        for wait in self.by_wait:
            for role in {one.member.part.role for one in wait}:
                own = [one for one in wait if one.member.part.role == role]
                longest = max(own, key=lambda one: one.ticks)
                by_role[role].append(
                    longest._replace(start=longest.end - sum(o.ticks for o in own))
                )
        large = (
            (role, own)
            for role, own in by_role.items()
            if sum(one.ticks for one in own) >= limits.LARGE * self._grid.ticks
        )
        return [
            self._finding(role, [o._replace(start=max(o.start, 0)) for o in own])
            for role, own in large
        ]

    def _follow(self, start: int, end: int, is_direct: bool) -> Iterator[Holdup]:
        """Walk back from a wait's end, through whoever finished just as the next one began."""
        until = end
        while until - start > self._grid.blur * (until < end):
            slack = max(self._grid.blur, (until - start) * _HANDING_OVER)
            ended = [
                (a, member)
                for member, spells in self._others
                for a, b in spells
                if abs(b - until) <= slack and a < until - 1
            ]
            if not ended:
                break
            since, member = min(ended, key=lambda one: one[0])
            yield Holdup(member, max(since, start), until, True)
            until = since
        # Trainers also wait for each other in collectives, which a busy bystander does not explain.
        if until == end and is_direct:
            busy = [m for m, _ in self._others if _is_producer(m, self._works[m.rank][start:end])]
            yield from (Holdup(member, start, end, False) for member in busy[:1])

    def _finding(self, role: str, holdups: list[Holdup]) -> Finding:
        members, waited = self._grid.roles[role], sum(one.ticks for one in holdups)
        excess = [self._excess(one, members) for one in holdups]
        is_even = sum(excess) < _UNEVEN * waited
        late = [
            (one, more)
            for one, more in zip(holdups, excess, strict=True)
            if more >= _UNEVEN * one.ticks
        ]
        by_rank: Counter[int] = Counter()
        for one, more in () if is_even else late:
            by_rank[one.member.rank] += more
        ranks = sorted(r for r, more in by_rank.items() if more >= _UNEVEN * max(by_rank.values()))
        ranks = ranks or [one.rank for one in members]
        slow = holdups if is_even else [one for one, _ in late]
        line = next(iter(lines_of(*self._samples(slow, [] if is_even else members))), None)
        cost_ms, share = waited * TICK_MS / self.steps, waited / self._grid.ticks
        saving_ms = sum(excess) * TICK_MS / self.steps if not is_even else line.ms if line else None
        is_sure = _are_sure(holdups)
        evidence = [self._where_trainers_wait()]
        if is_even:
            who = (
                f"all its {len(members)} members are equally slow"
                if len(members) > 1
                else name_ranks(ranks)
            )
            advice = (
                f"Make that line quicker, add {role} workers, or let them work on the next "
                "batch while the trainers update."
            )
            evidence += (
                [f"The saving is that of the line's {ms(line.ms)}."] if line and is_sure else []
            )
        else:
            is_steady = len(ranks) < len(members) and len(late) > min(len(holdups), self.steps) * (
                1 - _UNEVEN
            )
            who = (
                f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} slow"
                if is_steady
                else f"it has a long tail, on {name_ranks(ranks)}"
            )
            advice = (
                "Give each member the same work. If it has that already, check its node and GPU."
                if is_steady
                else "Cap or split the longest samples, or ask for more than a batch needs and go "
                "on without the last."
            )
            own_ms, more_ms = (
                TICK_MS * median(x) for x in zip(*((o.ticks, m) for o, m in late), strict=True)
            )
            evidence.append(
                f"In {len(late)} of {len(holdups)} waits, the last to finish worked for "
                f"{ms(own_ms)}, and the role's other members for {ms(own_ms - more_ms)}."
            )
        if not is_sure:
            evidence.append(
                "The role never waits, so it is taken to be what the trainers wait for."
            )
        is_priced = is_sure and saving_ms is not None and self.updates > 0
        return Finding(
            cause=CAUSE,
            cost_ms=round(cost_ms, 2) if self.updates else None,
            ranks=ranks,
            role=role,
            location=line.location if line else None,
            predicted_step_ms=round(self.step_ms - min(saving_ms or 0, cost_ms), 2)
            if is_priced
            else None,
            title=f"The job waits {share:.0%} of the time for the role {role}: {who}.",
            evidence=evidence,
            advice=advice,
            resource="host",
            confidence="high" if is_sure and len(holdups) > 1 else "low",
        )

    def _excess(self, holdup: Holdup, members: list[Member]) -> int:
        """Return by how many ticks it outlasted the usual one of the role's other members."""
        span = slice(holdup.start, holdup.end)
        others = [self._works[m.rank][span].sum() for m in members if m.rank != holdup.member.rank]
        return (
            max(int(self._works[holdup.member.rank][span].sum() - median(others)), 0)
            if others
            else 0
        )

    def _samples(self, holdups: list[Holdup], members: list[Member]) -> tuple[Samples, Samples]:
        """Return the samples of those who held the job up, and of their peers at the same time."""
        ours, theirs = Counter[Place](), Counter[Place]()
        for holdup in holdups:
            span = slice(holdup.start, holdup.end)
            ours += holdup.member.samples(span)
            for peer in (one for one in members if one.rank != holdup.member.rank):
                theirs += peer.samples(span)
        per_ms = self.steps / TICK_MS
        sides = Samples(ours, per_ms), Samples(theirs, per_ms * max(len(members) - 1, 0))
        slow, usual = (side.where(lambda place: not place.may_wait) for side in sides)
        return slow, usual

    def _where_trainers_wait(self) -> str:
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


def _are_sure(holdups: list[Holdup]) -> bool:
    return sum(one.ticks * (1 if one.is_sure else -1) for one in holdups) > 0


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
