"""Lists the probes, and runs them. To add one, write a `Probe` and name it in `PROBES`."""

from __future__ import annotations

from collections import deque
from itertools import takewhile
from typing import Any, Callable

from orch_agent import timing
from orch_agent.cuda import Gpu
from orch_agent.errors import is_jobs, suppress_own
from orch_agent.probes.base import Probe, Row, Subject
from orch_agent.probes.gpu import Allocator, Frames, GpuClock
from orch_agent.probes.groups import Sequences
from orch_agent.probes.host import Compilations, CpuTime, HostMemory, LoaderMemory, SkippedUpdates
from orch_agent.probes.threads import Threads

PROBES = (
    GpuClock,
    Sequences,
    CpuTime,
    HostMemory,
    LoaderMemory,
    Allocator,
    Frames,
    Compilations,
    SkippedUpdates,
    Threads,
)

_READ_EVERY_NS = 1_000_000_000
_MAX_BOUNDARIES, _MAX_READINGS, _RECENT_READINGS = 2048, 64, 4
LEAST_LONG_NS = 20_000_000
"""No step that is shorter than this is a long one."""


class Probes:
    """The probes of one process, with their latest rows."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.boundaries: deque[Row] = deque(maxlen=_MAX_BOUNDARIES)
        """One row for each step."""
        self.around_slow_steps: deque[Row] = deque(maxlen=_MAX_BOUNDARIES)
        """The boundaries of steps that may be long, which quick ones would soon push out."""
        self.readings: deque[Row] = deque(maxlen=_MAX_READINGS)
        """One row for each second."""
        made: dict[type[Probe], Any] = {kind: kind(subject) for kind in PROBES}
        self.clock: GpuClock = made[GpuClock]
        self.sequences: Sequences = made[Sequences]
        self.threads: Threads = made[Threads]
        self._probes: list[Probe] = list(made.values())
        self._each_step: list[Probe] = []
        self._due_ns = 0

    def at_boundary(self, boundary: Row) -> None:
        """Run the probes as a step ends. Call it on the training thread."""
        if boundary["time_ns"] >= self._due_ns:
            self._take_reading({"step": boundary["step"], "time_ns": boundary["time_ns"]})
        for probe in self._each_step:
            try:
                probe.each_step(boundary)
            except Exception as error:
                self._drop(probe, error)
        boundaries = self.boundaries
        if boundaries and boundary["time_ns"] - boundaries[-1]["time_ns"] >= LEAST_LONG_NS:
            self.around_slow_steps += boundaries[-1], boundary
        boundaries.append(boundary)

    def set_in_session(self, in_session: bool) -> None:
        self.subject.in_session, self._due_ns = in_session, 0

    def completed(self, reading: Row) -> Row:
        """Return a reading with the series that are read on the agent's own thread."""
        self._call_each(lambda probe: probe.complete(reading))
        return reading

    def restart(self, boundaries: list[Row]) -> None:
        """Go on from these boundaries, since the steps have new numbers or a new meaning."""
        self.boundaries = deque(boundaries, maxlen=_MAX_BOUNDARIES)
        self.around_slow_steps.clear()
        self.readings.clear()
        self._due_ns = 0

    def is_finished(self, boundary: Row) -> bool:
        """Return False while the GPU has yet to be seen to reach a boundary."""
        with suppress_own(IndexError):
            return bool(boundary["time_ns"] < self.clock.pending[0][1]["time_ns"])
        return True

    def latest(self, count: int) -> list[Row]:
        """Return the last boundaries that the GPU has reached, then the last that it has not."""
        rows = timing.snapshot(self.boundaries)
        queued = list(takewhile(lambda row: not self.is_finished(row), reversed(rows)))
        return rows[: len(rows) - len(queued)][-count:] + queued[:count][::-1]

    def per_step(self, name: str) -> float | None:
        """Return by how much a running total has lately grown in a step, if that is known."""
        rows = [row for row in timing.snapshot(self.readings)[-_RECENT_READINGS:] if name in row]
        if len(rows) < 2:
            return None
        return float((rows[-1][name] - rows[0][name]) / (rows[-1]["step"] - rows[0]["step"]))

    def to_json(self, boundary: Row, clock: timing.Clock, step_offset: int = 0) -> Row:
        """Return a boundary in the job's step numbers, with its times as Unix time."""
        row = {**boundary, "step": boundary["step"] + step_offset}
        row["time_ns"] = clock.unix_ns(row["time_ns"])
        if "gpu_ns" in row:
            row["gpu_time_ns"] = clock.unix_ns(row.pop("gpu_ns") + self.clock.offset_ns)
        return row

    def _take_reading(self, reading: Row) -> None:
        self._due_ns = reading["time_ns"] + _READ_EVERY_NS
        with suppress_own(Exception):
            self.subject.gpu = self.subject.gpu or Gpu.find(self.subject.parameters)
        self._call_each(lambda probe: probe.each_second(reading))
        self._each_step = [probe for probe in self._probes if probe.is_due_each_step()]
        self.readings.append(reading)

    def _call_each(self, action: Callable[[Probe], None]) -> None:
        for probe in self._probes:
            try:
                action(probe)
            except Exception as error:
                self._drop(probe, error)

    def _drop(self, probe: Probe, error: Exception) -> None:
        if is_jobs(error):
            raise error
        self._probes = [other for other in self._probes if other is not probe]
        self._each_step = [other for other in self._each_step if other is not probe]
        if probe is self.clock:
            self.clock.pending.clear()
