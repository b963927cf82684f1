"""Keeps our profilers and the job's own apart.

Two Kineto sessions that overlap raise nothing and then crash the process, even while one is only
warming up and no public flag shows it. So every method that starts a torch profiler is wrapped,
to stop ours first. And a trace loses its GPU times once a later one has stopped, so none of ours
starts while the job holds one that it has not used.
"""

from __future__ import annotations

from os import environ
from typing import Any, Callable

from orch_agent import torch_compat, torch_state
from orch_agent.errors import Refused
from orch_agent.patches import WeakMap, observed
from orch_agent.profilers import extensions

ours = WeakMap()
"""The torch profiler objects that the agent starts itself."""
_theirs = WeakMap()
_earlier = WeakMap()
_unread = WeakMap()
_is_watching = False

_READERS = ("export_chrome_trace", "key_averages")
# Nsight Systems and Nsight Compute load themselves into CUDA through these, and then own CUPTI.
_NSIGHT_VARIABLES = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID")


def watch(give_way: Callable[[bool], None]) -> None:
    """Have `give_way` called before the job starts a profiler, with whether that uses Kineto."""
    global _is_watching
    kineto = torch_state.loaded().autograd.profiler.profile

    def entering(profiler: Any) -> None:
        if profiler not in ours and getattr(profiler, "enabled", True):
            _theirs.add(profiler)
            give_way(isinstance(profiler, kineto))

    def exited(profiler: Any) -> None:
        # Any earlier one has lost its times to this one.
        for lost in _unread if isinstance(profiler, kineto) else ():
            _unread.pop(lost)
        if torch_compat.has_gpu_trace(profiler):
            _unread.add(profiler)
        _theirs.pop(profiler)
        _earlier.pop(profiler)

    for cls, entry in torch_compat.profiler_entries():
        setattr(cls, entry, observed(getattr(cls, entry), before=entering))
        cls.__exit__ = observed(cls.__exit__, after=exited)
    for name in _READERS:
        setattr(kineto, name, observed(getattr(kineto, name), after=_unread.pop))
    _is_watching = True


def note_earlier(profiler: Any) -> None:
    """Note a profiler object that is older than `watch`, and so may have started unseen."""
    _earlier.add(profiler)
    if torch_compat.has_gpu_trace(profiler):
        _unread.add(profiler)


def require_guard() -> None:
    """Raise `Refused` unless `watch` is in place to detect the job's own profilers."""
    torch_compat.require("torch traces")
    if not _is_watching:
        raise Refused("the agent could not hook into torch: see the job's log")


def require_no_unseen_profiler() -> None:
    """Raise `Refused` if Kineto or CUPTI can be started in a way that `watch` does not see."""
    if "KINETO_USE_DAEMON" in environ:
        raise Refused("Kineto's daemon could start a trace beside ours: unset KINETO_USE_DAEMON")
    if torch_state.uses_cuda() and any(name in environ for name in _NSIGHT_VARIABLES):
        raise Refused("the job runs under Nsight, which holds CUPTI: use --samplers nvtx")
    if library := extensions.first_using(extensions.PROFILER):
        raise Refused(f"{library} could start torch's profiler beside ours, which crashes")


def obstacle() -> str | None:
    """Return why no profiler of ours may start now, if so."""
    is_prepared = _theirs or any(map(torch_compat.may_be_prepared, _earlier))
    if is_prepared or torch_compat.find("profiler_enabled")():
        return "the job's own profiler is running"
    if _unread:
        return "the job has a trace of its own to export, whose GPU times another would wipe"
    return None


def claim() -> None:
    if reason := obstacle():
        raise Refused(reason)
