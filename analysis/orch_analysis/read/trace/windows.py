"""Sorts trace files into windows: at most one file for each rank, all of the same steps."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from msgspec import Struct

from orch_analysis.errors import InputError
from orch_analysis.read.trace.model import STEP_PREFIX, Kind, Trace
from orch_analysis.read.trace.ranks import BY_ORDER
from orch_analysis.spans import is_any, rows_where
from orch_analysis.wording import some_of

# Two processes that recorded this close together are ranks of one job, not two runs.
_SAME_RUN_NS = 60 * 10**9


class Recording(Struct, frozen=True, kw_only=True):
    """The facts about one file that are needed to place it among the others."""

    name: str
    rank: int | None
    start_ns: int
    end_ns: int
    steps: frozenset[int]
    process: tuple[str | None, int | str]
    checksum: int
    cut_off: bool

    def gap_ns(self, other: "Recording") -> int:
        """Return the time between the two recordings, which is negative if they overlap."""
        return max(self.start_ns, other.start_ns) - min(self.end_ns, other.end_ns)

    def steps_differ(self, other: "Recording") -> bool:
        return bool(self.steps and other.steps and self.steps.isdisjoint(other.steps))


Window = dict[int, Recording]


def step_spans(trace: Trace) -> list[tuple[int, int, int]]:
    """Return each step's number, start and end."""
    numbers = {
        index: int(digits)
        for index, name in enumerate(trace.names)
        if name.startswith(STEP_PREFIX) and (digits := name[len(STEP_PREFIX) :][:18]).isdecimal()
    }
    rows = rows_where(is_any(trace.kind, Kind.ANNOTATION))
    columns = (trace.name[rows], trace.start_ns[rows], trace.duration_ns[rows])
    return [
        (numbers[name], start, start + duration)
        for name, start, duration in zip(*(column.tolist() for column in columns), strict=True)
        if name in numbers
    ]


def recording_of(trace: Trace, name: str, rank: int | None) -> Recording:
    steps = step_spans(trace)
    on_host = is_any(trace.kind, Kind.OPERATOR, Kind.ANNOTATION)
    return Recording(
        name=name,
        rank=rank,
        start_ns=min((start for _, start, _ in steps), default=int(trace.start_ns.min())),
        end_ns=max((end for _, _, end in steps), default=int(trace.start_ns.max()) + 1),
        steps=frozenset(number for number, _, _ in steps),
        process=(trace.metadata.host, trace.tracks[trace.track[on_host.argmax()]].pid),
        checksum=zlib.crc32(trace.duration_ns.data, zlib.crc32(trace.start_ns.data)),
        cut_off=trace.cut_off,
    )


def sort_into_windows(recordings: Sequence[Recording], warnings: list[str]) -> list[Window]:
    """Return the windows, oldest first. Raise InputError if two processes claim one rank."""
    by_rank: defaultdict[int, list[Recording]] = defaultdict(list)
    for recording in _with_rank(recordings, warnings):
        by_rank[recording.rank or 0].append(recording)
    distinct = {rank: _distinct(files, warnings) for rank, files in by_rank.items()}
    windows: list[Window] = []
    # A window is judged by its first file, so that should be a whole one from a rank with many.
    for rank in sorted(distinct, key=lambda r: (-len(distinct[r]), distinct[r][0].cut_off, r)):
        _place(rank, distinct[rank], windows)
    return sorted(windows, key=lambda w: (first_of(w).start_ns, min(first_of(w).steps, default=0)))


def first_of(window: Window) -> Recording:
    return next(iter(window.values()))


def _with_rank(recordings: Sequence[Recording], warnings: list[str]) -> Iterable[Recording]:
    ranked = [recording for recording in recordings if recording.rank is not None]
    unranked = [recording.name for recording in recordings if recording.rank is None]
    if not ranked:
        warnings.append(f"Nothing gives the rank of {some_of(unranked)}: taken as rank 0.")
        return recordings
    if unranked:
        warnings.append(f"Left out {some_of(unranked)}: no rank is given. See --rank-from.")
    return ranked


def _distinct(files: list[Recording], warnings: list[str]) -> list[Recording]:
    """Return one rank's files without copies. They must all differ in time or in steps."""
    originals: dict[tuple[int, frozenset[int]], Recording] = {}
    for file in sorted(files, key=lambda file: file.cut_off):
        original = originals.setdefault((file.checksum, file.steps), file)
        if original is not file:
            warnings.append(f"Left out {file.name}: it has the same events as {original.name}.")
    for a, b in combinations(originals.values(), 2):
        if _clash(a, b):
            claim = "give no rank" if a.rank is None else f"are both rank {a.rank}"
            raise InputError(
                f"{a.name} and {b.name} {claim} and cover the same time. Name only one, or give "
                f"each its rank with --rank-from {BY_ORDER} or --rank-from PATTERN."
            )
    return list(originals.values())


def _clash(a: Recording, b: Recording) -> bool:
    if a.process == b.process:
        return a.gap_ns(b) < 0 and not a.steps_differ(b)
    return a.gap_ns(b) < (_SAME_RUN_NS if a.rank is None else 0)


def _place(rank: int, files: list[Recording], windows: list[Window]) -> None:
    """Add each file to the window that it fits best, or start a new window for it.

    Clocks may be skewed and step counts may drift, so agreement on either is enough.
    """
    fits = [
        (_misfit(file, first), number, index)
        for number, first in enumerate(map(first_of, windows))
        for index, file in enumerate(files)
        if not file.steps_differ(first) or _mostly_overlap(file, first)
    ]
    unplaced = dict(enumerate(files))
    for _, number, index in sorted(fits):
        if index in unplaced and rank not in windows[number]:
            windows[number][rank] = unplaced.pop(index)
    windows.extend({rank: file} for file in unplaced.values())


def _misfit(a: Recording, b: Recording) -> tuple[bool, int]:
    return a.steps_differ(b), abs(a.start_ns - b.start_ns)


def _mostly_overlap(a: Recording, b: Recording) -> bool:
    """Return whether over half of the shorter overlaps. Consecutive windows overlap a little."""
    return -2 * a.gap_ns(b) > min(a.end_ns - a.start_ns, b.end_ns - b.start_ns)
