"""What a node's monitor is told of its ranks, and what it reports of them."""

from typing import NamedTuple

from msgspec import Struct

from orch_analysis.schema.roles import Part
from orch_analysis.schema.watch import Ending, Pulse
from orch_analysis.stacks.waits import Awaited
from orch_workers.discovery import RankProcess

Key = tuple[int, int]
"""A process's pid and start time."""


class Placement(NamedTuple):
    launch: str
    rank: int
    part: Part | None = None


class Orders(Struct, kw_only=True):
    """What the controller knows about a node's ranks."""

    store_url: str
    places: dict[Key, Placement]
    settled: set[str]
    """The launches that have ended and been judged."""


class RankReport(Struct, kw_only=True):
    process: RankProcess
    started_ns: int
    launch: str | None
    pulse: Pulse | None
    """Without its stack."""
    idle_s: float
    still_s: float
    awaits: Awaited | None = None
    ending: Ending | None


class NodeReport(Struct, kw_only=True):
    ranks: dict[Key, RankReport]
    gone: list[Key]
    """The processes in the orders that have ended with nobody following them."""
    is_behind: bool
    """The latest copy to the store failed."""
