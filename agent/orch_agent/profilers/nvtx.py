"""NVTX ranges over the window, for a job that runs under Nsight Systems."""

from __future__ import annotations

from typing import Any

from orch_agent import cuda, torch_compat, torch_state
from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.profilers import exclusive
from orch_agent.profilers.annotations import Annotations
from orch_agent.profilers.base import Profiler, Rank


class Nvtx(Profiler):
    """Emits NVTX ranges between calls of cudaProfilerStart and cudaProfilerStop.

    Those calls are for `nsys profile --capture-range=cudaProfilerApi`.
    """

    def __init__(self, plan: CapturePlan, rank: Rank) -> None:
        if not torch_state.uses_cuda():
            raise Refused("NVTX needs a rank that uses a GPU")
        exclusive.require_guard()
        self._torch = torch_state.loaded()
        self._plan, self._rank = plan, rank
        self._annotations = Annotations(modules=plan.modules)
        self._emitter: Any = None

    def start(self, step: int) -> None:
        self.stop()
        exclusive.claim()
        self._emitter = self._torch.autograd.profiler.emit_nvtx(
            record_shapes=bool(self._plan.shapes)
        )
        exclusive.ours.add(self._emitter)
        with cuda.selected(self._rank.gpu()):
            self._emitter.__enter__()
            self._torch.cuda.profiler.start()
        self._annotations.open()
        self.next_step(step)

    def next_step(self, step: int) -> None:
        self._annotations.next_step(step)

    def enter_range(self, name: str) -> None:
        self._annotations.enter(name)

    def exit_range(self, name: str) -> None:
        self._annotations.exit(name)

    def stop(self) -> None:
        if self._emitter is None:
            return
        self._annotations.close()
        with cuda.selected(self._rank.gpu()):
            if torch_compat.find("profiler_enabled")():
                self._emitter.__exit__(None, None, None)
            self._torch.cuda.profiler.stop()
        self._emitter = None
