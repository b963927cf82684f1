"""gloo operations that began under a torch trace and have not ended.

When one ends, torch writes the time into the trace's memory, even if a stop has freed that.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from typing import Any, Callable

from orch_agent import torch_state

_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_COLLECTIVE_PREFIXES = ("all", "reduce", "broadcast", "barrier", "gather", "scatter")
_GLOO_THREAD = b"(pt_gloo_runloop) "
_PATIENCE_S, _POLL_S = 0.1, 0.001


class InFlight:
    """Follows the operations that Python starts. DDP's own all end within `backward()`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._collectives: list[Any] = []
        # A send or receive ends only in the job's `wait()`, and a reduce-scatter never says that it
        # has ended. So these count only for as long as the job keeps them.
        self._held_by_job: weakref.WeakSet[Any] = weakref.WeakSet()
        self._originals: dict[str, Any] = {}
        self._uses_gloo = torch_state.uses_gloo()
        if self._uses_gloo:
            for name, method in list(vars(torch.distributed.ProcessGroup).items()):
                if name in _POINT_TO_POINT or name.lstrip("_").startswith(_COLLECTIVE_PREFIXES):
                    self._originals[name] = method
                    setattr(torch.distributed.ProcessGroup, name, self._following(name, method))

    def stop_following(self) -> None:
        while self._originals:
            setattr(self._torch.distributed.ProcessGroup, *self._originals.popitem())

    def have_ended(self) -> bool:
        """Gives gloo's threads a moment: one can wake the job and then lose its core."""
        if not all(work.is_completed() for work in list(self._held_by_job)):
            return False
        deadline_s = time.monotonic() + _PATIENCE_S
        while self._uses_gloo and (self._running() or _gloo_thread_states() - {b"S"}):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True

    def _running(self) -> list[Any]:
        self._collectives = [work for work in self._collectives if not work.is_completed()]
        return self._collectives

    def _following(self, name: str, method: Any) -> Callable[..., Any]:
        @functools.wraps(method)
        def start(group: Any, *args: Any, **kwargs: Any) -> Any:
            work = method(group, *args, **kwargs)
            with contextlib.suppress(Exception):
                is_gloo = group._get_backend_name() == "gloo" or _is_on_host(args)
                if is_gloo and not work.is_completed():
                    if name in _POINT_TO_POINT or "reduce_scatter" in name:
                        self._held_by_job.add(work)
                    else:
                        self._running().append(work)
            return work

        # Dynamo would otherwise compile this wrapper.
        return self._torch._disable_dynamo(start) if torch_state.has_compiled() else start


def _is_on_host(tensors: Any) -> bool:
    while isinstance(tensors, (list, tuple)) and tensors:
        tensors = tensors[0]
    return bool(getattr(tensors, "is_cpu", False))


def _gloo_thread_states() -> set[bytes]:
    states = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
            states.add(file.read().partition(_GLOO_THREAD)[2][:1])
    return states - {b""}
