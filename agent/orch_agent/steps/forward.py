"""Step boundaries for a job with no optimizer: each return from one outermost module."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable

from orch_agent import torch_state
from orch_agent.profilers.base import Refused
from orch_agent.steps.stack import is_nested


class ForwardSteps:
    """Costs microseconds at every module call, so it is only in place during a session.

    The boundary comes after the call, so that a profiler that starts there sees all of the next.
    """

    def __init__(self, torch: Any, on_step: Callable[[], None]) -> None:
        if torch_state.has_compiled():
            raise Refused(
                "the job has no optimizer, and counting its forward passes would make "
                "torch.compile compile again: call orch_agent.step() after each batch"
            )
        self._on_step = on_step
        self._module = torch.nn.modules.module
        self._leader: Callable[[], Any] = lambda: None
        self._thread: int | None = None
        is_compiling = torch_state.compile_check()

        def hook(module: Any, args: Any, result: Any) -> None:
            if not is_compiling():
                self._after_forward(module)

        self._hook = self._module.register_module_forward_hook(hook)

    def remove(self) -> None:
        self._hook.remove()

    def _after_forward(self, module: Any) -> None:
        try:
            if self._leader() is None and self._may_lead(module):
                self._leader, self._thread = weakref.ref(module), threading.get_ident()
            leads = module is self._leader() and threading.get_ident() == self._thread
            if leads and torch_state.is_safe_point():
                self._on_step()
        except Exception:
            pass

    def _may_lead(self, module: Any) -> bool:
        """Losses and transforms look outermost too, but have no parameters."""
        has_parameters = next(module.parameters(), None) is not None
        return has_parameters and not is_nested(self._module.__file__, "_call_impl")
