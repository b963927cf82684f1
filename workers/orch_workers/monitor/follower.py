"""Follows one rank through its agent, from when it is found until its process ends."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from orch_analysis.hang.failures import stack_of
from orch_analysis.history.endings import how_ended
from orch_analysis.schema import records
from orch_analysis.schema.hang import RankSnapshot
from orch_analysis.schema.history import RankHistory
from orch_analysis.schema.records import HardwareError
from orch_analysis.schema.stacks import Stack
from orch_analysis.schema.watch import Ending, Pulse
from orch_analysis.stacks.code import is_in_module_call
from orch_analysis.stacks.waits import Awaited, awaited, is_read
from orch_workers.agent_link import AgentError, AgentLink, SharedStep
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.monitor.memory import AtError, verdict_at_end
from orch_workers.monitor.startup import StartupSamples

# Both fall on the wall clock's grid. Ranks then answer at the same moment, and a large job is not
# held up by a different one in every step.
_PULSE_EVERY_S, _COPY_EVERY_S = 1, 15
# Until the first step, pulses are the samples of the start-up. They slow down as that drags on.
_FIRST_PULSES_S, _STARTUP_SAMPLES = 0.2, 200
# An agent cannot answer while the job holds the GIL, and new connections would only pile up.
_SILENCE_S = 3600
# Python may take this long from its exit handlers to its end, and is then left to it.
_SHUTDOWN_S = 30
_POLL_S = 0.005
_MAX_IDLE_LINES = 64


class Follower:
    """Its attributes are replaced whole, so other threads may read them."""

    def __init__(
        self,
        process: RankProcess,
        hardware: Callable[[], list[HardwareError]],
        startup: StartupSamples | None,
        store_mark: str | None,
    ) -> None:
        """Raises OSError or psutil.Error if the process has already gone."""
        self.process = replace(process, agent=None)
        self.pulse: Pulse | None = None
        self.history: RankHistory | None = None
        self.ending: Ending | None = None
        self.at_error: AtError | None = None
        self.looks: list[RankSnapshot] = []
        """Snapshots of the stall that the rank is in, if it is in one."""
        self.dumps: list[bytes] = []
        """Its flight recorders, from that stall or from its exception."""
        self.started_ns = proc.started_ns(process.start_ticks)
        self._hardware, self._store_mark = hardware, store_mark
        self._startup: StartupSamples | None = startup or StartupSamples(self.started_ns)
        parent = psutil.Process(process.pid).ppid()
        self._parent: tuple[int, int] | None = None
        # It may be outside the worker's pid namespace, or hidden from its user.
        with contextlib.suppress(OSError):
            self._parent = parent, proc.read_stat(parent).start_ticks
        self._handle, self._step = proc.Handle(process.pid), SharedStep(process.pid)
        self._stepped_s = self._moved_s = time.monotonic()
        self.awaits: Awaited | None = None
        """What it was last seen to wait for, if it trains nothing."""
        self._idle_lines: set[Stack] = set()
        self._idled_s = 0.0
        self._early_host_bytes: tuple[int, int] | None = None
        self._oom_kills = proc.oom_kills()
        self._is_dropped = False
        self._link: AgentLink | None = None
        threading.Thread(target=self._run, name="orch-follower", daemon=True).start()

    @property
    def idle_s(self) -> float:
        """Return for how long it has made no step while work was due."""
        pulse = self.pulse
        if pulse is None or pulse.step or pulse.does not in ("infers", "other"):
            return time.monotonic() - self._stepped_s
        # With no steps to count, only standing still shows a stall, and only in a known loop.
        has_work = self._idle_lines or pulse.world_size or is_in_module_call(stack_of(pulse.frames))
        return self.still_s if has_work and self.awaits != "work" else 0

    @property
    def still_s(self) -> float:
        """Return for how long it has been seen in the same functions."""
        return time.monotonic() - self._moved_s

    def latest_process(self) -> RankProcess:
        """Return its process as of its last pulse. It may end before it is discovered again."""
        pulse = self.pulse
        return replace(self.process, does=pulse.does, step=pulse.step) if pulse else self.process

    def last_seen(self) -> Ending:
        """Return what would be known of its end, if nothing more were heard of its node."""
        still_s = self.idle_s if self.pulse and self.pulse.step else self.still_s
        return Ending(
            time_ns=time.time_ns(),
            pulse=self.pulse,
            was_seen=False,
            still_s=round(still_s, 1),
            looks=self.looks,
            is_actor=(self.process.script or "").startswith("ray::"),
            early_host_bytes=self._early_host_bytes,
        )

    def drop(self) -> None:
        self._is_dropped = True
        if link := self._link:
            link.close()

    def _run(self) -> None:
        with contextlib.closing(self._handle), contextlib.closing(self._step):
            while not self._is_dropped and self.ending is None:
                with (
                    contextlib.suppress(AgentError),
                    AgentLink(self.process.pid, _SILENCE_S) as link,
                ):
                    self._link = link
                    self._listen(link)
                self._wait_for_end(_SHUTDOWN_S if self._is_exiting else _PULSE_EVERY_S)

    @property
    def _is_exiting(self) -> bool:
        return self.pulse is not None and self.pulse.is_exiting

    def _listen(self, link: AgentLink) -> None:
        """Take pulses until Python exits. The agent holds each, so a kill shows at once."""
        copy_at_s, first_s = 0.0, time.monotonic()
        while not self._is_dropped and not self._is_exiting:
            age_s = time.monotonic() - first_s
            every_s = min(max(age_s / _STARTUP_SAMPLES, _FIRST_PULSES_S), _PULSE_EVERY_S)
            wait_s = every_s if self._startup else -time.time() % _PULSE_EVERY_S
            pulse = link.pulse(wait_s * bool(self.pulse), self._store_mark)
            self._sample_startup(link, pulse)
            self._note(pulse)
            if pulse.memory_errors != (self.at_error.pulse.memory_errors if self.at_error else 0):
                self.at_error = AtError(link.memory(0)[0], pulse)
            is_young = self.history is None or (pulse.step and age_s < _COPY_EVERY_S)
            if is_young or pulse.is_exiting or time.time() >= copy_at_s:
                copy_at_s = (time.time() // _COPY_EVERY_S + 1) * _COPY_EVERY_S
                self.history = link.history()
            if pulse.raised and pulse.world_size and not self.dumps:
                self.dumps = link.flight_recorder()

    def _sample_startup(self, link: AgentLink, pulse: Pulse) -> None:
        """Add a pulse to the start-up. At its end the agent gets it, to keep with its history."""
        if self._startup is None:
            return
        if pulse.first_step_ns or pulse.is_exiting:
            record, self._startup = self._startup.end(pulse.first_step_ns or pulse.time_ns), None
            link.keep_startup(record)
        else:
            self._startup.add(pulse.time_ns, stack_of(pulse.frames))

    def _note(self, pulse: Pulse) -> None:
        now_s, before = time.monotonic(), self.pulse
        self._step.open(pulse.step_descriptor)
        if (idle_s := records.idle_s(pulse.boundaries, pulse.time_ns)) is not None:
            self._stepped_s = now_s - idle_s
        if before and pulse.is_exiting:
            pulse.frames, pulse.frames_ns, pulse.frames_step = (
                before.frames,
                before.time_ns,
                before.step,
            )
        if before and [f[:2] for f in before.frames] != [f[:2] for f in pulse.frames]:
            self._moved_s = now_s
        if pulse.does in ("infers", "other") and not pulse.is_exiting:
            self._note_wait(before, pulse)
        if before and before.step != pulse.step:
            self.looks, self.dumps = [], []
        if pulse.step > 1 and pulse.host_bytes and not self._early_host_bytes:
            self._early_host_bytes = pulse.step, pulse.host_bytes
        self.pulse, self._oom_kills = pulse, proc.oom_kills()

    def _note_wait(self, before: Pulse | None, pulse: Pulse) -> None:
        """Restart the clock of a process that waits for work.

        A wait for an event may be a deadlock instead, unless that wait has ended before.
        """
        stack, earlier = stack_of(pulse.frames), stack_of(before.frames) if before else ()
        if (
            self.awaits in ("work", "signal")
            and stack != earlier
            and len(self._idle_lines) < _MAX_IDLE_LINES
        ):
            self._idle_lines.add(earlier)
        # This is of the main thread, and the stack may be another's.
        where = proc.kernel_wait(Path(f"/proc/{self.process.pid}"))
        is_main = bool(stack) and stack[0].function != "_bootstrap"
        wait = awaited(stack, is_reading=is_main and is_read(where))
        is_usual = wait == "signal" and (stack in self._idle_lines or not self._idle_lines)
        self.awaits = "work" if is_usual else wait
        if self.awaits == "work":
            self._idled_s = time.monotonic()
        self._stepped_s = max(self._stepped_s, self._idled_s)

    def _wait_for_end(self, timeout_s: float) -> None:
        """Note the process's end. On most kernels its status is gone once its parent has it."""
        ending, deadline_s = self.last_seen(), time.monotonic() + timeout_s
        while True:
            try:
                stat = proc.read_stat(self.process.pid)
            except OSError:
                stat = None
            if stat is None or stat.start_ticks != self.process.start_ticks:
                return self._end(ending, self._handle.exit_code())
            if stat.exit_code is not None:
                return self._end(ending, stat.exit_code)
            if time.monotonic() > deadline_s:
                return self._end(ending, None) if self._is_exiting else None
            time.sleep(_POLL_S)

    def _end(self, ending: Ending, exit_code: int | None) -> None:
        kills, pulse = proc.oom_kills(), ending.pulse
        ending.was_seen, ending.exit_code = True, exit_code
        ending.was_out_of_memory = None if kills is None else kills != self._oom_kills
        ending.had_launcher = proc.is_running(*self._parent) if self._parent else None
        if pulse and (step := self._step.read()) is not None:
            frames_step = pulse.step if pulse.frames_step is None else pulse.frames_step
            ending.pulse = pulse = replace(pulse, step=step, frames_step=frames_step)
            ending.is_step_exact = True
        if pulse and how_ended(ending) != "finished":
            ending.memory, ending.hardware = verdict_at_end(pulse, self.at_error), self._hardware()
        self.ending = ending
