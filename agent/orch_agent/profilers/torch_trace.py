"""The torch trace: a trial step that is discarded, then the window, each within its budget."""

from __future__ import annotations

import json
import os
import queue
import threading
import time

from orch_agent import cuda, threads, torch_state
from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.profilers import exclusive, gloo
from orch_agent.profilers.base import Profiler, Rank
from orch_agent.profilers.budget import Budget
from orch_agent.profilers.cupti import Cupti
from orch_agent.profilers.kineto import Recording
from orch_agent.timing import Clock

# How long a stop waits for gloo: first with the job paused, and then for this many steps.
_GLOO_WAIT_S, _MAX_DEFERRALS = 0.1, 8
# How long the job's own hooks get to notice a spent budget, before its thread is interrupted.
# Polls are shorter under a small budget, which a fixed time would overrun.
_HOOKS_GRACE_POLLS = 2


class TorchTrace(Profiler):
    def __init__(self, plan: CapturePlan, rank: Rank, clock: Clock) -> None:
        if torch_state.loaded() is None:
            raise Refused("the job does not use torch")
        exclusive.require_guard()
        self._plan, self._rank, self._clock = plan, rank, clock
        self._budget = Budget(plan)
        self._gpu: cuda.Gpu | None = None
        self._cupti: Cupti | None = None
        self._trial: Recording | None = None
        self._window: Recording | None = None
        self._has_window_opened = False
        self._cut_at: tuple[float, float] | None = None
        self._step_s = 0.0
        self._deferrals = 0
        # A recording to watch and whether it is on the main thread, or None at the end.
        self._to_watch: queue.SimpleQueue[tuple[Recording, bool] | None] = queue.SimpleQueue()
        threads.start("-budget", self._watch)

    @property
    def over_budget(self) -> str | None:
        recording = self._recording
        is_over = recording and recording.annotations.in_step and recording.session.is_running
        return self._budget.name if is_over else None

    @property
    def _recording(self) -> Recording | None:
        return self._window or self._trial

    def lead_in(self) -> None:
        if self._trial is None:
            exclusive.claim()
            self._gpu = self._rank.gpu()
            if self._gpu and (version := cuda.version()):
                self._cupti = Cupti(version, self._rank.graphs)
            self._trial = self._new_recording(lean=False)
        self._start(self._trial)

    def warm_up(self) -> None:
        assert self._trial
        if self._window is None:
            self._stop(self._trial)
            events = len(self._trial.session.result.events())
            self._budget.learn(events, self._trial.stop_s, self._step_s, self._cut_at)
            self._window = self._new_recording(lean=not (self._plan.flops or self._plan.stacks))
        self._trial.session.free()
        # CUPTI fills its buffers while it warms up, so a step too long for the trial gets none.
        if self._cut_at is None:
            with cuda.selected(self._gpu):
                self._window.session.prepare()

    def start(self, step: int) -> None:
        assert self._window
        self._start(self._window)
        self._window.annotations.next_step(step)
        self._has_window_opened = True

    def next_step(self, step: int) -> None:
        assert self._window
        self._window.annotations.next_step(step)
        self._budget.begin_step()

    def budget_reached(self) -> str | None:
        return None if self._budget.fits_another_step() else self._budget.name

    def enter_range(self, name: str) -> None:
        if self._window:
            self._window.annotations.enter(name)

    def exit_range(self, name: str) -> None:
        if self._window:
            self._window.annotations.exit(name)

    def finish_step(self) -> None:
        recording = self._recording
        if recording is None:
            return
        self._step_s = self._step_s or self._budget.usage()[0] - recording.stop_s
        if recording.is_muted:
            self._deferrals += 1
        elif self._gpu and recording.session.is_running:
            recording.annotations.close()
            self._gpu.wait(max(self._plan.max_pause_s, 2 * self._step_s))

    def cut(self) -> None:
        recording = self._recording
        if recording is None:
            return
        self._cut_at = self._cut_at or self._budget.usage()
        recording.annotations.mark_cut()
        if self.settle():
            self._stop(recording)
        recording.annotations.in_step = None

    def settle(self) -> bool:
        recording = self._recording
        if recording is None:
            return True
        wait_s = 0 if recording.is_muted else min(_GLOO_WAIT_S, self._plan.max_pause_s / 2)
        deadline_s = time.monotonic() + wait_s
        recording.mute()
        while not recording.can_stop():
            if time.monotonic() >= deadline_s:
                return self._deferrals >= _MAX_DEFERRALS
            time.sleep(gloo.POLL_S)
        return True

    def stop(self) -> None:
        if recording := self._recording:
            self._stop(recording)
        if self._clock.wall_was_set():
            raise Refused("the node's clock was set, which garbles torch's times: profile again")

    def wind_down(self) -> bool:
        self._to_watch.put(None)
        with cuda.selected(self._gpu):
            return self._cupti is None or self._cupti.wind_down()

    def give_way(self) -> None:
        if self._cupti:
            self._cupti.restore()

    def export(self, folder: str) -> dict[str, str]:
        result = self._window.session.result if self._window and self._has_window_opened else None
        if result is None:
            return {}
        files = {"trace": os.path.join(folder, "trace.json")}
        result.save(files["trace"])
        if self._plan.flops:
            # torch works FLOPs out but leaves them out of its trace. The worker adds them.
            flops = {e.correlation_id(): e.flops() for e in result.events() if e.flops()}
            files["flops"] = os.path.join(folder, "flops.json")
            with open(files["flops"], "wb", buffering=0) as file:
                file.write(json.dumps(flops).encode())
        return files

    def release(self) -> None:
        if self._window:
            self._window.session.free()

    def _new_recording(self, *, lean: bool) -> Recording:
        return Recording(
            cuda=self._gpu is not None,
            lean=lean,
            record_shapes=self._plan.shapes,
            profile_memory=self._plan.memory,
            with_stack=self._plan.stacks,
            with_flops=self._plan.flops,
            with_modules=self._plan.modules,
        )

    def _start(self, recording: Recording) -> None:
        if self._cupti:
            self._cupti.keep_attached()
        with cuda.selected(self._gpu):
            recording.start()
        self._deferrals = 0
        self._budget.begin_step()
        self._to_watch.put((recording, threading.current_thread() is threading.main_thread()))

    def _stop(self, recording: Recording) -> None:
        with cuda.selected(self._gpu):
            recording.stop()

    def _watch(self) -> None:
        """On its own thread, poll the budget and then gloo, and ask for a cut when it is due."""
        for recording, is_on_main_thread in iter(self._to_watch.get, None):
            asked_s = None
            while recording.session.is_running:
                time.sleep(gloo.POLL_S if recording.is_muted else self._budget.poll_s)
                if recording.is_muted:
                    # A cut that had to wait for gloo is asked for again.
                    is_due = recording.can_stop() and asked_s is not None
                else:
                    is_due = asked_s is not None or self._budget.is_spent()
                if is_due:
                    recording.annotations.in_step = self._rank.check_budget
                    asked_s = asked_s or time.monotonic()
                    is_late = time.monotonic() > asked_s + _HOOKS_GRACE_POLLS * self._budget.poll_s
                    if is_late and is_on_main_thread and self._rank.check_on_main_thread:
                        self._rank.check_on_main_thread.request()
