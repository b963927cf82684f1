"""Step boundaries from a global optimizer hook."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, Callable

from orch_agent import torch_state
from orch_agent.steps.stack import is_nested

# After this many steps of other optimizers alone, the counted one is taken to be retired.
_PATIENCE = 32


class OptimizerSteps:
    """Calls `on_step` once per iteration, by following one outermost optimizer.

    The hook fires for every optimizer, for the one inside a ZeroRedundancyOptimizer, and twice
    for a subclass that calls `super().step()`.
    """

    def __init__(self, torch: Any, on_step: Callable[[], None]) -> None:
        self._torch = torch
        self._on_step = on_step
        self._graph_task_id = torch._C._current_graph_task_id
        self._module: Any = sys.modules["torch.optim.optimizer"]
        self._leader: Callable[[], Any] = lambda: None
        self._reentrant: weakref.WeakSet[Any] = weakref.WeakSet()
        self._leader_reenters = False
        self._others_in_a_row = 0
        self._deferred: Any = None
        self._module.register_optimizer_step_post_hook(self._make_hook())

    def _make_hook(self) -> Callable[[Any, Any, Any], None]:
        """Traced, the hook would make a compiled optimizer compile again at every step.

        The wrapper that prevents that costs thrice what the hook does, so it is used only while
        Dynamo watches. This form of it imports Dynamo when called, not during `import torch`.
        """
        after_step = self._after_step
        untraced = self._torch._disable_dynamo(lambda optimizer: after_step(optimizer))
        is_compiling = torch_state.compile_check()
        frames = self._torch._C._dynamo.eval_frame
        dynamo_watches = getattr(frames, "get_eval_frame_callback", lambda: True)

        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_compiling() or dynamo_watches():
                untraced(optimizer)
            else:
                after_step(optimizer)

        return hook

    def _after_step(self, optimizer: Any) -> None:
        try:
            if self._graph_task_id() != -1:
                self._defer()
            elif (optimizer is self._leader() and not self._leader_reenters) or self._leads(
                optimizer
            ):
                self._others_in_a_row = 0
                self._on_step()
        except Exception:
            pass

    def _leads(self, optimizer: Any) -> bool:
        if is_nested(self._module.__file__, "wrapper"):
            self._reentrant.add(optimizer)
            return False
        leader = self._leader()
        if leader is not None and leader is not optimizer:
            self._others_in_a_row += 1
            if self._others_in_a_row <= _PATIENCE:
                return False
        self._leader = weakref.ref(optimizer)
        self._leader_reenters = optimizer in self._reentrant
        return True

    def _defer(self) -> None:
        """With the optimizer inside backward(), the next forward pass is the first safe place."""
        if self._deferred is not None or self._leader() is not None:
            return
        is_compiling = torch_state.compile_check()

        def before_forward(module: Any, args: Any) -> None:
            if is_compiling():
                return
            with contextlib.suppress(Exception):
                if self._deferred is not None and self._graph_task_id() == -1:
                    self._deferred.remove()
                    self._deferred = None
                    if self._leader() is None:
                        self._on_step()

        hooks = self._torch.nn.modules.module
        self._deferred = hooks.register_module_forward_pre_hook(before_forward)
