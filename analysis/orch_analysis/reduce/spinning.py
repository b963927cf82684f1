"""Finds the idle time of a loop that polls for work and never sleeps, as SGLang's scheduler does.

Between its polls such a loop does its housekeeping, which would pass for work.
"""

from collections import Counter, defaultdict
from itertools import groupby, pairwise, takewhile

import numpy as np

from orch_analysis.schema.stacks import Frame, Place, Stack
from orch_analysis.spans import Ints
from orch_analysis.stacks.code import is_called_from_native

# Work keeps a loop from polling for this many samples at a time, and for this many in all.
# py-spy drops samples, so that one alone can look long.
_AT_A_TIME, _IN_ALL = 5, 20

Line = Frame | None


def without_spinning(at: Ints, stacks: list[Stack], places: list[Place], period: float) -> Ints:
    """Return `at` with each poll extended up to the work on either side of it.

    `at` gives each tick's stack and place, or -1. `period` is the ticks between two samples.
    """
    lines = _loop_lines(stacks)
    is_poll = np.array([*(place.hint == "work" for place in places), False])
    seen = [None if is_poll[n] else lines[n] for n in at[at >= 0] if lines[n] or is_poll[n]]
    hints = [(line, place.hint) for line, place in zip(lines, places, strict=True)]
    known: set[Line] = {line for line, hint in hints if line and hint in ("model", "asleep")}
    working = _working(seen, known, period)
    works = (line in working if line else hint == "model" for line, hint in hints)
    is_clear = (is_poll | np.array([*works, False]))[at]
    clear = np.flatnonzero(is_clear)
    following = np.searchsorted(clear, np.arange(len(at)))
    before, after = (at[clear.take(following + offset, mode="clip")] for offset in (-1, 0))
    return np.select([is_clear, is_poll[before], is_poll[after]], [at, before, after], at)


def _loop_lines(stacks: list[Stack]) -> list[Line]:
    """Return each stack's line in the innermost function that they all share.

    So quick a loop often changes under py-spy, which then gets only a stack's innermost frames.
    Those have no such line.
    """
    whole = {stack for stack in stacks if not is_called_from_native(stack)}
    levels = ({frame.function for frame in level} for level in zip(*whole, strict=False))
    depth = len(list(takewhile(lambda functions: len(functions) == 1, levels)))
    return [stack[depth - 1] if stack in whole else None for stack in stacks]


def _working(ticks: list[Line], known: set[Line], period: float) -> set[Line]:
    """Return the `known` lines of work, and those that mostly follow one or are far from a poll.

    `ticks` has None for a poll.
    """
    spells: dict[Line, list[float]] = defaultdict(list)
    for spell in (list(run) for is_between, run in groupby(ticks, bool) if is_between):
        for line in set(spell):
            spells[line].append(len(spell) / period)
    lines = [line for line, _ in groupby(ticks)]
    visits, follows = Counter(lines), Counter(b for a, b in pairwise(lines) if a in known)
    return known | {
        line
        for line, own in spells.items()
        if follows[line] > visits[line] / 3
        or (np.percentile(own, 25) >= _AT_A_TIME and ticks.count(line) >= _IN_ALL * period)
    }
