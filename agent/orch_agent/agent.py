"""The process's one agent, which counts steps and drives the current capture."""

from __future__ import annotations

import atexit
import functools
import sys
import weakref
from typing import Any, Callable, Protocol

from orch_agent import patches, threads, timing, torch_compat, torch_state
from orch_agent.capture import Capture
from orch_agent.cuda import Gpu, Graphs
from orch_agent.errors import Refused, is_jobs, log, suppress_own
from orch_agent.farewell import Farewell
from orch_agent.gpu_memory import GpuMemory
from orch_agent.history import keeper
from orch_agent.link.protocol import CapturePlan
from orch_agent.link.server import Server
from orch_agent.native import Socket, posix, thread, time
from orch_agent.probes.base import Subject
from orch_agent.probes.registry import Probes
from orch_agent.profilers import exclusive, gloo
from orch_agent.profilers.base import Rank
from orch_agent.role import Role
from orch_agent.steps.forward import ForwardSteps
from orch_agent.steps.optimizer import OptimizerSteps
from orch_agent.steps.resumed import STEPS_COMPARED, Resumption

# Ranks that are given the agent one by one agree on their step numbers within this time.
_INJECTION_S = 300
_STEPS_KEPT_BEFORE = 256
_MAX_STEP_WAIT_S = 1


class Toggle(Protocol):
    """Starts or stops a trace. The agent flips it at the next step after `signalled` is set."""

    def flip(self) -> None: ...


