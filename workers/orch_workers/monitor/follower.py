"""Follows one rank through its agent, from when it is found until its process ends."""

import contextlib
import threading
import time

import psutil
from msgspec.structs import replace

from orch_analysis.history.endings import how_ended
from orch_analysis.schema import records
from orch_analysis.schema.history import RankHistory
from orch_analysis.schema.watch import Ending, Pulse
from orch_workers.agent_link import AgentError, AgentLink
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.monitor.memory import AtError, verdict_at_end

# Both fall on the wall clock's grid. Ranks then answer at the same moment, and a large job is not
# held up by a different one in every step.
_PULSE_EVERY_S, _COPY_EVERY_S = 1, 15
# An agent cannot answer while the job holds the GIL, and new connections would only pile up.
_SILENCE_S = 3600
# Python may take this long from its exit handlers to its end, and is then left to it.
_SHUTDOWN_S = 30
_POLL_S = 0.005


class Follower:
    """Its attributes are replaced whole, so other threads may read them."""

    def __init__(self, process: RankProcess) -> None:
        """Raises OSError or psutil.Error if the process has already gone."""
        self.process = replace(process, agent=None)
        self.pulse: Pulse | None = None
        self.history: RankHistory | None = None
        self.ending: Ending | None = None
        self.at_error: AtError | None = None
        own = psutil.Process(process.pid)
        self.started_ns = round(own.create_time() * 1e9)
        self._parent: tuple[int, int] | None = None
        # It may be outside the worker's pid namespace, or hidden from its user.
        with contextlib.suppress(OSError):
            self._parent = own.ppid(), proc.read_stat(own.ppid()).start_ticks
        self._stepped_s = self._moved_s = time.monotonic()
        self._oom_kills = proc.oom_kills()
        self._is_dropped = False
        self._link: AgentLink | None = None
        threading.Thread(target=self._run, name="orch-follower", daemon=True).start()

    @property
    def idle_s(self) -> float:
        """Return for how long it has made no step."""
        return time.monotonic() - self._stepped_s

    @property
    def still_s(self) -> float:
        """Return for how long it has been seen in the same functions."""
        return time.monotonic() - self._moved_s

    def drop(self) -> None:
        self._is_dropped = True
        if link := self._link:
            link.close()

    def _run(self) -> None:
        while not self._is_dropped and self.ending is None:
            with contextlib.suppress(AgentError), AgentLink(self.process.pid, _SILENCE_S) as link:
                self._link = link
                self._listen(link)
            self._wait_for_end(_SHUTDOWN_S if self._is_exiting else _PULSE_EVERY_S)

    @property
    def _is_exiting(self) -> bool:
        return self.pulse is not None and self.pulse.is_exiting

    def _listen(self, link: AgentLink) -> None:
        """Take pulses until Python exits. The agent holds each, so a kill shows at once."""
        copy_at_s = 0.0
        while not self._is_dropped and not self._is_exiting:
            self._note(link.pulse(-time.time() % _PULSE_EVERY_S if self.pulse else 0))
            self._copy_snapshot(link)
            is_young = self.history is None or not self.history.segments
            if is_young or self._is_exiting or time.time() >= copy_at_s:
                copy_at_s = (time.time() // _COPY_EVERY_S + 1) * _COPY_EVERY_S
                self.history = link.history()

    def _copy_snapshot(self, link: AgentLink) -> None:
        copied = self.at_error.pulse.memory_errors if self.at_error else 0
        if self.pulse and self.pulse.memory_errors != copied:
            self.at_error = AtError(link.memory(0)[0], self.pulse)

    def _note(self, pulse: Pulse) -> None:
        now_s, before = time.monotonic(), self.pulse
        if (idle_s := records.idle_s(pulse.boundaries, pulse.time_ns)) is not None:
            self._stepped_s = now_s - idle_s
        if before and [f[:2] for f in before.frames] != [f[:2] for f in pulse.frames]:
            self._moved_s = now_s
        if before and pulse.is_exiting:
            pulse.frames = before.frames
        self.pulse, self._oom_kills = pulse, proc.oom_kills()

    def _wait_for_end(self, timeout_s: float) -> None:
        """Note the process's end. Its exit code can be read only until its parent collects it."""
        began_ns, deadline_s = time.time_ns(), time.monotonic() + timeout_s
        while True:
            try:
                stat = proc.read_stat(self.process.pid)
            except OSError:
                stat = None
            if stat is None or stat.start_ticks != self.process.start_ticks:
                return self._end(began_ns, None)
            if stat.exit_code is not None:
                return self._end(began_ns, stat.exit_code)
            if time.monotonic() > deadline_s:
                return self._end(began_ns, None) if self._is_exiting else None
            time.sleep(_POLL_S if self._is_exiting else _PULSE_EVERY_S)

    def _end(self, time_ns: int, exit_code: int | None) -> None:
        kills = proc.oom_kills()
        ending = Ending(
            time_ns=time_ns,
            pulse=self.pulse,
            exit_code=exit_code,
            was_out_of_memory=None if kills is None else kills != self._oom_kills,
            had_launcher=proc.is_running(*self._parent) if self._parent else None,
        )
        if self.pulse and how_ended(ending) != "finished":
            ending.memory = verdict_at_end(self.pulse, self.at_error)
        self.ending = ending
