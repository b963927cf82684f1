"""Says for each role that holds the job up who in it is slow, where, and what a fix would save."""

from collections import Counter
from statistics import median

from orch_analysis.roles.grid import TICK_MS, Member
from orch_analysis.roles.holdups import Holdup, Holdups, are_sure
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Place
from orch_analysis.stacks.line import Line, Samples, lines_of
from orch_analysis.wording import ms, name_ranks

# Members that differ by less than this share of the wait are equally slow.
_UNEVEN = 0.25
_ADVICE = {
    "all": "Make that line quicker, add members to that role, or let it work on the next batch "
    "while the trainers update.",
    "member": "Give each member the same work. If it has that already, check its node and GPU.",
    "tail": "Cap or split the longest samples, or ask for more than a batch needs and go on "
    "without the last.",
}
_NEVER_WAITS = "The role was not seen to rest, so it is taken to be what the trainers wait for."


class RoleBlame:
    """`holdups` has one entry for each wait in which the role held the trainers up."""

    def __init__(self, job: Holdups, members: list[Member], holdups: list[Holdup]) -> None:
        self._job, self._members, self._holdups = job, members, holdups
        self._waited = sum(one.ticks for one in holdups)
        excess = [(one, self._excess(one)) for one in holdups]
        self._excess_ticks = sum(ticks for _, ticks in excess)
        is_uneven = self._excess_ticks >= _UNEVEN * self._waited
        self._late = [(one, t) for one, t in excess if is_uneven and t >= _UNEVEN * one.ticks]
        """The waits in which one member was far behind the others, and by how many ticks."""

    def finding(self) -> Finding:
        job, ranks, line = self._job, self._ranks(), self._line()
        role, (kind, who) = self._members[0].part.role, self._pattern(ranks)
        cost_ms, is_sure = self._waited * TICK_MS / job.steps, are_sure(self._holdups)
        saving_ms = self._excess_ticks * TICK_MS / job.steps if self._late else line and line.ms
        is_priced = is_sure and saving_ms and job.updates
        share = cost_ms / job.step_ms
        return Finding(
            cause="role_wait",
            cost_ms=round(cost_ms, 2) if job.updates else None,
            ranks=ranks,
            role=role,
            location=line.location if line else None,
            predicted_step_ms=round(job.step_ms - min(saving_ms or 0, cost_ms), 2)
            if is_priced
            else None,
            title=f"The job waits {share:.0%} of the time for the role {role}: {who}.",
            evidence=[job.described(), *(self._evidence(line) if is_sure else [_NEVER_WAITS])],
            advice=_ADVICE[kind],
            resource="host",
            confidence="high" if is_sure and len(self._holdups) > 1 else "low",
        )

    def _ranks(self) -> list[int]:
        late: Counter[int] = Counter()
        for holdup, ticks in self._late:
            late[holdup.member.rank] += ticks
        ranks = sorted(
            rank for rank, ticks in late.items() if ticks >= _UNEVEN * max(late.values())
        )
        return ranks or [one.rank for one in self._members]

    def _pattern(self, ranks: list[int]) -> tuple[str, str]:
        """Return the key of the advice, and the words for who is slow."""
        count, named = len(self._members), name_ranks(ranks)
        if not self._late:
            return "all", f"all its {count} members are equally slow" if count > 1 else named
        batches = min(len(self._holdups), self._job.steps)
        if len(ranks) < count and len(self._late) > batches * (1 - _UNEVEN):
            return "member", f"{named} {'is' if len(ranks) == 1 else 'are'} slow"
        return "tail", f"it has a long tail, on {named}"

    def _evidence(self, line: Line | None) -> list[str]:
        if not self._late:
            return [f"The saving is that of the line's {ms(line.ms)}."] if line else []
        own_ms = TICK_MS * median(one.ticks for one, _ in self._late)
        more_ms = TICK_MS * median(ticks for _, ticks in self._late)
        return [
            f"In {len(self._late)} of {len(self._holdups)} waits, the last to finish worked for "
            f"{ms(own_ms)}, and the role's other members for {ms(own_ms - more_ms)}."
        ]

    def _excess(self, holdup: Holdup) -> int:
        """Return by how many ticks it outlasted the usual one of the role's other members."""
        worked = {m.rank: self._job.works[m.rank][holdup.span].sum() for m in self._members}
        own = worked.pop(holdup.member.rank)
        return max(int(own - median(worked.values())), 0) if worked else 0

    def _line(self) -> Line | None:
        """Return the line of those who held the job up, against their peers' at the same time."""
        ours, theirs = Counter[Place](), Counter[Place]()
        for holdup in [one for one, _ in self._late] or self._holdups:
            ours += holdup.member.samples(holdup.span)
            for peer in self._members if self._late else ():
                theirs += peer.samples(holdup.span) if peer is not holdup.member else Counter()
        per_ms, peers = self._job.steps / TICK_MS, (len(self._members) - 1) * bool(self._late)
        sides = Samples(ours, per_ms), Samples(theirs, per_ms * peers)
        slow, usual = (side.where(lambda place: not place.may_wait) for side in sides)
        return next(iter(lines_of(slow, usual)), None)
