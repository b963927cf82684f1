"""The table of leaf frames: where the samples landed, and under which call of a library."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from msgspec import Struct

from orch_analysis.stacks.code import UserCode, origin
from orch_analysis.stacks.model import Frame, Role, Stack, Weights
from orch_analysis.stacks.profiles import Unit


class Place(Struct, kw_only=True):
    function: str
    file: str
    line: int | None

    @property
    def location(self) -> str:
        return Frame(self.function, self.file, self.line).location


class Leaf(Place, kw_only=True):
    share_pct: float
    samples: int | None
    """Raw files count samples. Sessions and chrometrace files give `time_ms` instead."""
    time_ms: float | None
    peers_pct: float | None
    """The same row's share of the peers' samples, in a comparison."""
    attributed_to: Place | None
    """The deepest frame in the named library or, with none named, in the user's own code."""
    callers: list[str] | None
    """Innermost first, where leaves are kept apart by caller."""


class LeafTable(Struct, kw_only=True):
    name: str
    rank: int | None
    role: Role
    leaf_count: int
    """Rows before any limit."""
    leaves: list[Leaf]


_Row = tuple[Stack, Frame | None]


class LeafCounter:
    """Turns stacks into rows, in one way for every table of a report."""

    def __init__(self, code: UserCode, unit: Unit, library: str | None, by_caller: bool) -> None:
        self._belongs = cache(code.owns if library is None else _in_library(library))
        self._unit = unit
        self._by_caller = by_caller

    def rows(self, weights: Weights, peers: Weights | None = None) -> list[Leaf]:
        """By share, or in a comparison by how far the share exceeds the peers'."""
        ours, theirs = self._count(weights), self._count(peers or Counter())
        total, peers_total = ours.total(), theirs.total()
        leaves = [
            self._leaf(row, weight, total, 100 * theirs[row] / peers_total if peers else None)
            for row, weight in ours.most_common()
        ]
        return sorted(leaves, key=lambda leaf: (leaf.peers_pct or 0) - leaf.share_pct)

    def _count(self, weights: Weights) -> Counter[_Row]:
        rows: Counter[_Row] = Counter()
        for stack, weight in weights.items():
            owner = next(filter(self._belongs, reversed(stack)), None)
            kept = stack if self._by_caller else stack[-1:]
            rows[tuple(map(shortened, kept)), owner and shortened(owner)] += weight
        return rows

    def _leaf(self, row: _Row, weight: int, total: int, peers_pct: float | None) -> Leaf:
        (*callers, leaf), owner = row
        return Leaf(
            **leaf._asdict(),
            share_pct=round(100 * weight / total, 2),
            samples=weight if self._unit == "samples" else None,
            time_ms=round(weight / 1e6, 3) if self._unit == "ns" else None,
            peers_pct=None if peers_pct is None else round(peers_pct, 2),
            attributed_to=Place(**owner._asdict()) if owner else None,
            callers=[frame.location for frame in reversed(callers)] if self._by_caller else None,
        )


def shortened(frame: Frame) -> Frame:
    """With a library's path starting at its package, wherever it is installed."""
    return frame._replace(file=origin(frame.file).path)


def _in_library(name: str) -> Callable[[Frame], bool]:
    """Matches whole names in a path: `torch` is not in torchvision, nor in a conda env `torch`."""
    wanted = "/" + name.removesuffix(".py").replace(".", "/").strip("/") + "/"
    return lambda frame: wanted in "/" + origin(frame.file).path.removesuffix(".py") + "/"
