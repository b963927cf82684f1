"""Probes of the GPU: when it ends each step, how far the host is ahead, and the allocator."""

from __future__ import annotations

from collections import deque
from typing import Any

from orch_agent import threads, torch_compat, torch_state
from orch_agent.native import time
from orch_agent.probes.base import Probe, Row, Subject

# A launch queue holds about a thousand entries, so a host is never more steps ahead.
_MAX_PENDING = 1024
# How fast two quartz clocks can drift apart. An H100's and its host's differed by 5 in a million.
_DRIFT = 50e-6
_POLL_S = 0.001
_READINGS_OF_GROWTH, _SETTLED_STEP, _LEAST_GROWTH_BYTES, _NEAR_LIMIT = 3, 3, 64e6, 0.9
# Frames added 1.8 us to an allocation on an H100's host. The lead must cover five times that.
_FRAMES_NS, _LEAST_LEAD_NS, _FRAMES_KEPT_S = 9000, 2_000_000, 60


class GpuClock(Probe):
    """Records an event at each step's end, and reads it once the GPU has got there.

    That sets `gpu_ns` in an earlier step's boundary, on a clock of the GPU's own. Its lengths are
    exact. Tying it to the host's would take a wait, so `offset_ns` is only the least that fits: a
    step cannot have ended before it was queued, nor before it was last seen unfinished.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.offset_ns = 0
        self.pending: deque[tuple[Any, Row]] = deque()
        """The events that the GPU has yet to be seen to reach, each with its boundary."""
        self._latest: tuple[Any, Row] | None = None
        self._spare: list[Any] = []
        self._unfinished_ns = self._step_ns = 0
        self._stream: Any = None
        self._stream_id: int | None = None
        self._current_stream_id: Any = None

    def is_due_each_step(self) -> bool:
        return self.subject.gpu is not None

    def each_step(self, boundary: Row) -> None:
        self.subject.graphs.outside_capture(self._tick, boundary)

    def each_second(self, reading: Row) -> None:
        if self._latest:
            reading["host_lead_ns"] = self.lead_ns(self._latest[1])

    def lead_ns(self, boundary: Row) -> int:
        """Return how long, at least, after the host the GPU reached a boundary that it has."""
        return max(int(boundary["gpu_ns"] + self.offset_ns - boundary["time_ns"]), 0)

    def queued_s(self) -> float:
        """Return about how long the GPU needs for the steps that it has been given."""
        return len(self.pending) * self._step_ns / 1e9

    def wait(self, timeout_s: float) -> None:
        """Wait for the work on the current stream. That also makes `offset_ns` exact.

        `synchronize()` would wait for other streams too. A receive that is posted on one of them
        may need a send that the job has yet to make.
        """

        def is_idle() -> bool:
            is_done: bool = self._current_stream().query()
            self._read_finished()
            return is_done

        if self.subject.gpu:
            graphs = self.subject.graphs
            threads.wait_until(lambda: graphs.outside_capture(is_idle), timeout_s, _POLL_S)

    def _tick(self, boundary: Row) -> None:
        cuda = torch_state.loaded().cuda
        # Native code can capture a graph with no call that the agent sees.
        if cuda.is_current_stream_capturing():
            return
        self._read_finished()
        if len(self.pending) < _MAX_PENDING:
            event = self._spare.pop() if self._spare else cuda.Event(enable_timing=True)
            event.record(self._current_stream())
            self.pending.append((event, boundary))

    def _current_stream(self) -> Any:
        """Return the current stream. Its id costs far less than torch's object, which is kept."""
        gpu = self.subject.gpu
        assert gpu
        stream_id = self._current_stream_id(gpu.index) if self._current_stream_id else None
        if stream_id is None or stream_id != self._stream_id:
            self._stream, self._stream_id = gpu.stream(), stream_id
            self._current_stream_id = torch_compat.find("current_stream_id")
        return self._stream

    def _read_finished(self) -> None:
        pending = self.pending
        while pending:
            asked_ns = time.monotonic_ns()
            if not pending[0][0].query():
                self._unfinished_ns = asked_ns
                return
            event, boundary = finished = pending[0]
            earliest_ns, earlier = max(boundary["time_ns"], self._unfinished_ns), self._latest
            if earlier is None:
                boundary["gpu_ns"], self.offset_ns = 0, earliest_ns
            elif earlier is not finished:
                self._step_ns = step_ns = int(earlier[0].elapsed_time(event) * 1e6)
                boundary["gpu_ns"] = gpu_ns = earlier[1]["gpu_ns"] + step_ns
                self.offset_ns = max(self.offset_ns - int(step_ns * _DRIFT), earliest_ns - gpu_ns)
            # In this order, an exception from the job can cost an event, but never share one.
            self._latest = finished
            pending.popleft()
            if earlier is not None and earlier is not finished:
                self._spare.append(earlier[0])


class Allocator(Probe):
    """The GPU memory in tensors, at its peak and reserved, and the allocations and retries."""

    def each_second(self, reading: Row) -> None:
        if self.subject.gpu:
            reading.update(self.subject.gpu.counters())


class Frames(Probe):
    """Has the allocator record each block's frames where that is free or needed.

    It adds no series, and reads those of the probes before it.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._recent: deque[Row] = deque(maxlen=_READINGS_OF_GROWTH)
        self._least_bytes: int | None = None
        self._knew_of_request = False

    def each_second(self, reading: Row) -> None:
        gpu, memory = self.subject.gpu, self.subject.memory
        if gpu is None or "gpu_bytes" not in reading:
            return
        memory.attach()
        self._recent.append(reading)
        # The first steps make the optimizer's state.
        if reading["step"] >= _SETTLED_STEP:
            self._least_bytes = min(self._least_bytes or reading["gpu_bytes"], reading["gpu_bytes"])
            memory.grown_bytes = reading["gpu_bytes"] - self._least_bytes
        is_near_limit = reading["gpu_peak_bytes"] >= _NEAR_LIMIT * gpu.total_bytes
        if is_near_limit or self._grows() or self._is_free():
            memory.frames_until_s = time.monotonic() + _FRAMES_KEPT_S
        self.subject.graphs.outside_capture(self._serve, gpu.index, reading)

    def _serve(self, device: int, reading: Row) -> None:
        memory = self.subject.memory
        if torch_state.loaded().cuda.is_current_stream_capturing():
            return
        # A reading later, so that what the steps between have kept has frames.
        if memory.is_wanted and self._knew_of_request:
            memory.answer_request(device, reading["gpu_peak_bytes"])
        self._knew_of_request = memory.is_wanted
        memory.set_frames(time.monotonic() < memory.frames_until_s)

    def _grows(self) -> bool:
        sizes = [reading["gpu_bytes"] for reading in self._recent]
        is_rising = all(before < after for before, after in zip(sizes, sizes[1:]))
        return is_rising and (self.subject.memory.grown_bytes or 0) >= _LEAST_GROWTH_BYTES

    def _is_free(self) -> bool:
        """Return whether the host is usually ahead of its GPU by far more than frames cost it."""
        first, last = self._recent[0], self._recent[-1]
        if last["step"] <= first["step"]:
            return False
        count = (last["gpu_allocations"] - first["gpu_allocations"]) / (
            last["step"] - first["step"]
        )
        least_ns = max(_FRAMES_NS * count, _LEAST_LEAD_NS)
        return all(reading.get("host_lead_ns", 0) >= least_ns for reading in self._recent)
