"""Lays all of a job's processes on one grid of time, cut to whole cycles of its leading role."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from orch_analysis.reduce.digest import TICK_NS, RankDigest, Turns
from orch_analysis.schema.roles import Part
from orch_analysis.schema.stacks import Place
from orch_analysis.spans import Ints, Mask

TICK_MS = TICK_NS / 1e6
_UNSEEN = Place("unseen", None, may_wait=True)
_BLURRED_SAMPLES = 5
_TRAINER = Part(role="trainer", trains=True)
# With less than this before the trace, the traced steps are counted too.
_SHORTEST_NS = 3 * 10**9


class Member(NamedTuple):
    rank: int
    part: Part
    places: list[Place]
    at: Ints
    """For each tick, an index into `places`."""
    step_ends: Ints
    """In ticks."""

    def where(self, is_wanted: Iterable[bool]) -> Mask:
        """Return the ticks at the places that are wanted."""
        found: Mask = np.fromiter(is_wanted, bool)[self.at]
        return found

    @property
    def works(self) -> Mask:
        return self.where(not place.may_wait for place in self.places)

    def samples(self, ticks: slice | Mask = slice(None)) -> Counter[Place]:
        counts: Counter[Place] = Counter()
        for index, count in Counter(self.at[ticks].tolist()).items():
            counts[self.places[index]] += count
        del counts[_UNSEEN]
        return counts


class Grid:
    def __init__(
        self, digests: Sequence[tuple[RankDigest, Turns]], start_ns: int, end_ns: int
    ) -> None:
        self.ticks = (end_ns - start_ns) // TICK_NS
        self.period = max(1000 / turns.rate_hz / TICK_MS for _, turns in digests)
        """The ticks from one sample to the next."""
        self.blur = round(_BLURRED_SAMPLES * self.period)
        """By how many ticks two processes' samples can disagree on one moment."""
        self.members = [_member(*one, start_ns, self.ticks) for one in digests]
        self.roles: dict[str, list[Member]] = defaultdict(list)
        for member in self.members:
            self.roles[member.part.role].append(member)
        self.leaders = [member for member in self.members if member.part.leads]

    @classmethod
    def of(cls, digests: Sequence[RankDigest]) -> Self | None:
        seen = [(digest, turns) for digest in digests if (turns := digest.turns)]
        leading = [(d.part or _TRAINER, turns) for d, turns in seen if (d.part or _TRAINER).leads]
        if not leading:
            return None
        part, lead = leading[0]
        start_ns, end_ns = lead.start_ns, lead.start_ns + len(lead.at) * TICK_NS
        if part.trains:
            if lead.traced_ns and lead.traced_ns - start_ns >= _SHORTEST_NS:
                end_ns = lead.traced_ns + 1
            start_ns, end_ns = _whole_cycles([t for t in lead.step_ends_ns if t <= end_ns]) or (
                start_ns,
                end_ns,
            )
        return cls(seen, start_ns, end_ns) if end_ns - start_ns >= TICK_NS else None

    @property
    def trains(self) -> bool:
        return self.leaders[0].part.trains


def runs(mask: Mask) -> list[tuple[int, int]]:
    """Return the start and the end of each run of true ticks."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _whole_cycles(ends_ns: list[int]) -> tuple[int, int] | None:
    """Return the time from the first of the longest steps to the last, or that of all steps."""
    if len(ends_ns) < 2:
        return None
    lengths = np.diff(ends_ns)
    longest = np.flatnonzero(lengths >= lengths.max() / 2)
    first, last = ends_ns[longest[0]], ends_ns[longest[-1]]
    # Long steps that come close together are a disturbance, and no cycle.
    is_cycle = len(longest) < len(lengths) and last - first >= lengths.sum() / 3
    return (first, last) if is_cycle else (ends_ns[0], ends_ns[-1])


def _member(digest: RankDigest, turns: Turns, start_ns: int, count: int) -> Member:
    ticks = np.arange(count) + round((start_ns - turns.start_ns) / TICK_NS)
    is_seen = (ticks >= 0) & (ticks < len(turns.at))
    at = np.where(is_seen, turns.at[ticks.clip(0, len(turns.at) - 1)], -1)
    ends = np.round((np.array(turns.step_ends_ns, dtype=np.int64) - start_ns) / TICK_NS).astype(int)
    ends = ends[(ends >= 0) & (ends <= count + 1)].clip(max=count)
    return Member(digest.rank, digest.part or _TRAINER, [*turns.places, _UNSEEN], at, ends)
