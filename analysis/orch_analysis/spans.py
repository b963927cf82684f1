"""Sets of time intervals, each stored as a pair of arrays, and helpers for such arrays.

A trace's reduction makes hundreds of numpy calls however short the trace is. The helpers
stand in for numpy functions that spend microseconds in Python before they do any work.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Spans(NamedTuple):
    """Half-open intervals in nanoseconds, sorted and disjoint. Build them with `union`."""

    start: Ints
    end: Ints

    @classmethod
    def union(cls, start: Ints, end: Ints) -> Self:
        if not len(start):
            return cls(start, end)
        order = start.argsort(kind="stable")
        order = order[(end > start)[order]]
        start, reach = start[order], np.maximum.accumulate(end[order])
        # Whether there is a gap before each interval, and one after the last.
        gaps = np.empty(len(order) + 1, dtype=bool)
        gaps[0], gaps[1:-1], gaps[-1] = True, start[1:] > reach[:-1], True
        return cls(start[gaps[:-1]], reach[gaps[1:]])

    @classmethod
    def of_segments(cls, edges: Ints, chosen: Mask) -> Self:
        """Return the union of the chosen segments between `edges`, which must strictly increase."""
        padded = np.zeros(len(chosen) + 2, dtype=bool)
        padded[1:-1] = chosen
        flips = rows_where(padded[1:] != padded[:-1])
        return cls(edges[flips[::2]], edges[flips[1::2]])

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, int]]) -> Self:
        start, end = np.array(list(pairs), dtype=np.int64).reshape(-1, 2).T
        return cls.union(start, end)

    @property
    def total_ns(self) -> int:
        return int((self.end - self.start).sum())

    def covers(self, times: Ints) -> Mask:
        if not len(self.start):
            return np.zeros(len(times), dtype=bool)
        at = self.start.searchsorted(times, side="right") - 1
        covered: Mask = (at >= 0) & (times < self.end[at])
        return covered

    def time_before(self, times: Ints) -> Ints:
        """Return how many nanoseconds of the set lie before each time."""
        if not len(self.start):
            return np.zeros(times.shape, dtype=np.int64)
        times = np.maximum(times, self.start[0])
        at = self.start.searchsorted(times, side="right") - 1
        before: Ints = (self.end - self.start).cumsum()[at] - np.maximum(self.end[at] - times, 0)
        return before

    def time_between(self, since: Ints, until: Ints) -> Ints:
        """Return how many nanoseconds of the set lie between each pair of times."""
        before = self.time_before(np.array([since, until]))
        between: Ints = before[1] - before[0]
        return between

    def __and__(self, other: "Spans") -> "Spans":
        edges = distinct(*self, *other)
        return Spans.of_segments(edges, self.covers(edges[:-1]) & other.covers(edges[:-1]))

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def coarsened(self, least_ns: int) -> "Spans":
        """Return the set without its gaps of less than that time, and then without such spans."""
        start, end = Spans.union(self.start, self.end + least_ns)
        is_long = end - start >= 2 * least_ns
        return Spans(start[is_long], end[is_long] - least_ns)

    def overlap_ns(self, other: "Spans") -> int:
        return int(self.time_between(*other).sum())


NO_ROWS: Ints = np.zeros(0, dtype=np.int64)
NO_SPANS = Spans(NO_ROWS, NO_ROWS)
NEVER: Ints = np.array([np.iinfo(np.int64).max])
"""One time that is later than any other, to end a column that is searched."""


def covered_ns(start: Ints, end: Ints, firsts: Ints) -> Ints:
    """Return the time that each group of intervals covers. The groups begin at rows `firsts`."""
    totals = np.zeros(len(firsts), dtype=np.int64)
    for groups, rows in by_size(firsts, len(start)):
        rows = np.take_along_axis(rows, start[rows].argsort(axis=1), axis=1)
        since, until = start[rows], np.maximum(start[rows], end[rows])
        since[:, 1:] = np.maximum(since[:, 1:], np.maximum.accumulate(until, axis=1)[:, :-1])
        totals[groups] = (until - since).clip(min=0).sum(axis=1)
    return totals


def by_size(firsts: Ints, count: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield the groups of each size, and a matrix of their rows, so that numpy takes them at once.

    The groups divide `count` rows among them, and begin at rows `firsts`.
    """
    sizes = np.diff(firsts, append=count)
    for size in distinct(sizes).tolist():
        groups = rows_where(sizes == size)
        yield groups, firsts[groups, None] + np.arange(size)


def latest_before(marks: Ints, times: Ints, default: Ints) -> Ints:
    """Return the last of the sorted `marks` before each time, or else its `default`."""
    if not len(marks):
        return default
    at = marks.searchsorted(times) - 1
    return np.where(at >= 0, marks[at], default)


def rows_where(flags: Mask | NDArray[np.integer]) -> Ints:
    """Return the indices of the true or nonzero flags, as `np.flatnonzero` does."""
    return flags.nonzero()[0]


def in_order(*parts: Ints) -> Ints:
    """Return the values of all the parts in one sorted array."""
    values = np.concatenate(parts)
    values.sort()
    return values


def distinct(*parts: Ints) -> Ints:
    """Return the sorted distinct values. `np.unique` is several times slower on timestamps."""
    ordered = in_order(*parts)
    return ordered[changes(ordered)]


def lengths(edges: Ints) -> Ints:
    """Return the distance from each edge to the next, as `np.diff` does."""
    return edges[1:] - edges[:-1]


def changes(values: Ints) -> Mask:
    """Return whether each value differs from the one before it. The first does."""
    differs = np.empty(len(values), dtype=bool)
    differs[:1], differs[1:] = True, values[1:] != values[:-1]
    return differs


def is_any(values: NDArray[np.integer], first: int, *others: int) -> Mask:
    """Return whether each value is one of a few. `np.isin` takes long to choose its method.

    Use it for a single member of an enum too: numpy would widen the values to 64 bits to compare.
    """
    found: Mask = values == int(first)
    for one in others:
        found |= values == int(one)
    return found
