"""Keeps our profilers and the job's own apart.

Two Kineto sessions that overlap raise nothing and then crash the process, even while one is only
warming up and no public flag shows it. So the ways into torch's profilers are wrapped, and ours
gives way.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable

from orch_agent.profilers.base import Refused

_theirs: weakref.WeakSet[Any] = weakref.WeakSet()
_calling = threading.local()


def watch(torch: Any, give_way: Callable[[], None]) -> None:
    """Has `give_way` called before the job starts one of torch's profilers."""
    profiler = torch.autograd.profiler
    for cls, entry in (
        (profiler.profile, "_prepare_trace"),
        (profiler.emit_nvtx, "__enter__"),
        (profiler.emit_itt, "__enter__"),
        (torch.autograd.profiler_legacy.profile, "__enter__"),
    ):
        setattr(cls, entry, _entering(getattr(cls, entry), give_way))
        cls.__exit__ = _exiting(cls.__exit__)


@contextlib.contextmanager
def claim(torch: Any) -> Iterator[None]:
    """Surrounds our own call into a profiler, which must not be taken for the job's."""
    if _theirs or torch.autograd._profiler_enabled():
        raise Refused("the job's own profiler is running")
    _calling.ours = True
    try:
        yield
    finally:
        _calling.ours = False


def _entering(original: Callable[..., Any], give_way: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(original)
    def enter(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if not getattr(_calling, "ours", False) and getattr(self, "enabled", True):
                _theirs.add(self)
                give_way()
        return original(self, *args, **kwargs)

    return enter


def _exiting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def leave(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        finally:
            with contextlib.suppress(Exception):
                _theirs.discard(self)

    return leave
