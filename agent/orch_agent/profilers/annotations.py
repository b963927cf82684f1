"""The ranges in a torch trace: ours for steps and modules, and the job's own."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable

from orch_agent import torch_state
from orch_agent.profilers.base import Profiler

FORWARD_RANGE = "orch::forward"
MODULE_RANGE_PREFIX = "nn.Module: "
_OPTIMIZER_RANGE_PREFIX = "Optimizer.step#"


class Annotated(Profiler):
    """A profiler that shows steps and named ranges while it has annotations."""

    _annotations: Annotations | None = None

    def next_step(self, step: int) -> None:
        if self._annotations:
            self._annotations.next_step(step)

    def enter_range(self, name: str) -> None:
        if self._annotations:
            self._annotations.enter(name)

    def exit_range(self, name: str) -> None:
        if self._annotations:
            self._annotations.exit(name)


class Annotations:
    """Lives as long as one torch profiler runs, on the thread that started it.

    A range that opens under one profiler and closes under the next writes to freed memory. So
    every `record_function` is tracked, and those still open are ended before the profiler stops.
    Ending one twice is harmless.
    """

    def __init__(self, torch: Any, *, modules: bool, on_forward: Callable[[], None]) -> None:
        self._torch = torch
        self._modules = modules
        self._on_forward = on_forward
        self._thread = threading.get_ident()
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._named: dict[str, list[Any]] = {}
        self._forwards: list[tuple[Any, Any]] = []
        self._module_names: dict[int, str] = {}
        self._step: Any = None
        self._hooks: list[Any] = []
        self._record_function = torch.autograd.profiler.record_function
        self._original_enter = self._record_function.__enter__
        self._track_ranges()
        # Adding global hooks can make torch.compile compile again, which costs a job minutes.
        if not torch_state.has_compiled():
            self._watch_modules()

    def next_step(self, step: int) -> None:
        self._end_step()
        self._step = self._begin(f"ProfilerStep#{step}")

    def enter(self, name: str) -> None:
        self._named.setdefault(name, []).append(self._begin(name))

    def exit(self, name: str) -> None:
        if self._named.get(name):
            self._end(self._named[name].pop())

    def close(self) -> None:
        self._record_function.__enter__ = self._original_enter
        for hook in self._hooks:
            hook.remove()
        self._end_step()
        for record in list(self._open):
            self._end(record)

    def _begin(self, name: str) -> Any:
        return self._record_function(name).__enter__()

    def _end(self, record: Any) -> None:
        # Not `__exit__`, which a subclass may have given other work.
        if record.run_callbacks_on_exit:
            self._torch.ops.profiler._record_function_exit._RecordFunction(record.record)

    def _end_step(self) -> None:
        """The step hook runs inside the optimizer's range, which belongs to the step that ends."""
        for record in list(self._open):
            if record.name.startswith(_OPTIMIZER_RANGE_PREFIX):
                self._end(record)
        while self._forwards:
            self._end(self._forwards.pop()[1])
        if self._step is not None:
            self._end(self._step)
            self._step = None

    def _track_ranges(self) -> None:
        def enter(record: Any) -> Any:
            result = self._original_enter(record)
            with contextlib.suppress(Exception):
                if threading.get_ident() == self._thread:
                    self._open.add(record)
            return result

        self._record_function.__enter__ = enter

    def _watch_modules(self) -> None:
        is_compiling = torch_state.compile_check()

        def guarded(action: Callable[[Any], None]) -> Callable[..., None]:
            def hook(module: Any, *_: Any) -> None:
                if is_compiling():
                    return
                try:
                    if threading.get_ident() == self._thread:
                        action(module)
                except Exception:
                    pass

            return hook

        hooks = self._torch.nn.modules.module
        self._hooks.append(hooks.register_module_forward_pre_hook(guarded(self._before_forward)))
        self._hooks.append(hooks.register_module_forward_hook(guarded(self._after_forward)))

    def _before_forward(self, module: Any) -> None:
        # Checkpointing calls modules again inside backward(), and that is no forward pass.
        if not self._forwards and torch_state.is_safe_point():
            self._on_forward()
            if self._step is not None:
                self._forwards.append((module, self._begin(FORWARD_RANGE)))
        if self._modules and self._forwards:
            name = MODULE_RANGE_PREFIX + self._name(module)
            self._forwards.append((module, self._begin(name)))

    def _after_forward(self, module: Any) -> None:
        # Ranges above this module's are left by calls that raised.
        while any(called is module for called, _ in self._forwards):
            self._end(self._forwards.pop()[1])

    def _name(self, module: Any) -> str:
        if id(module) not in self._module_names:
            for path, child in module.named_modules():
                kind = type(child).__name__
                self._module_names.setdefault(id(child), f"{path} ({kind})" if path else kind)
        return self._module_names[id(module)]
