"""Ranks and times as they read in a sentence."""

from collections.abc import Iterable
from itertools import groupby

MAX_RUNS = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """For instance `rank 3`, or `ranks 0, 8-15`."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[MAX_RUNS:]))
    listed = ", ".join(parts[:MAX_RUNS]) + (f" and {more} more" if more else "")
    return f"rank{'s' * (len(ordered) != 1)} {listed}"


def ms(value: float) -> str:
    return f"{value:.1f} ms" if value < 1000 else f"{value:,.0f} ms"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
