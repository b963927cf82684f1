"""Estimates the events in a GPU job's trace from its allocator's count of allocations.

A rank that waits for its GPU spins, and CUPTI's buffers come and go on the heap. So CPU time and
the heap, which serve without a GPU, say nothing here.
"""

from __future__ import annotations

from typing import NamedTuple

from orch_agent import memory
from orch_agent.cuda import Gpu, Graphs
from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.native import time
from orch_agent.profilers.budget import (
    POOLED_EVENTS,
    SHARE_BEFORE_CUT,
    USUAL_STEP_SLACK,
    Budget,
    Usage,
)

# Seven jobs on an H100, from decoding to a large MLP, made 5 to 11 events for each allocation.
_EVENTS_PER_ALLOCATION = 11
# A replay allocates nothing. This guess holds only until the trial has been counted.
_EVENTS_PER_REPLAY = 1000
# The trial needs only a fair sample, and stopping this many takes a quarter of a second.
_MOST_TRIAL_EVENTS = 25_000
# A host that launches kernels makes about this many in a second, until the trial shows its rate.
_USUAL_EVENTS_PER_S = 250_000
# About as many as such a host makes before a cut takes effect.
_FEWEST_EVENTS = 2500
# Operators on the CPU allocate nothing on the GPU, so a flood of them shows only in the process's
# memory. This much of its growth may be CUPTI's buffers and a batch.
_OTHER_BYTES, _BYTES_PER_EVENT = 64 << 20, 250


class _Mark(NamedTuple):
    time_s: float
    events: float


class GpuBudget(Budget):
    # On an H100's host, writing a trace took under half as long as stopping it.
    _pause_per_trial_stop = 1.3

    def __init__(self, plan: CapturePlan, gpu: Gpu, graphs: Graphs) -> None:
        super().__init__(plan)
        self._gpu, self._graphs = gpu, graphs
        self._allowed = min(self._allowed, _MOST_TRIAL_EVENTS)
        self._rate, self._scale = _USUAL_EVENTS_PER_S, 1.0
        self._usual_s = 0.0
        self._began: _Mark | None = None
        self._resident_bytes: int | None = None

    def begin_step(self) -> None:
        self._spent = self._spent_by_steps()
        self._began, self._resident_bytes = self._mark(), None

    def usage(self) -> Usage:
        now, began = self._mark(), self._began
        if began is None:
            return Usage(0, 0)
        return Usage(now.time_s - began.time_s, (now.events - began.events) * self._scale)

    def is_spent(self) -> bool:
        began = self._began
        if began is None or time.monotonic() - began.time_s < self._safe_s:
            return False
        busy_s, events = self.usage()
        return self._spent + events > self._allowed or (
            busy_s > self._usual_s and self._events_in_memory() > self._limit
        )

    def _events_in_memory(self) -> float:
        """Return how many events fit in what the process has gained since this was first asked."""
        now = memory.resident_bytes("self") or 0
        before = self._resident_bytes = self._resident_bytes or now
        return (now - before - _OTHER_BYTES) / _BYTES_PER_EVENT

    def _calibrate(self, events: int, whole: Usage, cut_at: Usage | None) -> None:
        traced_s, guessed = cut_at or whole
        self._rate = max(self._rate, events / max(traced_s, 1e-6))
        scale = (events + POOLED_EVENTS) / (guessed + POOLED_EVENTS)
        # Loading on the training thread comes first, and makes events with no allocation.
        self._step_events = events + max(whole.events - guessed, 0) * min(scale, 1)
        self._scale = self._step_events / whole.events if whole.events else 1
        self._usual_s, self._began = whole.busy_s * USUAL_STEP_SLACK, None
        if self._step_events > self._allowed:
            self._allowed *= SHARE_BEFORE_CUT
            if self._allowed < _FEWEST_EVENTS:
                raise Refused(self._too_small())

    def _spent_by_steps(self) -> float:
        return self._spent + max(self.usage().events, self._step_events) if self._began else 0

    def _counted_events(self) -> float:
        return self._spent + self.usage().events

    def _mark(self) -> _Mark:
        allocations = self._gpu.counters().get("gpu_allocations", 0)
        events = allocations * _EVENTS_PER_ALLOCATION + self._graphs.replays * _EVENTS_PER_REPLAY
        return _Mark(time.monotonic(), events)
