"""Step boundaries from a global optimizer hook."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

from orch_agent import torch_compat
from orch_agent.cuda import Graphs
from orch_agent.errors import is_jobs, suppress_own
from orch_agent.patches import Patches, WeakMap
from orch_agent.stacks import is_nested

# After this many calls that break the job's pattern, the pattern is taken to have changed.
_MAX_IRREGULAR_CALLS = 32
_MAX_GROUPS = 4096


class OptimizerSteps:
    """Calls `on_step` once per iteration, by following one outermost optimizer, the leader.

    The hook fires for every optimizer, for the one inside a ZeroRedundancyOptimizer, twice for a
    subclass that calls `super().step()`, and under DeepSpeed once for each group of parameters.
    """

    def __init__(
        self, graphs: Graphs, on_step: Callable[[], None], on_skip: Callable[[bool], None]
    ) -> None:
        """`on_skip` is told whether `GradScaler` skipped each update. That ends a step too."""
        self._graphs = graphs
        self._on_step = on_step
        self._graph_task_id = torch_compat.find("graph_task_id")
        self._autograd_nodes = torch_compat.find("autograd_nodes") or int
        self._step_wrapper = torch_compat.find("optimizer_wrapper")(int).__code__
        self.leader: Callable[[], Any] = lambda: None
        self._reentrant = WeakMap()
        self._leader_reenters = False
        self._others_in_a_row = 0
        self._work_at_last_step = self._made_in_last_step = 0
        self._opening_parameter: int | None = None
        self._updated: set[int | None] = set()
        self._repeats = 0
        self._deferred = Patches()
        self._is_deferred = False
        graphs.on_optimizer = self._after_step
        self._calls = 0
        torch_compat.find("optimizer_hook")(self._make_hook())
        if scaler := torch_compat.find("scaler"):
            self._watch_scaler(scaler, on_skip)

    def parameters(self) -> list[Any]:
        groups = getattr(self.leader(), "param_groups", ())
        return [parameter for group in groups for parameter in group["params"]]

    def _make_hook(self) -> Callable[[Any, Any, Any], None]:
        """Return the hook that torch calls after each optimizer step.

        If Dynamo traced it, a compiled optimizer would compile again at every step. The wrapper
        that prevents this costs three times as much as the hook, so it is used only under Dynamo.
        """
        after_step = self._after_step
        # torch keeps its wrapper in an attribute, which a bound method cannot take.
        untraced = torch_compat.untraced(lambda optimizer: after_step(optimizer))
        is_compiling = torch_compat.find("is_compiling")
        dynamo_watches = torch_compat.find("dynamo_callback") or (lambda: True)

        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_compiling() or dynamo_watches():
                untraced(optimizer)
            else:
                after_step(optimizer)

        return hook

    def _watch_scaler(self, scaler: Any, on_skip: Callable[[bool], None]) -> None:
        step: Any = getattr(scaler, torch_compat.SCALERS_STEP, None)
        is_compiling = torch_compat.find("is_compiling")

        def note(optimizer: Any, calls_before: int) -> None:
            with suppress_own(Exception):
                was_skipped = self._calls == calls_before
                # An optimizer of another library's has no hook, so its updates are not seen.
                if getattr(type(optimizer).step, "hooked", False):
                    if self.leader() in (None, optimizer):
                        on_skip(was_skipped)
                    if was_skipped:
                        self._after_step(optimizer)

        @functools.wraps(step)
        def pass_through(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or dynamo_watches():
                return step(scaler, optimizer, *args, **kwargs)
            calls_before = self._calls
            result = step(scaler, optimizer, *args, **kwargs)
            note(optimizer, calls_before)
            return result

        dynamo_watches = torch_compat.find("dynamo_callback") or (lambda: False)
        if step:
            setattr(scaler, torch_compat.SCALERS_STEP, pass_through)

    def _after_step(self, optimizer: Any) -> None:
        try:
            self._calls += 1
            if self._graphs.latest is not None and self._graphs.is_capturing(optimizer):
                return
            if self._graph_task_id() != -1:
                self._defer()
            elif (optimizer is self.leader() and not self._leader_reenters) or self._leads(
                optimizer
            ):
                self._others_in_a_row = 0
                work = self._autograd_nodes() + self._graphs.replays
                made, parameter = abs(work - self._work_at_last_step), _first_parameter(optimizer)
                if not made:
                    if self._steps_without_autograd(parameter):
                        self._on_step()
                # ZeRO 3 makes a few autograd nodes between its updates of different parameters.
                elif parameter == self._opening_parameter or made >= self._made_in_last_step:
                    self._work_at_last_step, self._made_in_last_step = work, made
                    self._opening_parameter, self._updated = parameter, {parameter}
                    self._repeats = 0
                    self._on_step()
        except Exception as error:
            if is_jobs(error):
                raise

    def _steps_without_autograd(self, parameter: int | None) -> bool:
        """Return whether a call with no forward and backward pass since the last one is a step.

        It is normally the rest of the same update. But a job that makes its gradients in some other
        way shows itself by updating the same parameters again and again.
        """
        if parameter not in self._updated and 0 < len(self._updated) < _MAX_GROUPS:
            self._updated.add(parameter)
            return False
        self._updated = {parameter}
        self._repeats += 1
        return self._work_at_last_step == 0 or self._repeats > _MAX_IRREGULAR_CALLS

    def _leads(self, optimizer: Any) -> bool:
        """Return whether this call is the leader's. A leader that stops stepping is replaced."""
        if is_nested(self._step_wrapper):
            self._reentrant.add(optimizer)
            return False
        leader = self.leader()
        if leader is not optimizer:
            self._others_in_a_row += 1
            if leader is not None and self._others_in_a_row <= _MAX_IRREGULAR_CALLS:
                return False
            self._repeats = self._made_in_last_step = 0
        self._leader_reenters = optimizer in self._reentrant
        self.leader = weakref.ref(optimizer)
        return True

    def _defer(self) -> None:
        """End the step at the next forward pass, since the optimizer ran inside backward()."""
        if self._is_deferred or self.leader() is not None:
            return
        is_compiling = torch_compat.find("is_compiling")

        def before_forward(module: Any, args: Any) -> None:
            if is_compiling():
                return
            with suppress_own(Exception):
                if self._graph_task_id() == -1:
                    self._is_deferred = False
                    self._deferred.undo()
                    if self.leader() is None:
                        self._on_step()

        self._deferred.add_hook(torch_compat.find("forward_pre_hooks"), before_forward)
        self._is_deferred = True


def _first_parameter(optimizer: Any) -> int | None:
    for group in optimizer.param_groups:
        if parameters := group["params"]:
            return id(parameters[0])
    return None
