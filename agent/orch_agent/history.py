"""A bounded memory of recent step boundaries and garbage collections."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Optional

# The step that begins, when, each group's sequence number, and the training thread's CPU time
# and run-queue wait. A plain tuple, because one is made at every step.
Boundary = tuple[int, int, dict[str, int], Optional[tuple[int, int]]]
# Start, duration and what it was.
Pause = tuple[int, int, str]

MAX_BOUNDARIES = 1024
_MAX_GC_PAUSES = 8192
_MIN_GC_PAUSE_NS = 100_000


class GcWatch:
    """An entry for `gc.callbacks`."""

    def __init__(self) -> None:
        self.pauses: deque[Pause] = deque(maxlen=_MAX_GC_PAUSES)
        self._start_ns = time.time_ns()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        now_ns = time.time_ns()
        if phase == "start":
            self._start_ns = now_ns
        elif now_ns - self._start_ns >= _MIN_GC_PAUSE_NS:
            duration_ns = now_ns - self._start_ns
            self.pauses.append((self._start_ns, duration_ns, f"gen{info['generation']}"))


def snapshot(items: deque[Any]) -> list[Any]:
    """Copies a deque that another thread, or a collection on this one, may append to."""
    while True:
        try:
            return list(items)
        except RuntimeError:
            continue


def thread_times() -> tuple[int, int] | None:
    """The calling thread's CPU time and run-queue wait, where the kernel keeps them."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            wait_ns = int(file.read().split()[1])
    except (OSError, IndexError, ValueError):
        return None
    return time.thread_time_ns(), wait_ns


def boundary_json(boundary: Boundary, step_offset: int = 0) -> dict[str, Any]:
    step, time_ns, sequences, times = boundary
    cpu_ns, wait_ns = times or (None, None)
    return {
        "step": step + step_offset,
        "time_ns": time_ns,
        "sequences": sequences,
        "cpu_ns": cpu_ns,
        "runqueue_wait_ns": wait_ns,
    }


def pause_json(pause: Pause) -> dict[str, Any]:
    return dict(zip(("start_ns", "duration_ns", "what"), pause))
