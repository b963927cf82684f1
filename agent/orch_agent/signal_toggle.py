"""Lets SIGUSR2 start and stop a trace, with no controller, if ORCH_SIGNAL_DIR is set."""

from __future__ import annotations

import os
import signal

from orch_agent import threads, torch_state
from orch_agent.agent import Agent
from orch_agent.capture import Capture
from orch_agent.errors import log, suppress_own
from orch_agent.link.protocol import CapturePlan
from orch_agent.native import posix, time
from orch_agent.timing import Clock

_LIMIT_S = 60


class SignalToggle:
    def __init__(self, agent: Agent, folder: str) -> None:
        self._agent = agent
        self._folder = os.path.abspath(folder)
        self._capture: Capture | None = None
        # A handler can run inside backward(), so it only sets a flag for the step hook.
        signal.signal(signal.SIGUSR2, lambda *_: setattr(agent, "signalled", True))
        # Restart a system call that the signal interrupts, since C code may not expect EINTR.
        signal.siginterrupt(signal.SIGUSR2, False)

    @classmethod
    def from_environment(cls, agent: Agent) -> SignalToggle | None:
        """Return a toggle, or None if none is wanted or the signal cannot be taken from the job."""
        if not (folder := os.environ.get("ORCH_SIGNAL_DIR")):
            return None
        is_free = signal.getsignal(signal.SIGUSR2) in (signal.SIG_DFL, signal.SIG_IGN)
        return cls(agent, folder) if is_free and threads.is_main() else None

    def flip(self) -> None:
        if self._capture is not None and self._capture is self._agent.capture:
            self._capture.ask_to_end(None)
        elif self._agent.capture is None:
            with suppress_own(OSError):  # Saving then fails, and says why.
                os.makedirs(self._folder, exist_ok=True)
            threads.start("signal", self._trace)
        else:
            log("SIGUSR2 is ignored, as a session is recording this rank")

    def _trace(self) -> None:
        capture, ahead = None, 3
        while capture is None:
            plan = CapturePlan(first_step=self._agent.step + ahead, deadline_s=_LIMIT_S)
            capture, ahead = self._agent.arm(plan, Clock(), self._folder), 2 * ahead
        self._capture = capture
        log("tracing until the next SIGUSR2")
        capture.wait_for_end(float("inf"))
        try:
            trace = self._agent.export(capture).get("trace")
            reason = capture.failures.get("torch", "no whole step was recorded")
            outcome = f"wrote {self._move(trace)}" if trace else f"no trace: {reason}"
            self._agent.free(capture)
        except OSError as error:
            outcome = f"no trace: {error}"
        finally:
            self._agent.release(capture)
        log(f"{outcome} ({capture.ended_early})" if capture.ended_early else outcome)

    def _move(self, trace: str) -> str:
        rank = torch_state.distributed().get("rank", os.environ.get("RANK", 0))
        path = f"{self._folder}/rank-{rank}.{time.time_ns()}.pt.trace.json"
        posix.rename(trace, path)
        return path
