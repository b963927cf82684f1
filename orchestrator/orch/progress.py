"""How far a session has come."""

from msgspec import Struct

from orch_storage.manifest import FINAL_STATES, State
from orch_workers.task import RankProgress


class Progress(Struct, kw_only=True):
    id: str
    status: State
    detail: str | None = None
    """What it is waiting for, or why it failed."""
    steps: int | None = None
    """How many each rank is to record."""
    ranks: list[RankProgress] = []
    is_stored: bool = True
    """False if it failed because the store is away, which therefore does not know yet."""

    @property
    def is_final(self) -> bool:
        return self.status in FINAL_STATES

    @property
    def has_begun(self) -> bool:
        """Every rank is recording, or has been."""
        early = ("waiting", "armed", "lead_in", "warming_up")
        return self.is_final or (bool(self.ranks) and all(r.state not in early for r in self.ranks))
