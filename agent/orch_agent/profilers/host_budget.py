"""Estimates the events in a trace of the host alone, from CPU time and the growth of the heap.

Any time that the trial does not account for is charged at an upper bound.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.native import time
from orch_agent.profilers.budget import (
    MAX_EVENTS_PER_S,
    SHARE_BEFORE_CUT,
    SHORTEST_POLL_S,
    USUAL_STEP_SLACK,
    Budget,
    Usage,
)

# While it is recorded, an operator holds 200 to 280 bytes of the heap, and a kernel fewer.
_MIN_HEAP_BYTES_PER_EVENT = 150


class HostBudget(Budget):
    def __init__(self, plan: CapturePlan) -> None:
        super().__init__(plan)
        self._unmetered_s = 0.0
        self._meter: _Meter | None = None

    def begin_step(self) -> None:
        spent = self._spent_by_steps()
        heap_bytes = self._meter.heap_bytes if self._meter else _heap_bytes()
        self._meter, self._spent = _Meter(self._rate, self._unmetered_s, heap_bytes), spent

    def is_spent(self) -> bool:
        meter = self._meter
        room = self._allowed - self._spent - (self._step_events if self._unmetered_s else 0)
        return meter is not None and meter.busy_s() >= self._safe_s and meter.exceeds(room)

    def usage(self) -> Usage:
        meter = self._meter
        return Usage(meter.busy_s(), meter.most_events()) if meter else Usage(0, 0)

    def _calibrate(self, events: int, whole: Usage, cut_at: Usage | None) -> None:
        self._meter, step_s = None, whole.busy_s
        traced_s, most_events = cut_at or (step_s, step_s * MAX_EVENTS_PER_S)
        self._step_events = events * max(step_s / max(traced_s, 1e-6), 1)
        fits = self._step_events <= self._allowed
        if fits and cut_at is None:
            self._unmetered_s = step_s * USUAL_STEP_SLACK
            return
        # Assume twice the rate that the trial showed while it was making events.
        self._rate = MAX_EVENTS_PER_S * min(2 * events / max(most_events, 1), 1)
        if not fits:
            self._allowed *= SHARE_BEFORE_CUT
            if self._allowed < self._rate * SHORTEST_POLL_S:
                raise Refused(self._too_small())

    def _counted_events(self) -> float:
        meter = self._meter
        return 0 if meter is None or meter.heap_bytes is None else self._spent + meter.most_events()

    def _spent_by_steps(self) -> float:
        if self._meter is None:
            return 0
        events = self._meter.most_events() + (self._step_events if self._unmetered_s else 0)
        # The step's tensors have been freed by now, and its events have not.
        return self._spent + max(self._step_events, min(events, self._meter.events_held()))


class _Meter:
    """An upper bound on the events made in one step, after its first `unmetered_s`.

    Events take CPU time to make and heap to hold, so a step that sleeps, spins or runs plain Python
    is charged next to nothing.
    """

    def __init__(self, rate: float, unmetered_s: float, heap_bytes: int | None) -> None:
        self.heap_bytes = self._earlier_bytes = heap_bytes
        """The latest reading. At first it is from the end of an earlier step, or the start."""
        self._rate, self._unmetered_s = rate, unmetered_s
        self._began_s, self._began_cpu_s = time.monotonic(), time.process_time()
        # The bound at this step's first reading of the heap, and that reading.
        self._first: tuple[float, int] | None = None
        # By how much the latest reading lowered the bound by time.
        self._overestimate = 0.0

    def busy_s(self) -> float:
        return min(time.monotonic() - self._began_s, time.process_time() - self._began_cpu_s)

    def exceeds(self, events: float) -> bool:
        # Reading the heap locks it, so after the first time that is done only when it decides.
        may_exceed = self._first is None or self._by_time() - self._overestimate > events
        return may_exceed and self.most_events() > events

    def most_events(self) -> float:
        by_time = self._by_time()
        if by_time and self.heap_bytes is not None:
            self.heap_bytes = now = _heap_bytes() or 0
            # The first reading comes late if the job held the GIL, as a garbage collection does.
            self._first = self._first or (min(by_time, self.events_held()), now)
            earlier, first_bytes = self._first
            self._overestimate = max(by_time - earlier - _events_in(now - first_bytes), 0)
        return by_time - self._overestimate

    def events_held(self) -> float:
        """Return how many events fit in what the heap has grown by, up to the latest reading."""
        if self.heap_bytes is None or self._earlier_bytes is None:
            return math.inf
        return _events_in(self.heap_bytes - self._earlier_bytes)

    def _by_time(self) -> float:
        return max(self.busy_s() - self._unmetered_s, 0) * self._rate


def _events_in(grown_bytes: int) -> float:
    return max(grown_bytes, 0) / _MIN_HEAP_BYTES_PER_EVENT


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


_MAPPED, _IN_USE = 4, 7
_process, _glibc = ctypes.CDLL(None), ctypes.CDLL("libc.so.6")


def _heap_bytes() -> int | None:
    """Return how much of glibc's heap is in use, or None if the job has another allocator."""
    read = getattr(_glibc, "mallinfo2", None)
    if read is None or _address(_process.malloc) != _address(_glibc.malloc):
        return None
    read.restype = _HeapInfo
    counts = read().counts
    return int(counts[_MAPPED] + counts[_IN_USE])


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
