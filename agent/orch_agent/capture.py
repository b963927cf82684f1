"""One capture in one rank, from arming to its end."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Callable

from orch_agent import torch_state
from orch_agent.history import Boundary, Pause
from orch_agent.plan import Plan
from orch_agent.profilers.base import Profiler, Refused
from orch_agent.profilers.torch_trace import TorchTrace

MAX_STEPS = 10_000
_STEPS_KEPT_AFTER = 16
_MAX_RANGE_NAMES = 1024
_GIVE_WAY_TIMEOUT_S = 30
# A step this much longer than usual, such as one that holds an evaluation, escapes the budgets.
_LONG_STEP_FACTOR = 10
_LONG_STEP_MIN_S = 10


class Capture:
    """Other threads only ask for an end. Profilers start and stop on the training thread."""

    def __init__(self, plan: Plan, before: list[Boundary]) -> None:
        self.plan = plan
        self.state = "armed"
        self.boundaries = before
        self.lead_in_step: int | None = None
        self.first_step: int | None = None
        self.end_step: int | None = None
        self.ended_early: str | None = None
        self.failures: dict[str, str] = {}
        self.pauses: list[Pause] = []
        self.range_timings: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.gpu_uuids: list[str] = []
        self.ended = threading.Event()
        self.profilers: dict[str, Profiler] = {}
        self._thread: int | None = None
        self._end_asked: tuple[str | None] | None = None
        self._is_closed = False
        self._deadline_s = time.monotonic() + plan.deadline_s
        self._step_deadline_s = self._deadline_s
        self._opened_s = 0.0
        self._steps_after = 0

    def ask_to_end(self, reason: str | None) -> None:
        """Ends the capture at the next safe point. With no reason, that counts as complete."""
        self._end_asked = self._end_asked or (reason,)

    def at_boundary(self, boundary: Boundary) -> None:
        if self.state == "ended":
            if self._steps_after < _STEPS_KEPT_AFTER:
                self._steps_after += 1
                self.boundaries.append(boundary)
            return
        self.boundaries.append(boundary)
        if self._on_own_thread() and torch_state.is_safe_point():
            self._advance(boundary[0])
        elif len(self.boundaries) > 2 * MAX_STEPS:
            del self.boundaries[:MAX_STEPS]

    def give_way(self) -> None:
        """The job is about to start its own profiler."""
        if self.state in ("armed", "ended"):
            return
        reason = "the job started its own profiler"
        for profiler in self.profilers.values():
            if isinstance(profiler, TorchTrace):
                profiler.tear_down_cupti = False
        if self._on_own_thread():
            self.end_now(reason)
        else:
            self.ask_to_end(reason)
            self.ended.wait(_GIVE_WAY_TIMEOUT_S)

    def end_now(self, reason: str | None, *, may_defer: bool = False) -> None:
        """If it may, and a stop is not safe yet, it leaves that to a later boundary."""
        if self.state == "ended" or not self._on_own_thread():
            return
        self._close_window(reason)
        with self.pause("stop"):
            if may_defer and not self._have_settled():
                return
            self._each(lambda profiler: profiler.stop())
        self.state = "ended"
        self.ended.set()

    def enter_range(self, name: str) -> None:
        if self._on_own_thread():
            self._each(lambda profiler: profiler.enter_range(name))

    def exit_range(self, name: str, duration_ns: int) -> None:
        if self.state != "recording" or self._is_closed:
            return
        if name in self.range_timings or len(self.range_timings) < _MAX_RANGE_NAMES:
            self.range_timings[name][0] += 1
            self.range_timings[name][1] += duration_ns
        if self._on_own_thread():
            self._each(lambda profiler: profiler.exit_range(name))

    @contextlib.contextmanager
    def pause(self, what: str) -> Iterator[None]:
        start_ns = time.time_ns()
        try:
            yield
        finally:
            self.pauses.append((start_ns, time.time_ns() - start_ns, what))

    def _on_own_thread(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def _close_window(self, reason: str | None) -> None:
        """Keeps the steps that have finished."""
        if self._is_closed:
            return
        self._is_closed = True
        last_step = self.boundaries[-1][0] if self.boundaries else 0
        if self.first_step is not None and last_step > self.first_step:
            self.end_step = last_step
        else:
            self.first_step = None
        self.ended_early = reason

    def _have_settled(self) -> bool:
        answers: list[bool] = []
        self._each(lambda profiler: answers.append(profiler.settle()))
        return all(answers)

    def _advance(self, step: int) -> None:
        ending = (self.ended_early,) if self._is_closed else self._ending(step)
        if ending:
            self.end_now(*ending, may_defer=True)
        elif self.state == "recording":
            self._each(lambda profiler: profiler.next_step(step + self.plan.step_offset))
        elif self.state == "armed" and step >= self.plan.lead_in_step:
            self._lead_in(step)
        elif self.state == "lead_in":
            with self.pause("warm-up"):
                if self._have_settled():
                    self.state = "warming_up"
                    self._each(lambda profiler: profiler.warm_up())
        # A warm-up that had to wait must not cost the window a step.
        if not ending and self.state == "warming_up" and step >= self.plan.first_step:
            self.state, self.first_step, self._opened_s = "recording", step, time.monotonic()
            with self.pause("start"):
                self._each(lambda profiler: profiler.start(step + self.plan.step_offset))
        usual_s = self._usual_step_s()
        self._step_deadline_s = time.monotonic() + max(
            _LONG_STEP_MIN_S, _LONG_STEP_FACTOR * usual_s
        )

    def _usual_step_s(self) -> float:
        recent = self.boundaries[-4:]
        return (recent[-1][1] - recent[0][1]) / 1e9 / max(1, len(recent) - 1) or float("inf")

    def _ending(self, step: int) -> tuple[str | None] | None:
        """None to go on. Otherwise holds why the capture ends early, or None if it is complete."""
        plan = self.plan
        if self.first_step is not None:
            if plan.steps is not None and step >= plan.first_step + plan.steps:
                return (None,)
            if plan.duration_s is not None and time.monotonic() >= self._opened_s + plan.duration_s:
                return (None,)
            limits = [p.step_limit for p in self.profilers.values() if p.step_limit]
            steps, budget = min([*limits, (MAX_STEPS, f"the limit of {MAX_STEPS:,} steps")])
            if step - self.first_step >= steps:
                return (f"it reached {budget}",)
        if time.monotonic() >= self._deadline_s:
            return ("it reached its deadline",)
        return self._end_asked

    def _lead_in(self, step: int) -> None:
        self.state, self.lead_in_step, self._thread = "lead_in", step, threading.get_ident()
        with self.pause("lead-in"):
            for name in self.plan.profilers:
                with self._guard(name):
                    self.profilers[name] = self._make(name)
            self._each(lambda profiler: profiler.lead_in())
            with contextlib.suppress(Exception):
                self.gpu_uuids = torch_state.gpu_uuids()

    def _make(self, name: str) -> Profiler:
        if name == "cprofile":
            from orch_agent.profilers.cprofile import CProfile

            return CProfile(self.plan)
        if name == "nvtx":
            from orch_agent.profilers.nvtx import Nvtx

            return Nvtx(self.plan)
        if name == "torch":
            return TorchTrace(self.plan, self._before_forward)
        raise Refused("the job's agent is too old for this profiler: restart the job")

    def _before_forward(self) -> None:
        """A safe point within a step, for when no boundary comes."""
        if time.monotonic() > self._step_deadline_s:
            self.end_now("a step ran far longer than those before it", may_defer=True)

    def _each(self, action: Callable[[Profiler], Any]) -> None:
        for name, profiler in list(self.profilers.items()):
            with self._guard(name):
                action(profiler)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        """A profiler that fails is stopped and dropped, and the others go on."""
        try:
            yield
        except Exception as error:
            self.failures[name] = describe(error)
            with contextlib.suppress(Exception):
                self.profilers.pop(name).stop()


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
