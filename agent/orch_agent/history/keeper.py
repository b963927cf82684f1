"""Keeps the run's record up to date from a timer thread, which also samples the training thread.

The training thread only appends to queues. It takes no lock, and is sent no signal.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from itertools import islice, takewhile
from os import environ
from random import Random
from typing import Any

from orch_agent import memory, stacks, threads
from orch_agent.history.record import SAMPLE_GAP_NS, Record, is_long
from orch_agent.native import thread, time
from orch_agent.probes.base import Row
from orch_agent.probes.registry import Probes
from orch_agent.stacks import Frame
from orch_agent.timing import Clock, GcWatch, snapshot

# Each ends a sampled stack, and is known by these names in `orch_analysis.schema.history`.
FROZEN: Frame = ("", "(not running)", 0)
IN_NATIVE_CODE: Frame = ("", "(running native code)", 0)
READING: Frame = ("", "(waiting on a pipe or socket)", 0)

_KERNEL_READS = (b"sk_wait_data", b"wait_woken", b"unix_stream", b"pipe_read", b"skb_wait")
_SHORTEST_GAP_NS = 20_000_000
_SAMPLES_PER_DOUBLING = 16
_SAMPLES_PER_BATCH = 16
_AUTOGRAD_ENTRIES = ("_engine_run_backward", "backward", "grad")


def is_wanted() -> bool:
    return environ.get("ORCH_HISTORY") != "0"


class Keeper:
    """The history of one process. One that is started must be created on the training thread."""

    def __init__(self, probes: Probes, gc: GcWatch) -> None:
        self._probes, self._boundaries = probes, probes.boundaries
        self._record = Record(gc.time_between_ns)
        self._reading: Row = {"time_ns": 0}
        self._samples: deque[tuple[int, list[Frame], bool]] = deque()
        self._latest: Row | None = None
        self._thread_id, self._native_id = thread.get_ident(), thread.get_native_id()
        # Linux's clock for a thread's CPU time. Unlike a pthread's, it is safe once that has ended.
        self._cpu_clock = ~self._native_id << 3 | 6
        self._lock = thread.allocate_lock()
        self._is_over = False

    def start(self) -> None:
        threads.start("history", self._run)

    def stop(self) -> None:
        self._is_over = True

    def memory(self) -> dict[str, int | None]:
        """Return the host's memory now, with loader workers', and the GPU's as last read."""
        host_bytes = (memory.resident_bytes("self") or 0) + self._reading.get("loader_bytes", 0)
        return {"host_bytes": host_bytes or None, "gpu_bytes": self._reading.get("gpu_bytes")}

    def to_json(self, clock: Clock, *, with_stacks: bool) -> dict[str, Any]:
        with self._lock:
            self._take_in()
            record = self._record.to_json(clock.unix_ns, with_stacks=with_stacks)
        return {**record, "limits": self._limits(), "time_ns": clock.now_ns()}

    def _run(self) -> None:
        # The job may have seeded the global generator, so leave that alone.
        generator = Random()
        while not self._is_over:
            now_ns, cpu_ns = time.monotonic_ns(), self._cpu_ns()
            hurried_ns = self._hurried_gap_ns(now_ns)
            # Random gaps keep the samples from locking onto the job's period.
            gap_ns = round((hurried_ns or SAMPLE_GAP_NS) * generator.uniform(0.5, 1.5))
            time.sleep(gap_ns / 1e9)
            late_ns = time.monotonic_ns() - now_ns - gap_ns
            # If the training thread did not run either, its line is not to blame for the delay.
            is_frozen = late_ns > SAMPLE_GAP_NS and self._cpu_ns() - cpu_ns < late_ns / 4
            frames = [FROZEN] if is_frozen else self._training_stack()
            if hurried_ns and frames and frames[-1][0] and self._is_reading():
                frames.append(READING)
            if frames:
                # A thread that has kept the GIL since the sample was due is on the same line.
                self._samples.append((now_ns + gap_ns, frames, bool(hurried_ns)))
            # The caches are cold after each sleep, so the rest is done in batches.
            if self._has_new_reading() or len(self._samples) >= _SAMPLES_PER_BATCH:
                with self._lock:
                    self._take_in()

    def _hurried_gap_ns(self, now_ns: int) -> int | None:
        """Return a shorter gap if the step is overdue. It grows again as the step drags on."""
        latest = self._newest(1)
        if not latest or self._record.usual_ns is None:
            return None
        elapsed_ns = now_ns - latest[0]["time_ns"]
        gap_ns = max(elapsed_ns // _SAMPLES_PER_DOUBLING, _SHORTEST_GAP_NS)
        queued_ns = len(self._probes.clock.pending) * self._record.usual_ns
        is_overdue = is_long(elapsed_ns - queued_ns, self._record.usual_ns)
        return gap_ns if is_overdue and gap_ns < SAMPLE_GAP_NS else None

    def _training_stack(self) -> list[Frame]:
        frames = stacks.stack_of(self._thread_id)
        if self._probes.subject.gpu is None or not frames:
            return frames
        if frames[-1][1] in _AUTOGRAD_ENTRIES:
            return frames + stacks.autograd_stack()
        # This thread holds the GIL, so one that still runs is in native code, as a wait for the
        # GPU is: CUDA spins.
        return [*frames, IN_NATIVE_CODE] if self._cpu_ns() < self._cpu_ns() else frames

    def _is_reading(self) -> bool:
        """Return whether the training thread waits in a bare `recv()`, which leaves no frame."""
        where = threads.read(self._native_id, "wchan")
        return any(name in where for name in _KERNEL_READS)

    def _cpu_ns(self) -> int:
        try:
            return time.clock_gettime_ns(self._cpu_clock)
        except OSError:
            return 0

    def _take_in(self) -> None:
        """Move the samples, finished steps and readings since the last call into the record."""
        latest = self._latest
        count = sum(row["step"] - (latest["step"] if latest else 0) for row in self._newest(1))
        # More than were counted, since steps may have ended meanwhile.
        new = list(takewhile(lambda b: b is not latest, self._newest(2 * max(count, 0) + 2)))
        while self._samples:
            time_ns, frames, is_extra = self._samples.popleft()
            self._record.add_sample(time_ns, frames, is_extra=is_extra)
        for boundary in takewhile(self._probes.is_finished, self._with_slow_steps(new[::-1])):
            if latest is not None and (steps := boundary["step"] - latest["step"]) > 0:
                is_own = "is_own" in latest or "is_own" in boundary
                span = self._span(latest, boundary)
                self._record.add_step(latest["step"], *span, is_own=is_own, count=steps)
            latest = boundary
        self._latest = latest
        for reading in snapshot(self._probes.readings):
            if reading["time_ns"] > self._reading["time_ns"]:
                self._reading = self._probes.completed(reading)
                self._record.add_reading(reading)

    def _with_slow_steps(self, new: list[Row]) -> list[Row]:
        """Add the boundaries of slow steps that very quick ones have pushed out of the queue."""
        latest = self._latest
        if not (new and latest) or new[0]["step"] <= latest["step"] + 1:
            return new
        slow = snapshot(self._probes.around_slow_steps)
        lost = [row for row in slow if latest["step"] < row["step"] < new[0]["step"]]
        return lost + new

    def _span(self, start: Row, end: Row) -> tuple[int, int]:
        """Return when a step began and ended: on the GPU if that is known, or else on the host."""
        if "gpu_ns" in start and end.get("gpu_ns", start["gpu_ns"]) > start["gpu_ns"]:
            offset_ns = self._probes.clock.offset_ns
            return start["gpu_ns"] + offset_ns, end["gpu_ns"] + offset_ns
        return start["time_ns"], end["time_ns"]

    def _limits(self) -> list[dict[str, Any]]:
        limits, gpu = memory.host_limits(), self._probes.subject.gpu
        if gpu and (used_bytes := self._reading.get("gpu_bytes")):
            limits.append(memory.limit("gpu", "", gpu.total_bytes, gpu.total_bytes - used_bytes))
        return limits

    def _has_new_reading(self) -> bool:
        with suppress(IndexError):
            return self._probes.readings[-1] is not self._reading
        return False

    def _newest(self, count: int) -> list[Row]:
        """Return the latest boundaries, newest first. Copying them all would cost far more."""
        while True:
            with suppress(RuntimeError):  # The training thread has added one.
                return list(islice(reversed(self._boundaries), count))
