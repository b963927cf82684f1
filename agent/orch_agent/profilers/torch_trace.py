"""The torch trace: a trial step that is discarded, then the window, each within its budget."""

from __future__ import annotations

from _queue import SimpleQueue
from typing import Any

from orch_agent import cuda, files, threads, torch_state
from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan, encode
from orch_agent.native import time
from orch_agent.profilers import exclusive, gloo
from orch_agent.profilers.base import Profiler, Rank
from orch_agent.profilers.budget import Budget, Usage
from orch_agent.profilers.cupti import GRAPH_LAUNCH, Cupti
from orch_agent.profilers.gpu_budget import GpuBudget
from orch_agent.profilers.host_budget import HostBudget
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
        exclusive.require_no_unseen_profiler()
        gloo.require_no_unseen_sends(rank.is_busy)
        self._plan, self._rank, self._clock = plan, rank, clock
        self._budget: Budget = HostBudget(plan)
        self._gpu: cuda.Gpu | None = None
        self._cupti: Cupti | None = None
        self._trial: Recording | None = None
        self._window: Recording | None = None
        self._has_window_opened = self._has_whole_step = False
        self._cut_at: Usage | None = None
        self._whole: Usage | None = None
        """These two are what the trial step had used when it was cut, and at its end."""
        self._deferrals = 0
        # A recording to watch and whether it is on the main thread, or None at the end.
        self._to_watch: SimpleQueue[tuple[Recording, bool] | None] = SimpleQueue()
        threads.start("budget", self._watch)

    @property
    def over_budget(self) -> str | None:
        recording = self._recording
        is_over = recording and recording.annotations.in_step and recording.session.is_running
        return self._budget.name if is_over else None

    @property
    def _recording(self) -> Recording | None:
        return self._window or self._trial

    @property
    def _result(self) -> Any:
        return self._recording.session.result if self._recording else None

    def lead_in(self) -> None:
        if self._trial is None:
            exclusive.claim()
            self._gpu = gpu = self._rank.gpu()
            if gpu and (version := cuda.version()):
                self._cupti = Cupti(version, self._rank)
            # Not every allocator counts.
            if gpu and gpu.counters().get("gpu_allocations"):
                self._budget = GpuBudget(self._plan, gpu, self._rank.graphs)
            self._trial = self._new_recording(lean=False)
        self._start(self._trial)

    def warm_up(self) -> None:
        assert self._trial and self._whole
        if self._window is None:
            self._stop(self._trial)
            self._learn(self._trial, self._whole)
            self._window = self._new_recording(lean=not (self._plan.flops or self._plan.stacks))
        self._trial.session.free()
        # CUPTI fills its buffers while it warms up, so a step too long for the trial gets none.
        if self._cut_at is None:
            if self._cupti:
                self._cupti.keep_attached()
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
        self._has_whole_step = True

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
        if self._whole is None:
            busy_s, events = self._budget.usage()
            self._whole = Usage(busy_s - recording.stop_s, events)
        self._has_whole_step |= self._has_window_opened and recording.session.is_running
        if recording.is_muted:
            self._deferrals += 1
        elif self._gpu and recording.session.is_running:
            recording.annotations.close()
            self._rank.clock.wait(self._plan.max_pause_s + 2 * self._rank.clock.queued_s())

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
        if self._cupti is None:
            return True
        with cuda.selected(self._gpu):
            # The teardown's own trace would wipe the GPU times of one that is not saved yet.
            return self._result is None and self._cupti.wind_down()

    def overtake(self) -> None:
        if recording := self._recording:
            recording.session.overtake()

    def give_way(self) -> None:
        if self._cupti:
            self._cupti.give_way()

    def export(self, folder: str) -> dict[str, str]:
        result = self._result
        if result is None or not self._has_window_opened:
            return {}
        paths = {"trace": f"{folder}/trace.json"}
        result.save(paths["trace"])
        if self._cupti:
            launches_graphs = files.holds(paths["trace"], GRAPH_LAUNCH.encode())
            self._cupti.note_trace(launches_graphs=launches_graphs, is_whole=self._has_whole_step)
        if self._plan.flops:
            # torch works FLOPs out but leaves them out of its trace. The worker adds them.
            flops = {e.correlation_id(): e.flops() for e in result.events() if e.flops()}
            paths["flops"] = f"{folder}/flops.json"
            files.write(paths["flops"], encode(flops))
        return paths

    def release(self) -> None:
        if recording := self._recording:
            recording.session.free()

    def _learn(self, trial: Recording, whole: Usage) -> None:
        events = trial.session.result.events()
        if self._cupti:
            launches_graphs = any(GRAPH_LAUNCH in event.name() for event in events)
            self._cupti.note_trace(launches_graphs=launches_graphs, is_whole=not self._cut_at)
        if not (threads.is_main() or trial.annotations.gets_control):
            raise Refused(
                "the job is compiled, trains off the main thread and opens no range, so a trace "
                "could not be held to its budget: use a DataLoader or `record_function`"
            )
        self._budget.learn(len(events), trial.stop_s, whole, self._cut_at)

    def _new_recording(self, *, lean: bool) -> Recording:
        shapes = self._plan.shapes
        return Recording(
            cuda=self._gpu is not None,
            lean=lean,
            record_shapes=self._gpu is not None if shapes is None else shapes,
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
        self._to_watch.put((recording, threads.is_main()))

    def _stop(self, recording: Recording) -> None:
        is_window = recording is self._window and recording.session.is_running
        is_too_large = is_window and self._budget.is_far_over()
        if self._cupti and recording.session.is_running:
            self._cupti.keep_attached()
        with cuda.selected(self._gpu):
            recording.stop(f"it ran far over {self._budget.name}" if is_too_large else None)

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
