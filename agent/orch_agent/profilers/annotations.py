"""The ranges in a torch trace: ours for steps and modules, and the job's own."""

from __future__ import annotations

from typing import Any, Callable

from orch_agent import torch_compat, torch_state
from orch_agent.errors import is_jobs, suppress_own
from orch_agent.native import thread
from orch_agent.patches import Patches, WeakMap

FORWARD_RANGE = "orch::forward"
CUT_RANGE = "orch::cut"
MODULE_RANGE_PREFIX = "nn.Module: "
_OPTIMIZER_RANGE_PREFIX = "Optimizer.step#"


class Annotations:
    """Adds ranges to one run of a torch profiler, on the thread that started it.

    Ours bypass torch's dispatcher, so `jit.trace` and `make_fx` cannot put them into a graph.

    A range that opens under one profiler and closes under the next writes to freed memory. So
    every `record_function` is tracked, and those still open are ended before the profiler stops.
    Ending one twice is harmless.
    """

    def __init__(self, *, modules: bool) -> None:
        self.in_step: Callable[[], None] | None = None
        """While set, it is called at each module call and each range that the job opens."""
        self.gets_control = False
        """Whether `in_step` would have been called, other than by the optimizer."""
        self._modules = modules
        self._begin = torch_compat.find("enter_range")
        self._end = torch_compat.find("exit_range")
        self._thread: int | None = None
        self._jobs_ranges = WeakMap()
        self._named: dict[str, list[Any]] = {}
        self._forwards: list[tuple[Any, Any]] = []
        self._module_names: dict[int, str] = {}
        self._steps: list[Any] = []
        self._patches, self._hooks = Patches(), Patches()

    def open(self) -> None:
        self._hooks.undo()
        self._patches.undo()
        self._thread = thread.get_ident()
        self._track_jobs_ranges()
        # Adding global hooks can make torch.compile compile again, which costs a job minutes.
        if not torch_compat.has_compiled():
            self._watch_modules()
            self._patches.before_compile(self._hooks.undo)
            self.gets_control = True

    def next_step(self, step: int) -> None:
        if self._thread is not None:
            self._end_step()
            self._steps.append(self._begin(f"ProfilerStep#{step}"))

    def enter(self, name: str) -> None:
        if self._thread is not None:
            self._named.setdefault(name, []).append(self._begin(name))

    def exit(self, name: str) -> None:
        if self._named.get(name):
            self._end(self._named[name].pop())

    def mark_cut(self) -> None:
        """Show in the trace that its last step is not whole."""
        if self._thread is not None:
            self._end(self._begin(CUT_RANGE))

    def close(self) -> None:
        self._hooks.undo()
        self._patches.undo()
        self._thread = None
        self._end_step()
        for name in self._named:
            while self._named[name]:
                self.exit(name)
        self._end_jobs_ranges("")

    def _end_step(self) -> None:
        # The step hook runs inside the optimizer's range, which belongs to the step that ends.
        self._end_jobs_ranges(_OPTIMIZER_RANGE_PREFIX)
        while self._forwards:
            self._end(self._forwards.pop()[1])
        while self._steps:
            self._end(self._steps.pop())

    def _end_jobs_ranges(self, prefix: str) -> None:
        for opened in self._jobs_ranges:
            # Under a tracer, the record can be a stand-in that torch refuses.
            with suppress_own(Exception):
                if opened.name.startswith(prefix):
                    self._end(opened.record)
                    self._jobs_ranges.pop(opened)

    def _track_jobs_ranges(self) -> None:
        """Watch assignments to `record_function.record`: None when it is made, then its handle.

        TorchScript compiles that class's methods, so wrapping one would break `jit.script`.
        """

        def assign(_: Any, opened: Any, record: Any) -> None:
            vars(opened)["record"] = record
            try:
                if record is None:
                    if self.in_step:
                        self.in_step()
                elif thread.get_ident() == self._thread:
                    self._jobs_ranges.add(opened)
                    self.gets_control |= not opened.name.startswith("Optimizer.")
            except Exception as error:
                if is_jobs(error):
                    raise

        setter = torch_compat.untraced(assign) if torch_compat.has_compiled() else assign
        record_function = torch_state.loaded().autograd.profiler.record_function
        self._patches.set(record_function, "record", type("Tracker", (), {"__set__": setter})())

    def _watch_modules(self) -> None:
        is_compiling = torch_compat.find("is_compiling")

        def guarded(action: Callable[[Any], None]) -> Callable[..., None]:
            def hook(module: Any, *_: Any) -> None:
                if is_compiling():
                    return
                try:
                    if thread.get_ident() == self._thread:
                        action(module)
                except Exception as error:
                    if is_jobs(error):
                        raise

            return hook

        self._hooks.add_hook(torch_compat.find("forward_pre_hooks"), guarded(self._before))
        self._hooks.add_hook(torch_compat.find("forward_hooks"), guarded(self._after))

    def _before(self, module: Any) -> None:
        if self.in_step:
            self.in_step()
        # Checkpointing calls modules again inside backward(), and that is no forward pass.
        if self._steps and not self._forwards and torch_state.is_safe_point():
            self._forwards.append((module, self._begin(FORWARD_RANGE)))
        if self._modules and self._forwards:
            name = MODULE_RANGE_PREFIX + self._name(module)
            self._forwards.append((module, self._begin(name)))

    def _after(self, module: Any) -> None:
        # Also end the ranges inside this module's, which calls that raised have left open.
        while id(module) in [id(called) for called, _ in self._forwards]:
            self._end(self._forwards.pop()[1])

    def _name(self, module: Any) -> str:
        if id(module) not in self._module_names:
            for path, child in module.named_modules():
                kind = type(child).__name__
                self._module_names.setdefault(id(child), f"{path} ({kind})" if path else kind)
        return self._module_names[id(module)]
