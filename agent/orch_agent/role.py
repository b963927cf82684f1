"""Tells what a process does in its job, and what it is called there, without asking it anything."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable

from orch_agent import torch_compat, torch_state
from orch_agent.native import posix

# The libraries whose child processes work for their parent, and are no part of the job's cycle.
_LIBRARIES = ("concurrent", "multiprocessing", "torch", "tensorboard", "tensorboardX", "wandb")


class Role:
    """`on_fork` is called in each forked child that runs a function of the job's own."""

    def __init__(self, on_fork: Callable[[], None]) -> None:
        self._on_fork, self._pid = on_fork, posix.getpid()
        self._has_model = False
        self.came_late = False
        """The job was running before the agent came, so its models were made unseen."""

    def watch(self) -> None:
        hooks = torch_compat.find("parameter_hooks")
        if hooks is not None:
            hooks[id(self)] = self._note_parameter
        util: Any = sys.modules.get("multiprocessing.util")
        if util is not None:
            util.register_after_fork(self, Role.after_fork)

    def does(self, step_source: str | None) -> str:
        if step_source == "optimizer":
            return "updates"
        # A worker may ask while torch is still being imported.
        with contextlib.suppress(Exception):
            if torch_compat.has_optimizer():
                return "updates" if step_source or self.came_late else "may_update"
        return "infers" if self._has_model or self.came_late else "other"

    def _note_parameter(self, module: Any, name: str, parameter: Any) -> None:
        self._has_model = True

    def after_fork(self) -> None:
        if posix.getpid() != self._pid and task():
            torch_state.disown_groups()
            self._on_fork()


def task() -> str | None:
    """Return the job's function or class that multiprocessing started this process to run."""
    module: Any = sys.modules.get("multiprocessing.process")
    if module is None or module.parent_process() is None:
        return None
    process = module.current_process()
    target = getattr(process, "_target", None) or type(process)
    target = getattr(target, "func", target)
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    return None if package in _LIBRARIES else str(getattr(target, "__name__", ""))[:100] or None


def ray_job() -> str | None:
    """Return text that names the Ray job of a driver or an actor, among all clusters."""
    ray: Any = sys.modules.get("ray")
    # Ray may be half imported, or shutting down.
    with contextlib.suppress(Exception):
        if ray.is_initialized():
            context = ray.get_runtime_context()
            return f"{context.gcs_address} {context.get_job_id()}"
    return None
