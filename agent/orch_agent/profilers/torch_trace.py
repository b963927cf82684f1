"""torch.profiler, within a budget of events, pause and disk."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any, Callable

from orch_agent import torch_state
from orch_agent.plan import Plan
from orch_agent.profilers import exclusive
from orch_agent.profilers.annotations import Annotated, Annotations
from orch_agent.profilers.base import Refused
from orch_agent.profilers.in_flight import InFlight
from orch_agent.scratch import free_bytes

# Writing a trace has taken up to 1.4 times as long as stopping it, and 330 to 700 bytes an event.
_EXPORT_PER_STOP = 1.5
_BYTES_PER_EVENT = 700
# In steps. An operation that is still in flight by then may never end.
_MAX_DEFERRALS = 8


class TorchTrace(Annotated):
    """Kineto cannot count events while it runs, so one step is traced and dropped to measure."""

    def __init__(self, plan: Plan, on_forward: Callable[[], None]) -> None:
        self._torch = torch_state.loaded()
        if self._torch is None:
            raise Refused("the job does not use torch")
        self._plan = plan
        self._on_forward = on_forward
        self._prepared: Any = None
        self._in_flight: InFlight | None = None
        self._deferrals = 0
        self._in_window = False
        self._result: Any = None
        self.tear_down_cupti = True

    def lead_in(self) -> None:
        self._prepare(needs_events=True)
        self._start()

    def warm_up(self) -> None:
        if torch_state.uses_cuda():
            self._torch.cuda.synchronize()
        began_s = time.thread_time()
        # Starting again while CUPTI is still being torn down has crashed jobs.
        trial = self._stop(tear_down=False)
        pause_s = (time.thread_time() - began_s) * _EXPORT_PER_STOP
        events = len(trial.profiler.kineto_results.events())
        self.step_limit = _step_limit(self._plan, max(1, events), pause_s)
        if self.step_limit[0] < 1:
            raise Refused(
                f"one step has {events:,} events and would pause the rank for {pause_s:.2g} s, "
                f"which is over {self.step_limit[1]}"
            )
        self._prepare(needs_events=self._plan.flops or self._plan.stacks)

    def start(self, step: int) -> None:
        self._start()
        self._in_window = True
        self.next_step(step)

    def settle(self) -> bool:
        if self._in_flight is None:
            return True
        self._in_flight.stop_following()
        if self._annotations:
            annotations, self._annotations = self._annotations, None
            annotations.close()
        if self._deferrals >= _MAX_DEFERRALS or self._in_flight.have_ended():
            return True
        self._torch.autograd._enable_record_function(False)
        self._deferrals += 1
        return False

    def stop(self) -> None:
        if self._prepared is not None:
            stopped = self._stop(tear_down=self.tear_down_cupti)
            self._result = stopped if self._in_window else None

    def export(self, folder: str) -> dict[str, str]:
        if self._result is None:
            return {}
        files = {"trace": os.path.join(folder, "trace.json")}
        self._result.export_chrome_trace(files["trace"])
        if self._plan.flops:
            # torch works FLOPs out but leaves them out of its trace. The worker adds them.
            events = self._result.profiler.kineto_results.events()
            files["flops"] = os.path.join(folder, "flops.json")
            with open(files["flops"], "w") as file:
                json.dump({e.correlation_id(): e.flops() for e in events if e.flops()}, file)
        return files

    def release(self) -> None:
        self._result = None

    def _prepare(self, *, needs_events: bool) -> None:
        config = self._torch._C._profiler._ExperimentalConfig
        # Where torch has this option, it writes the same trace and stops sooner.
        is_lean = hasattr(config, "trace_only") and not needs_events
        kinds = self._torch.profiler.ProfilerActivity
        profile = self._torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if torch_state.uses_cuda() else [kinds.CPU],
            record_shapes=self._plan.shapes,
            profile_memory=self._plan.memory,
            with_stack=self._plan.stacks,
            with_flops=self._plan.flops,
            with_modules=self._plan.modules,
            experimental_config=config(trace_only=True) if is_lean else None,
        )
        # Only schedules use it, and its cycles would keep each trace until a full collection.
        getattr(profile, "action_map", {}).clear()
        with exclusive.claim(self._torch):
            profile.prepare_trace()
        self._prepared = profile

    def _start(self) -> None:
        self._prepared.start_trace()
        self._in_flight = InFlight(self._torch)
        self._annotations = Annotations(
            self._torch, modules=self._plan.modules, on_forward=self._on_forward
        )

    def _stop(self, *, tear_down: bool) -> Any:
        profile, self._prepared = self._prepared, None
        try:
            if self._in_flight:
                self.settle()
            elif not self._torch.autograd._profiler_enabled():
                # Kineto has no way back from "prepared" but through a start.
                profile.start_trace()
        finally:
            if self._deferrals:
                self._torch.autograd._enable_record_function(True)
            self._in_flight, self._deferrals = None, 0
            with _cupti_teardown(self._torch, tear_down):
                profile.stop_trace()
        return profile


def _step_limit(plan: Plan, events: int, pause_s: float) -> tuple[int, str]:
    disk_bytes = min(plan.max_bytes, free_bytes() // 2)
    return min(
        (plan.max_events // events, "the event budget (--max-events)"),
        (int(plan.max_pause_s / max(pause_s, 1e-6)), "the pause budget (--max-pause)"),
        (disk_bytes // (events * _BYTES_PER_EVENT), "the disk budget (--max-disk, or free space)"),
    )


@contextlib.contextmanager
def _cupti_teardown(torch: Any, wanted: bool) -> Iterator[None]:
    """A job can stay 10 to 20% slower until CUPTI is torn down.

    Teardown can crash CUDA graphs before CUDA 12.6, and the user's own setting wins.
    """
    if not torch_state.uses_cuda() or not torch.version.cuda:
        yield
        return
    theirs = os.environ.get("TEARDOWN_CUPTI")
    is_safe = tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 6)
    os.environ["TEARDOWN_CUPTI"] = (theirs or str(int(is_safe))) if wanted else "0"
    try:
        yield
    finally:
        if theirs is None:
            del os.environ["TEARDOWN_CUPTI"]
        else:
            os.environ["TEARDOWN_CUPTI"] = theirs
