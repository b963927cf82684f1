"""The one agent in a process: counts steps and drives the capture, if there is one."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
from collections import deque
from typing import Any

from orch_agent import history, torch_state
from orch_agent.capture import Capture
from orch_agent.conversation import Conversation
from orch_agent.plan import Plan
from orch_agent.profilers import exclusive
from orch_agent.profilers.base import Refused
from orch_agent.server import Server
from orch_agent.signal_toggle import SignalToggle
from orch_agent.steps.forward import ForwardSteps
from orch_agent.steps.optimizer import OptimizerSteps

_STEPS_KEPT_BEFORE = 256


class Agent:
    def __init__(self) -> None:
        self.gc = history.GcWatch()
        self._watches_torch = False
        self._group_names: dict[Any, str] = {}
        self._forward_steps: ForwardSteps | None = None
        self._inherited: list[Capture] = []
        self._reset()
        self._toggle = SignalToggle.from_environment(self)
        gc.callbacks.append(self.gc)
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._at_exit)
        self._listen()

    def _reset(self) -> None:
        self.step = 0
        self.step_source: str | None = None
        self.thread_id: int | None = None
        self.native_thread_id: int | None = None
        self.boundaries: deque[history.Boundary] = deque(maxlen=history.MAX_BOUNDARIES)
        self.capture: Capture | None = None
        self.signalled = False
        self.is_abandoned = False
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._unnumbered_groups: set[str] = set()

    def watch_torch(self) -> None:
        torch = torch_state.loaded()
        if torch is not None and not self._watches_torch:
            self._watches_torch = True
            exclusive.watch(torch, self._give_way)
            OptimizerSteps(torch, lambda: self.on_step("optimizer"))
            self._group_names = torch_state.group_names()

    def on_step(self, source: str) -> None:
        """Runs at every step of the job, so the idle path is kept to a microsecond or so."""
        if source != self.step_source and not self._adopt(source):
            return
        self.step += 1
        sequences = self._sequences() if self._group_names else {}
        capture = self.capture
        times = None if capture is None else history.thread_times()
        boundary = (self.step, time.time_ns(), sequences, times)
        self.boundaries.append(boundary)
        if capture is not None:
            capture.at_boundary(boundary)
            if self.is_abandoned and capture.state == "ended":
                self._forget(capture)
        if self.signalled and self._toggle:
            self.signalled = False
            self._toggle.flip()

    def arm(self, plan: Plan) -> Capture:
        with self._lock:
            if self.capture is not None:
                raise Refused("another capture is under way")
            self.is_abandoned = False
            self.capture = Capture(plan, history.snapshot(self.boundaries)[-_STEPS_KEPT_BEFORE:])
            return self.capture

    def release(self, capture: Capture) -> None:
        """Lets go of a capture. One that still runs is first stopped by the training thread."""
        capture.ask_to_end("its session ended")
        if self.capture is capture:
            self.is_abandoned = True
            if capture.state == "ended":
                self._forget(capture)

    def count_forwards(self) -> None:
        """Gives steps to a job that has no optimizer, until `stop_counting_forwards`."""
        torch = torch_state.loaded()
        if torch is None or self._forward_steps is not None or torch_state.has_optimizer():
            return
        if self.step_source in (None, "forward"):
            self.boundaries.clear()
            self._forward_steps = ForwardSteps(torch, lambda: self.on_step("forward"))

    def stop_counting_forwards(self) -> None:
        """A capture that is still running needs the boundary at which it stops."""
        if self._forward_steps is not None and self.capture is None:
            self._forward_steps.remove()
            self._forward_steps = None
            # Steps that are no longer counted must not look like a job that has stalled.
            if self.step_source == "forward":
                self.step, self.step_source = 0, None
                self.boundaries.clear()

    def _forget(self, capture: Capture) -> None:
        with self._lock:
            if self.capture is capture:
                self.capture = None
        # They refer back to the capture, and a trace must not wait for a full collection.
        capture.profilers.clear()
        self.stop_counting_forwards()

    def _adopt(self, source: str) -> bool:
        """Marked steps win over the optimizer's, and those over forward passes."""
        order = (None, "forward", "optimizer", "manual")
        if order.index(source) < order.index(self.step_source):
            return False
        if self.capture is not None:
            self.capture.ask_to_end("the job began to mark its steps in another way")
        self.step, self.step_source = 0, source
        self.boundaries.clear()
        self.thread_id, self.native_thread_id = threading.get_ident(), threading.get_native_id()
        self._listen()
        return True

    def _sequences(self) -> dict[str, int]:
        sequences = {}
        for group, name in tuple(self._group_names.items()):
            if name not in self._unnumbered_groups:
                try:
                    sequences[name] = group._get_sequence_number_for_group()
                except Exception:
                    self._unnumbered_groups.add(name)
        return sequences

    def _listen(self) -> None:
        if self._server is None:
            self._server = Server(lambda connection: Conversation(self, connection).run())

    def _give_way(self) -> None:
        if self.capture is not None:
            self.capture.give_way()

    def _after_fork(self) -> None:
        """A loader worker must not go on recording. A rank listens again at its first step."""
        with contextlib.suppress(Exception):
            server, capture = self._server, self.capture
            self._reset()
            if server is not None:
                server.close_inherited()
            self.stop_counting_forwards()
            if capture is not None and capture.state not in ("armed", "ended"):
                # Stopping or freeing Kineto in a child is not safe, so it is only silenced.
                self._inherited.append(capture)
                capture.state = "ended"
                sys.setprofile(None)
                torch_state.loaded().autograd._enable_record_function(False)

    def _at_exit(self) -> None:
        with contextlib.suppress(Exception):
            if self._server is not None:
                self._server.unlink()
            if self.capture is not None:
                self.capture.end_now("the rank exited")
