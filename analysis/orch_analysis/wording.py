"""Formats figures, ranks and names for people, the same way in every output."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

NOT_MEASURED = "-"
MAX_RUNS = 8

# Control characters, which a terminal obeys, and marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with its unsafe characters written as escapes."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float | None) -> str:
    """Return the value to about three significant digits, and never with an exponent."""
    if value is None:
        return NOT_MEASURED
    size = abs(value)
    decimals = 0 if size >= 100 or not size else 1 if size >= 10 else 2 if size >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def byte_size(count: float | None) -> str:
    if count is None:
        return NOT_MEASURED
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{number(count / size)} {unit}"
    return f"{count:.0f} B"


def ms(value: float) -> str:
    return f"{value:.1f} ms" if value < 1000 else f"{value:,.0f} ms"


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit that it fills twice, such as `3.5 h`."""
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60), ("s", 0.5)):
        if seconds >= 2 * size:
            return f"{seconds / max(size, 1):.1f} {unit}"
    return ms(seconds * 1000)


def format_ranks(ranks: Iterable[int]) -> str:
    """Return all the ranks as `--ranks` takes them, such as `0-3,8`."""
    return ranges(ranks, limit=None).replace(" ", "")


def ranges(numbers: Iterable[int], limit: int | None = 6) -> str:
    """Return text such as `0-3, 8`. Past `limit` ranges, the rest are only counted."""
    runs, rest = _runs(numbers, limit)
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{text} +{rest:,} more" if rest else text


def name_ranks(ranks: Iterable[int]) -> str:
    """Return the ranks as they read in a sentence, such as `rank 3` or `ranks 0, 8-15`."""
    distinct = set(ranks)
    runs, rest = _runs(distinct, MAX_RUNS)
    parts = (f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs)
    return f"rank{'s' * (len(distinct) != 1)} {', '.join(parts)}" + f" and {rest} more" * (rest > 0)


def who(ranks: Iterable[int], world_size: int) -> str:
    """Return the ranks as a sentence's subject: `every rank`, or with none `the job`."""
    named = set(ranks)
    return (
        "every rank" if len(named) == world_size > 1 else name_ranks(named) if named else "the job"
    )


def _runs(numbers: Iterable[int], limit: int | None) -> tuple[list[list[int]], int]:
    """Return the first runs of consecutive numbers, and how many numbers come after them."""
    pairs = list(enumerate(sorted(set(numbers))))
    runs = [[n for _, n in run] for _, run in groupby(pairs, lambda pair: pair[1] - pair[0])]
    return runs[:limit], len(pairs) - sum(map(len, runs[:limit]))


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Return text such as `rank 3` or `steps 5-7`."""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct)}"


def shapes(tensors: Iterable[Sequence[int]]) -> str:
    """Return text such as `[8, 64] x [64, 32]`."""
    return " x ".join(str(list(shape)) for shape in tensors)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], limit: int = 3) -> str:
    """Return the first `limit` names, and a count of the rest."""
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def name_process(name: str, pid: int) -> str:
    """Name a process at the start of a sentence. One that is hidden from the job has pid 0."""
    return f"{name} (pid {pid})" if pid else capitalised(name)
