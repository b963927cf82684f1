"""Follows a stall across roles, which wait for each other on queues and pipes as well."""

from orch_analysis.hang.ranks import RankState, Waiting
from orch_analysis.hang.waits import Blame
from orch_analysis.schema.roles import Part
from orch_analysis.stacks.waits import Awaited, awaited, is_read


class Roles:
    def __init__(self, states: dict[int, RankState]) -> None:
        self._states = states
        self._parts: dict[int, Part] = {
            rank: one.last.part for rank, one in states.items() if one.last and one.last.part
        }
        self._waits = {rank: _awaited(states[rank]) for rank in self._parts}
        self._leaders = [rank for rank, part in self._parts.items() if part.leads]

    @property
    def is_idle(self) -> bool:
        """Whether a job that trains nothing waits for work. A hang needs work that is due."""
        serves = any(not self._parts[rank].trains for rank in self._leaders)
        return serves and "work" in self._waits.values() and not self._stuck_at_work()

    def blame(self, blame: Blame | None) -> Blame | None:
        """Pass the blame from ranks that only wait to those of other roles that do not."""
        if not self._parts or any(self._states[rank].advanced for rank in self._leaders):
            return blame
        if not any(self._parts[rank].trains for rank in self._leaders):
            stuck = self._stuck_at_work()
            return Blame("blocked", stuck) if stuck and "work" in self._waits.values() else blame
        suspects = set(blame.ranks if blame else self._leaders).intersection(self._leaders)
        if not (suspects and all(self._waits[rank] for rank in suspects)):
            return blame
        others = [r for r in self._parts if r not in self._leaders and not self._states[r].unseen]
        # The chain ends at what runs, or else at what waits for something other than work.
        for wait in (None, "signal", "reply"):
            if ends := [rank for rank in others if self._waits[rank] == wait]:
                return Blame("absent", [r for r in ends if self._parts[r].has_model] or ends)
        return blame

    def role_of(self, rank: int) -> str | None:
        has_several = len({part.role for part in self._parts.values()}) > 1
        return self._parts[rank].role if has_several and rank in self._parts else None

    def _stuck_at_work(self) -> list[int]:
        return [
            rank
            for rank, part in self._parts.items()
            if (part.leads or part.has_model) and self._states[rank].stuck
            if self._waits[rank] not in ("work", "peers")
        ]


def _awaited(state: RankState) -> Awaited | None:
    thread = state.last.thread if state.last else None
    wait = awaited(state.stack, is_reading=bool(thread and is_read(thread.kernel_wait)))
    return wait or ("peers" if state.waiting == Waiting.YES else None)
