"""Turns the monotonic clock into Unix time, and times garbage collections on it."""

from __future__ import annotations

import functools
import gc
from collections import deque
from itertools import repeat, takewhile
from operator import itemgetter
from typing import Any

from orch_agent.errors import suppress_own
from orch_agent.native import time

# The start and the duration in ns, and the cause.
Pause = tuple[int, int, str]

_MAX_GC_PAUSES = 8192
_MIN_GC_PAUSE_NS = 100_000
_CLOCK_TOLERANCE_NS = 5_000_000


class Clock:
    """Unix time that moves with the monotonic clock, whatever is done to the wall clock later."""

    def __init__(self) -> None:
        self._offset_ns = _wall_offset_ns()

    def unix_ns(self, monotonic_ns: int) -> int:
        return monotonic_ns + self._offset_ns

    def now_ns(self) -> int:
        return self.unix_ns(time.monotonic_ns())

    def wall_was_set(self) -> bool:
        """Return whether the wall clock has jumped since this clock was made."""
        return abs(_wall_offset_ns() - self._offset_ns) > _CLOCK_TOLERANCE_NS


def _wall_offset_ns() -> int:
    # Being preempted between the two readings can only lower the difference, so take the largest.
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))


class GcWatch:
    """Times garbage collections, with no Python code in its callbacks.

    Python drops an exception that a gc callback raises. A signal that comes during a collection
    is handled in the next Python code to run, so a callback in Python would lose the job's Ctrl-C.
    """

    def __init__(self) -> None:
        self.unsorted: deque[tuple[int, int, Any]] = deque(maxlen=_MAX_GC_PAUSES)
        self._pauses: deque[Pause] = deque(maxlen=_MAX_GC_PAUSES)

    def start(self) -> None:
        infos: dict[str, Any] = {"start": {"generation": 0}}
        starts_ns = deque([time.monotonic_ns()], maxlen=1)
        now_ns = iter(time.monotonic_ns, None)
        latest_start_ns = map(itemgetter(0), repeat(starts_ns))
        finished = zip(latest_start_ns, now_ns, map(infos.get, repeat("start")))
        # A callback is called with a phase, "start" or "stop", and `getattr` then reads the
        # property of that name. Each reading advances one of these iterators by one item.
        phases = {
            "start": map(starts_ns.append, now_ns),
            "stop": map(self.unsorted.append, finished),
        }
        properties = {name: property(functools.partial(next, it)) for name, it in phases.items()}
        gc.callbacks.append(infos.__setitem__)
        gc.callbacks.append(functools.partial(getattr, type("Phases", (), properties)()))

    def sort(self) -> None:
        """Keep the collections that are long enough to matter, before others crowd them out."""
        with suppress_own(IndexError):  # Another thread took the last one.
            while self.unsorted:
                start_ns, end_ns, info = self.unsorted.popleft()
                if end_ns - start_ns >= _MIN_GC_PAUSE_NS:
                    self._pauses.append((start_ns, end_ns - start_ns, f"gen{info['generation']}"))

    def pauses(self) -> list[Pause]:
        self.sort()
        return sorted(snapshot(self._pauses))

    def time_between_ns(self, start_ns: int, end_ns: int) -> int:
        recent = takewhile(lambda pause: pause[0] >= start_ns, reversed(snapshot(self._pauses)))
        return sum(duration_ns for began_ns, duration_ns, _ in recent if began_ns < end_ns)


def snapshot(items: deque[Any]) -> list[Any]:
    """Copy a deque that another thread, or a collection on this one, may append to."""
    while True:
        with suppress_own(RuntimeError):
            return list(items)


def pause_json(pause: Pause, clock: Clock) -> dict[str, Any]:
    start_ns, duration_ns, what = pause
    return {"start_ns": clock.unix_ns(start_ns), "duration_ns": duration_ns, "what": what}
