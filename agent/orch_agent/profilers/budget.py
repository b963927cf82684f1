"""Keeps a trace within its budgets of events, pause and disk, also in the middle of a step.

Kineto cannot count events while it runs. So a trial step is traced and dropped to measure what a
step holds, and any time that the trial does not account for is charged at an upper bound.
"""

from __future__ import annotations

import ctypes
import math
import time
from typing import Any

from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.profilers.base import scratch_free_bytes

# A loop of the smallest operators has made 4.1 million events a second, on a Zen 5 core.
_MAX_EVENTS_PER_S = 5_000_000
# While it is recorded, an operator holds 200 to 280 bytes of the heap, and a kernel fewer.
_MIN_HEAP_BYTES_PER_EVENT = 150
# In the file, an event takes 250 to 700 bytes.
_FILE_BYTES_PER_EVENT = 700
# Stopping a trace and counting its events has taken up to 15 us an event.
_TRIAL_PAUSE_S_PER_EVENT = 30e-6
# A core that makes events faster also stops them faster, so this holds on any.
_TRIAL_PAUSE_PER_BUSY_TIME = 30
_FEWEST_TRIAL_EVENTS = 5000
# Writing a trace takes up to 1.4 times as long as stopping it, and a large one is slower still.
_PAUSE_PER_TRIAL_STOP = 2
# A small trial's stop is mostly fixed cost, so it is pooled with this many events at a usual cost.
_POOLED_EVENTS, _USUAL_PAUSE_S_PER_EVENT = 2000, 10e-6
# A trace cannot stop inside backward(), which makes about twice the forward pass's events.
_SHARE_BEFORE_CUT = 1 / 3
_USUAL_STEP_SLACK = 1.25
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.001, 0.01

_EVENTS = "the event budget (--max-events)"
_PAUSE = "the pause budget (--max-pause)"
_DISK = "the disk budget (--max-disk, or free space)"


class Budget:
    """How many events a trace may hold: first the trial step, and after `learn` the window."""

    def __init__(self, plan: CapturePlan) -> None:
        self._plan = plan
        self._disk_bytes = min(plan.max_bytes, scratch_free_bytes() // 2)
        events = min(plan.max_events, plan.max_pause_s / _TRIAL_PAUSE_S_PER_EVENT)
        self._allowed, self.name = max(events, _FEWEST_TRIAL_EVENTS), _PAUSE
        self._rate = float(_MAX_EVENTS_PER_S)
        # A trial that has been busy for less than this is within the budgets, whatever it did.
        self._safe_s = min(
            plan.max_events / self._rate, plan.max_pause_s / _TRIAL_PAUSE_PER_BUSY_TIME
        )
        self._step_events = 0.0
        self._unmetered_s = 0.0
        self._spent = 0.0
        self._meter: _Meter | None = None

    @property
    def poll_s(self) -> float:
        """The interval at which to call `is_spent`."""
        return min(max(self._allowed / self._rate / 8, _SHORTEST_POLL_S), _LONGEST_POLL_S)

    def begin_step(self) -> None:
        spent = self._spent_by_steps()
        heap_bytes = self._meter.heap_bytes if self._meter else _heap_bytes()
        self._meter, self._spent = _Meter(self._rate, self._unmetered_s, heap_bytes), spent

    def is_spent(self) -> bool:
        """Return whether the current step has used up what is left. Any thread may ask."""
        meter = self._meter
        room = self._allowed - self._spent - (self._step_events if self._unmetered_s else 0)
        return meter is not None and meter.busy_s() >= self._safe_s and meter.exceeds(room)

    def fits_another_step(self) -> bool:
        return self._spent_by_steps() + self._step_events * _USUAL_STEP_SLACK <= self._allowed

    def usage(self) -> tuple[float, float]:
        """Return how long the current step has been busy, and the most events it can have made."""
        return (self._meter.busy_s(), self._meter.most_events()) if self._meter else (0, 0)

    def learn(
        self, events: int, stop_s: float, step_s: float, cut_at: tuple[float, float] | None
    ) -> None:
        """Size the window's budget by the trial. `cut_at` is the `usage` at which that was cut."""
        plan, events = self._plan, max(events, 1)
        pause_s = stop_s * _PAUSE_PER_TRIAL_STOP + _POOLED_EVENTS * _USUAL_PAUSE_S_PER_EVENT
        self._allowed, self.name = min(
            (plan.max_events, _EVENTS),
            (plan.max_pause_s / pause_s * (events + _POOLED_EVENTS), _PAUSE),
            (self._disk_bytes / _FILE_BYTES_PER_EVENT, _DISK),
        )
        self._meter, self._spent, self._safe_s = None, 0, 0
        traced_s, most_events = cut_at or (step_s, step_s * _MAX_EVENTS_PER_S)
        self._step_events = events * max(step_s / max(traced_s, 1e-6), 1)
        fits = self._step_events <= self._allowed
        if fits and cut_at is None:
            self._unmetered_s = step_s * _USUAL_STEP_SLACK
            return
        # Assume twice the rate that the trial showed while it was making events.
        self._rate = _MAX_EVENTS_PER_S * min(2 * events / max(most_events, 1), 1)
        if not fits:
            self._allowed *= _SHARE_BEFORE_CUT
            if self._allowed < self._rate * _SHORTEST_POLL_S:
                raise Refused(
                    f"one step has about {self._step_events:,.0f} events, and {self.name} is too "
                    "small even for a part of it"
                )

    def _spent_by_steps(self) -> float:
        """Return the events so far, at a boundary."""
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
