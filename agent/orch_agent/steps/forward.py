"""Step boundaries for a job with no optimizer: each return from one outermost module."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from orch_agent import torch_compat, torch_state
from orch_agent.errors import Refused, is_jobs
from orch_agent.native import thread
from orch_agent.patches import Patches
from orch_agent.stacks import is_nested


class ForwardSteps:
    """Calls `on_step` whenever the leader, the first outermost module with parameters, returns.

    The hook costs microseconds at every module call, so it is installed only during a session.
    The boundary comes after the call, so that a profiler that starts there sees all of the next.
    """

    def __init__(self, on_step: Callable[[], None], on_compile: Callable[[], None]) -> None:
        """`on_compile` must remove the hook, which would otherwise be compiled in."""
        if torch_compat.has_compiled():
            raise Refused(
                "the job has no optimizer, and counting its forward passes would make "
                "torch.compile compile again: call orch_agent.step() after each batch"
            )
        self._on_step = on_step
        self._leader: Callable[[], Any] = lambda: None
        self._thread: int | None = None
        self._module_call = torch_compat.find("module_call").__code__
        is_compiling = torch_compat.find("is_compiling")

        def hook(module: Any, args: Any, result: Any) -> None:
            if not is_compiling():
                self._after_forward(module)

        self._patches = Patches()
        self._patches.add_hook(torch_compat.find("forward_hooks"), hook)
        self._patches.before_compile(on_compile)

    def remove(self) -> None:
        self._patches.undo()

    def parameters(self) -> list[Any]:
        leader = self._leader()
        return [] if leader is None else list(leader.parameters())

    def _after_forward(self, module: Any) -> None:
        try:
            if self._leader() is None and self._may_lead(module):
                self._thread, self._leader = thread.get_ident(), weakref.ref(module)
            leads = module is self._leader() and thread.get_ident() == self._thread
            if leads and torch_state.is_safe_point():
                self._on_step()
        except Exception as error:
            if is_jobs(error):
                raise

    def _may_lead(self, module: Any) -> bool:
        """Return whether a module is outermost and, unlike a loss or transform, has parameters."""
        has_parameters = next(module.parameters(), None) is not None
        return has_parameters and not is_nested(self._module_call)
