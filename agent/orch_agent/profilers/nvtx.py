"""NVTX ranges over the window, for a job that runs under Nsight Systems."""

from __future__ import annotations

from typing import Any

from orch_agent import torch_state
from orch_agent.plan import Plan
from orch_agent.profilers import exclusive
from orch_agent.profilers.annotations import Annotated, Annotations
from orch_agent.profilers.base import Refused


class Nvtx(Annotated):
    """Also calls cudaProfilerStart and Stop, for `nsys profile --capture-range=cudaProfilerApi`."""

    def __init__(self, plan: Plan) -> None:
        if not torch_state.uses_cuda():
            raise Refused("NVTX needs a rank that uses a GPU")
        self._torch = torch_state.loaded()
        self._plan = plan
        self._emitter: Any = None

    def start(self, step: int) -> None:
        emitter = self._torch.autograd.profiler.emit_nvtx(record_shapes=self._plan.shapes)
        with exclusive.claim(self._torch):
            emitter.__enter__()
        self._emitter = emitter
        self._torch.cuda.profiler.start()
        self._annotations = Annotations(
            self._torch, modules=self._plan.modules, on_forward=lambda: None
        )
        self.next_step(step)

    def stop(self) -> None:
        emitter, self._emitter = self._emitter, None
        annotations, self._annotations = self._annotations, None
        if annotations:
            annotations.close()
        if emitter:
            emitter.__exit__(None, None, None)
            self._torch.cuda.profiler.stop()
