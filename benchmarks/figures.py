"""Prints a benchmark's figures beside their limits."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    limit: float | None
    detail: str = ""


def report(figures: Iterable[Figure]) -> int:
    """Returns the exit status: 1 if a limit was passed."""
    missed = False
    for what, value, limit, detail in figures:
        is_over = limit is not None and value > limit
        missed |= is_over
        verdict = "" if limit is None else f"limit {limit:<6.4g} {'MISSED' if is_over else 'ok'}"
        print(f"{what:<46}{value:>8.3g}  {verdict}  {detail}", flush=True)
    return int(missed)
