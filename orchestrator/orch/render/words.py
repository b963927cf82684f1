"""Figures and names as people read them. Every renderer words them the same way."""

import re
from collections.abc import Iterable
from itertools import groupby

NOT_MEASURED = "-"

# Control characters, which a terminal obeys, and marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float | None) -> str:
    """About three significant digits, and never an exponent."""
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


def ranges(numbers: Iterable[int], limit: int = 6) -> str:
    """For instance `0-3,8`. Past `limit` ranges, the rest are only counted."""
    pairs = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in groupby(pairs, lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:limit])
    rest = sum(map(len, runs[limit:]))
    return f"{text} +{rest:,} more" if rest else text


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """For instance `rank 3` or `steps 5-7`."""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