class Agent:
    """The step count, the history and at most one capture.

    The code that drives the agent imports it, and so is passed in: `serve` answers one worker's
    connection on a thread of its own, and `make_toggle` sets up the signal, if that is wanted.
    """

    def __init__(
        self,
        serve: Callable[[Agent, Socket], None],
        make_toggle: Callable[[Agent], Toggle | None],
    ) -> None:
        self._serve = serve
        self.gc = timing.GcWatch()
        self.torch_problems: dict[str, str] = {}
        self._watches_torch = False
        self.graphs = Graphs()
        self.role = Role(self._begin_in_a_fork)
        self.memory = GpuMemory(lambda: (self.step, self.thread_id), lambda: self.farewell.wake())
        self._optimizer_steps: OptimizerSteps | None = None
        self._main_thread: threads.MainThreadCall | None = None
        # This can fail, so it comes before anything in the job is changed.
        self._begin_in_this_process()
        self._toggle = make_toggle(self)
        self.gc.start()
        patches.watch_forks()
        atexit.register(self._at_exit)

    def _begin_in_this_process(self) -> None:
        """Reset the state and listen on a socket.

        A forked child does this at its first step, or as it starts on a function of the job's own.
        """
        self.step = 0
        self.step_source: str | None = None
        self.thread_id: int | None = None
        self.native_thread_id: int | None = None
        self.probes = Probes(Subject(self._parameters, self.graphs, self.memory))
        self.history: keeper.Keeper | None = None
        self.capture: Capture | None = None
        self.signalled = False
        self.renumber_by = 0
        """To be added to the step count at the next step."""
        self.is_abandoned = False
        self.farewell = Farewell()
        self.first_step_ns: int | None = None
        self.startup: dict[str, Any] | None = None
        """Where the time to the first step went, as a follower saw it."""
        self.resumption = Resumption()
        self._lock = thread.allocate_lock()
        self._forward_steps: ForwardSteps | None = None
        patches.in_child[self] = functools.partial(
            vars(self).update, step_source=None, capture=None
        )
        self._server = Server(lambda connection: self._serve(self, connection))
        self._pid = posix.getpid()

    def _begin_in_a_fork(self) -> None:
        with suppress_own(Exception):
            self._begin_in_this_process()
            # Such a child runs no exit handlers but multiprocessing's.
            sys.modules["multiprocessing.util"].Finalize(None, self._server.unlink, exitpriority=0)

    def watch_torch(self) -> None:
        """Hook into torch, for each feature whose private torch names were all found."""
        torch = torch_state.loaded()
        if torch is None or self._watches_torch:
            return
        self._watches_torch = True
        self.torch_problems = torch_compat.probe()
        for feature, problem in self.torch_problems.items():
            log(f"{feature} are off, because {problem}.")
        if hasattr(torch.cuda, "CUDAGraph"):
            self.graphs.watch(torch)
        with suppress_own(Exception):
            self.memory.watch()
        with suppress_own(Exception):
            self.role.watch()
        if "torch traces" not in self.torch_problems:
            self._main_thread = threads.MainThreadCall(self._check_budget, torch_compat.untraced)
            gloo.watch()
            exclusive.watch(self._give_way)
        if "automatic steps" not in self.torch_problems:
            self._optimizer_steps = OptimizerSteps(
                self.graphs, lambda: self.on_step("optimizer"), self._on_skip
            )

    def watch_running_torch(self) -> None:
        """Hook into a torch that is in use, and find the profilers and graphs that it has made."""
        torch = torch_state.loaded()
        self.role.came_late = True
        # No capture may be armed before those are known.
        with self._lock:
            self.watch_torch()
            profile = torch.autograd.profiler.profile
            graph = getattr(torch.cuda, "CUDAGraph", profile)
            for found in torch_state.instances(profile, graph):
                if isinstance(found, profile):
                    exclusive.note_earlier(found)
                else:
                    self.graphs.latest, self.graphs.may_be_capturing = weakref.ref(found), True
        self.probes.sequences.read_all_until_s = time.monotonic() + _INJECTION_S

    def on_step(self, source: str) -> None:
        """Record the end of a step. With no capture, this must take only microseconds."""
        try:
            if source != self.step_source and not self._adopt(source):
                return
            if self.renumber_by:
                self._renumber()
            self.step += 1
            self.farewell.step[0] = self.step
            boundary = {"step": self.step, "time_ns": time.monotonic_ns()}
            if self.step <= STEPS_COMPARED:
                self._note_start(boundary["time_ns"])
            capture = self.capture
            if capture is not None and self.step >= capture.plan.lead_in_step:
                boundary["is_own"] = True
            self.probes.at_boundary(boundary)
            if self.gc.unsorted:
                self.gc.sort()
            if capture is not None:
                capture.at_boundary(boundary)
                if self.is_abandoned and capture.has_wound_down:
                    self._forget(capture)
            if self.signalled and self._toggle:
                self.signalled = False
                self._toggle.flip()
        except Exception as error:
            if is_jobs(error):
                raise

    def arm(
        self, plan: CapturePlan, clock: timing.Clock, root: str | None = None
    ) -> Capture | None:
        """Create a capture and return it, or None if it is too late for the plan's lead-in."""
        with self._lock:
            if self.capture is not None:
                raise Refused("another capture is under way")
            rank = Rank(
                gpu=self._find_gpu,
                graphs=self.graphs,
                clock=self.probes.clock,
                usual_lead_ns=self._usual_lead_ns,
                is_busy=self.probes.sequences.is_busy,
                check_budget=self._check_budget,
                check_on_main_thread=self._main_thread,
            )
            capture = Capture(plan, rank, clock, root)
            if plan.lead_in_step <= self.step:
                capture.wind_down()
                return None
            capture.boundaries += timing.snapshot(self.probes.boundaries)[-_STEPS_KEPT_BEFORE:]
            self.probes.set_in_session(True)
            self.is_abandoned, self.capture = False, capture
            return capture

    def export(self, capture: Capture) -> dict[str, str]:
        """Write an ended capture's files off the training thread, and return them by kind."""
        if capture.end_step is not None:
            self._let_job_run()
        return capture.save()

    def free(self, capture: Capture) -> None:
        if capture.end_step is not None:
            self._let_job_run()
        capture.free()

    def release(self, capture: Capture) -> None:
        """Detach a capture. One that still runs is first stopped by the training thread."""
        capture.abandon()
        if self.capture is capture:
            self.is_abandoned = True
            if capture.has_wound_down:
                self._forget(capture)

    def count_forwards(self) -> None:
        """Count forward passes as steps, if the job has no optimizer and marks no steps."""
        if torch_state.loaded() is None or self._forward_steps is not None:
            return
        if self.step_source in (None, "forward"):
            torch_compat.require("automatic steps")
            if not torch_compat.has_optimizer():
                self.probes.restart([])
                self._forward_steps = ForwardSteps(self._on_forward, self._on_compile)

    def stop_counting_forwards(self) -> None:
        """Remove the forward hook, unless a capture still needs the boundary at which it stops."""
        if self._forward_steps is not None and self.capture is None:
            self._forward_steps.remove()
            self._forward_steps = None
            self._forget_forwards()

    def _on_skip(self, was_skipped: bool) -> None:
        subject = self.probes.subject
        subject.skipped_updates = (subject.skipped_updates + 1) * was_skipped

    def _on_forward(self) -> None:
        self.on_step("forward")
        # The hook may have been running while another thread removed it.
        if self._forward_steps is None:
            self._forget_forwards()

    def _on_compile(self) -> None:
        """Take the forward hook off at once, and with it a capture that would see no more steps."""
        if capture := self.capture:
            capture.give_way("the job began to compile")
            capture.wind_down()
        if self._forward_steps:
            self._forward_steps.remove()

    def _forget_forwards(self) -> None:
        """Reset the step count, which would otherwise stand still and look like a stall."""
        if self.step_source == "forward":
            self.step, self.step_source = 0, None
            self.probes.restart([])

    def _let_job_run(self) -> None:
        """Wait for the job to make a step: stopping, writing and freeing a trace hold the GIL."""
        step = self.step
        threads.wait_until(lambda: self.step != step, _MAX_STEP_WAIT_S, 0.01)

    def _forget(self, capture: Capture) -> None:
        with self._lock:
            if self.capture is capture:
                self.capture = None
                self.probes.set_in_session(False)
        # The profilers refer back to the capture, and a trace must not wait for a full collection.
        capture.profilers.clear()
        self.stop_counting_forwards()

    def _adopt(self, source: str) -> bool:
        """Switch to `source` for steps and return True, unless a better source is in use."""
        if self._pid != posix.getpid():
            self._begin_in_this_process()
        order = (None, "forward", "optimizer", "manual")
        if order.index(source) < order.index(self.step_source):
            return False
        if self.capture is not None:
            self.capture.ask_to_end("the job began to mark its steps in another way")
        self.probes.restart([])
        self.thread_id, self.native_thread_id = thread.get_ident(), thread.get_native_id()
        self.step, self.step_source = 0, source
        self.graphs.may_be_capturing = False
        # Forward passes are counted only during a session.
        if source != "forward" and keeper.is_wanted():
            self._begin_history()
        return True

    def _note_start(self, time_ns: int) -> None:
        if self.step_source != "forward":
            self.first_step_ns = self.first_step_ns or time_ns
            with suppress_own(Exception):
                leader = self._optimizer_steps.leader() if self._optimizer_steps else None
                self.resumption.note(self.step, leader)

    def _renumber(self) -> None:
        """Shift the steps so far, unless a capture counts on their numbers."""
        if self.capture is None:
            by, self.renumber_by = self.renumber_by, 0
            rows = timing.snapshot(self.probes.boundaries)
            for row in rows:
                row["step"] += by
            self.step += by
            self.probes.restart(rows)
            if self.history:
                self._begin_history()

    def _begin_history(self) -> None:
        if self.history:
            self.history.stop()
        self.history = keeper.Keeper(self.probes, self.gc)
        self.history.start()

    def gpu(self) -> Gpu | None:
        return self.probes.subject.gpu or self._find_gpu()

    def _find_gpu(self) -> Gpu | None:
        return Gpu.find(self._parameters)

    def _usual_lead_ns(self) -> int | None:
        if self.capture is None:
            return None
        rows = [
            row for row in self.capture.boundaries if row["step"] <= self.capture.plan.lead_in_step
        ]
        leads_ns = sorted(self.probes.clock.lead_ns(row) for row in rows if "gpu_ns" in row)
        return leads_ns[len(leads_ns) // 2] if leads_ns else None

    def _parameters(self) -> list[Any]:
        source = self._forward_steps or self._optimizer_steps
        return source.parameters() if source else []

    def _check_budget(self) -> None:
        with suppress_own(Exception):
            if self.capture is not None:
                self.capture.check_budget()

    def _give_way(self, to_kineto: bool) -> None:
        if capture := self.capture:
            capture.give_way("the job started its own profiler", to_kineto=to_kineto)

    def _at_exit(self) -> None:
        with suppress_own(Exception):
            if self._pid == posix.getpid():
                self._server.unlink()
            if self.history:
                self.history.stop()
            if self.capture is not None:
                self.capture.end_now("the rank exited")
                self.capture.abandon()
            if self._pid == posix.getpid():
                self.farewell.say()
