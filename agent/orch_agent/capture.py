"""The state machine of one capture in one rank.

A capture advances at step boundaries: armed, lead_in (one trial step), warming_up, recording (the
window of steps that is kept), ended. An exception from the job can interrupt any transition, so a
state is set only once its transition is complete. An interrupted one is repeated at the next step.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from types import FrameType
from typing import Any, Callable

from orch_agent import files, threads, torch_state
from orch_agent.errors import Refused, describe, is_jobs, suppress_own
from orch_agent.link.protocol import CapturePlan
from orch_agent.native import thread, time
from orch_agent.probes.base import Row
from orch_agent.profilers.base import Profiler, Rank
from orch_agent.timing import Clock, Pause

MAX_STEPS = 10_000
_STEPS_KEPT_AFTER = 16
_MAX_RANGE_NAMES = 1024
_POLL_S = 0.005


class Capture:
    """Starts and stops profilers on the training thread. Other threads may only ask it to end."""

    def __init__(self, plan: CapturePlan, rank: Rank, clock: Clock, root: str | None) -> None:
        """`root` is the folder in which to save, or None for a temporary one."""
        self.plan = plan
        self.state = "armed"
        self.has_wound_down = False
        """Whether it has ended and needs nothing more of the training thread."""
        self.boundaries: list[Row] = []
        self.lead_in_step: int | None = None
        self.first_step: int | None = None
        self.end_step: int | None = None
        self.ended_early: str | None = None
        self.failures: dict[str, str] = {}
        self.pauses: list[Pause] = []
        self.range_timings: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.gpu_uuids: list[str] = []
        self.profilers: dict[str, Profiler] = {}
        self._rank = rank
        self._thread: int | None = None
        self._end_asked: tuple[str | None] | None = None
        self._is_closed = False
        self._deadline_s = time.monotonic() + plan.deadline_s
        self._opened_s = 0.0
        self._steps_after = 0
        self._root, self._folder = root, ""
        self._saved: dict[str, dict[str, str]] = {}
        self._is_wanted = True
        self._saving = thread.RLock()
        for name in plan.profilers:
            self._attempt(name, lambda name=name: self._add_profiler(name, clock))

    def ask_to_end(self, reason: str | None) -> None:
        """End the capture at the next boundary. With no reason, it does not count as cut short."""
        self._end_asked = self._end_asked or (reason,)

    def wait_for_end(self, timeout_s: float) -> None:
        threads.wait_until(lambda: self.state == "ended", timeout_s, _POLL_S)

    def at_boundary(self, boundary: Row) -> None:
        if self.state != "ended" or self._steps_after < _STEPS_KEPT_AFTER:
            self._steps_after += self.state == "ended"
            self.boundaries.append(boundary)
        if not (self._on_own_thread() and torch_state.is_safe_point()):
            del self.boundaries[: -2 * MAX_STEPS]
            return
        if self.state != "ended":
            self._rank.graphs.outside_capture(self._advance, boundary["step"])
        if self.state == "ended" and not self.has_wound_down:
            self._rank.graphs.outside_capture(self.wind_down)

    def save(self) -> dict[str, str]:
        """Write the profilers' files, unless that is done, and return their paths by kind."""

        def export(name: str) -> None:
            self._folder = self._folder or files.make_scratch(self._root or files.scratch_root())
            self._saved[name] = self.paused("export", self.profilers[name].export, self._folder)

        with self._saving:
            if self.state == "ended" and self.end_step is not None and self._is_wanted:
                for name in self.profilers.keys() - self.failures.keys() - self._saved.keys():
                    self._attempt(name, lambda name=name: export(name))
        return {kind: path for saved in self._saved.values() for kind, path in saved.items()}

    def free(self) -> None:
        """Free what the profilers recorded, if they have stopped."""
        with self._saving:
            if self.state == "ended":
                self.paused("free", lambda: self._each(lambda p: p.release(), failed_too=True))

    def abandon(self) -> None:
        """End the capture, and drop what it has recorded or saved."""
        self.ask_to_end("its session ended")
        with self._saving:
            self._is_wanted = False
            self.free()
            if self._folder:
                files.remove_scratch(self._folder)

    def wind_down(self) -> None:
        if not self._is_wanted:
            self._each(lambda profiler: profiler.release(), failed_too=True)
        self.has_wound_down = all(self._each(lambda p: p.wind_down(), failed_too=True))

    def check_budget(self) -> None:
        """Stop a trace that has used up its budget in mid-step, if that is safe here."""
        reasons = [p.over_budget for p in self.profilers.values() if p.over_budget]
        if not (reasons and self._on_own_thread() and torch_state.is_safe_point()):
            return
        if not _is_inside_capture(sys._getframe(1)):
            self._rank.graphs.outside_capture(self._cut, reasons[0])

    def _cut(self, budget: str) -> None:
        self.paused("stop", self._each, lambda profiler: profiler.cut())
        if self.first_step is None:
            return
        if self.boundaries[-1]["step"] > self.first_step:
            self.end_now(f"a step went over {budget}", may_defer=True)
        else:
            # The other samplers still get one whole step.
            self.ask_to_end(f"one step is over {budget}, so only its start was traced")

    def give_way(self, reason: str, *, to_kineto: bool = False) -> None:
        """Stop at once and save, since a trace loses its GPU times when a later one stops."""
        if self._thread is None:
            return
        if self._on_own_thread():
            self.end_now(reason)
        else:
            self.ask_to_end(reason)
            self.wait_for_end(self.plan.max_pause_s)
        if self.state != "ended" and to_kineto:
            self._each(lambda profiler: profiler.overtake(), failed_too=True)
        self.save()
        self.free()
        self._each(lambda profiler: profiler.give_way(), failed_too=True)

    def end_now(self, reason: str | None, *, may_defer: bool = False) -> None:
        """Close the window and stop. With `may_defer`, a stop that is not safe yet is put off."""
        if self.state == "ended" or not self._on_own_thread():
            return
        self._close_window(reason)
        self.paused("stop", self._stop, may_defer)

    def enter_range(self, name: object) -> None:
        with suppress_own(Exception):
            if self._on_own_thread():
                self._each(lambda profiler: profiler.enter_range(str(name)))

    def exit_range(self, name: object, duration_ns: int) -> None:
        if self.state != "recording" or self._is_closed:
            return
        with suppress_own(Exception):
            text = str(name)
            if text in self.range_timings or len(self.range_timings) < _MAX_RANGE_NAMES:
                self.range_timings[text][0] += 1
                self.range_timings[text][1] += duration_ns
            if self._on_own_thread():
                self._each(lambda profiler: profiler.exit_range(text))

    def paused(self, what: str, action: Callable[..., Any], *args: Any) -> Any:
        """Run `action`, and record its duration as a pause of the job."""
        start_ns = time.monotonic_ns()
        try:
            return action(*args)
        finally:
            self.pauses.append((start_ns, time.monotonic_ns() - start_ns, what))

    def _on_own_thread(self) -> bool:
        return self._thread in (None, thread.get_ident())

    def _advance(self, step: int) -> None:
        ending = (self.ended_early,) if self._is_closed else self._ending(step)
        if ending:
            self._close_window(*ending)
            self._each(lambda profiler: profiler.finish_step())
            self.end_now(*ending, may_defer=True)
            return
        if self.state == "recording":
            self._each(lambda profiler: profiler.next_step(step + self.plan.step_offset))
        elif self.state == "armed" and step >= self.plan.lead_in_step:
            self.paused("lead-in", self._lead_in, step)
        elif self.state == "lead_in":
            self._each(lambda profiler: profiler.finish_step())
            self.paused("warm-up", self._warm_up)
        # A warm-up that had to wait must not cost the window a step.
        if self.state == "warming_up" and step >= self.plan.first_step:
            self.paused("start", self._each, lambda p: p.start(step + self.plan.step_offset))
            self._opened_s = time.monotonic()
            self.first_step, self.state = step, "recording"

    def _ending(self, step: int) -> tuple[str | None] | None:
        """Return None to go on, or a tuple that holds why the capture ends early, if it does."""
        plan = self.plan
        if self.first_step is not None:
            if self._end_asked and self._end_asked[0]:
                return self._end_asked
            if plan.steps is not None and step >= plan.first_step + plan.steps:
                return (None,)
            if plan.duration_s is not None and time.monotonic() >= self._opened_s + plan.duration_s:
                return (None,)
            budgets = self._each(lambda profiler: profiler.budget_reached())
            if step - self.first_step >= MAX_STEPS:
                budgets.append(f"the limit of {MAX_STEPS:,} steps")
            if any(budgets):
                return (f"it reached {next(filter(None, budgets))}",)
        if time.monotonic() >= self._deadline_s:
            return ("it reached its deadline",)
        return self._end_asked

    def _lead_in(self, step: int) -> None:
        self._thread, self.lead_in_step = thread.get_ident(), self.lead_in_step or step
        with suppress_own(Exception):
            gpu = self._rank.gpu()
            self.gpu_uuids = gpu.uuids if gpu else []
        self._each(lambda profiler: profiler.lead_in())
        self.state = "lead_in"

    def _warm_up(self) -> None:
        if all(self._each(lambda profiler: profiler.settle())):
            self._each(lambda profiler: profiler.warm_up())
            self.state = "warming_up"

    def _close_window(self, reason: str | None) -> None:
        """End the window at the last finished step. If none has finished, there is no window."""
        if self._is_closed:
            return
        last_step = self.boundaries[-1]["step"] if self.boundaries else 0
        if self.first_step is not None and last_step > self.first_step:
            self.end_step = last_step
        else:
            self.first_step = None
        self.ended_early, self._is_closed = reason, True

    def _stop(self, may_defer: bool) -> None:
        if all(self._each(lambda profiler: profiler.settle())) or not may_defer:
            self._each(lambda profiler: profiler.stop(), failed_too=True)
            self.state = "ended"

    def _add_profiler(self, name: str, clock: Clock) -> None:
        # Imported here, on the agent's thread, so that a job that is never profiled pays nothing.
        if name == "cprofile":
            from orch_agent.profilers.cprofile import CProfile

            self.profilers[name] = CProfile(self.plan)
        elif name == "nvtx":
            from orch_agent.profilers.nvtx import Nvtx

            self.profilers[name] = Nvtx(self.plan, self._rank)
        elif name == "torch":
            from orch_agent.profilers.torch_trace import TorchTrace

            self.profilers[name] = TorchTrace(self.plan, self._rank, clock)
        else:
            raise Refused("the agent has no such profiler")

    def _each(self, action: Callable[[Profiler], Any], *, failed_too: bool = False) -> list[Any]:
        """Apply `action` to every profiler that has not failed, and return their answers."""
        answers: list[Any] = []
        for name, profiler in list(self.profilers.items()):
            if failed_too or name not in self.failures:
                self._attempt(name, lambda profiler=profiler: answers.append(action(profiler)))
        return answers

    def _attempt(self, name: str, action: Callable[..., Any]) -> None:
        """Run one profiler's action. If it fails, that profiler stops and the others go on."""
        try:
            action()
        except Exception as error:
            if is_jobs(error):
                raise
            self.failures.setdefault(name, describe(error))
            if name in self.profilers:
                with suppress_own(Exception):
                    self.profilers[name].stop()


def _is_inside_capture(frame: FrameType | None) -> bool:
    """Return whether the frame or one of its callers runs code from this file."""
    while frame is not None:
        if frame.f_code.co_filename == __file__:
            return True
        frame = frame.f_back
    return False
