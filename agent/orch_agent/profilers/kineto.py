"""One run of torch's profiler, from preparing to stopping, with the precautions that a stop needs.

It uses the calls beneath `torch.profiler.profile`. That class synchronises the current GPU, changes
TEARDOWN_CUPTI, imports Inductor, and loses its place if an exception interrupts it.
"""

from __future__ import annotations

import ctypes
import functools
import json
import sys
from itertools import compress, starmap
from typing import Any

from orch_agent import patches, torch_compat
from orch_agent.errors import Refused, suppress_own
from orch_agent.native import thread, time
from orch_agent.profilers import exclusive, gloo
from orch_agent.profilers.annotations import Annotations

# Above all of Kineto's severities, the last of which is for its `USDT` lines.
_SILENT = 6
# A stop counts as at most this many times its CPU time. A short one that was preempted says little
# about how long a long one would take.
_MAX_WALL_PER_CPU = 3
# The options that torch's own traces list in their metadata.
_METADATA = ("profile_memory", "record_shapes", "with_flops", "with_modules", "with_stack")


class KinetoSession:
    """Prepares, enables and disables Kineto, each once, however often a method is interrupted."""

    def __init__(self, *, cuda: bool, lean: bool = True, **options: bool) -> None:
        self._cuda = cuda
        self._arguments = torch_compat.profiler_arguments(cuda=cuda, lean=lean, **options)
        self._done: dict[str, Any] = {}
        self._patches = patches.Patches()
        self._lock = thread.RLock()
        self.is_overtaken = False

    @property
    def is_running(self) -> bool:
        return "enable" in self._done and "disable" not in self._done

    @property
    def result(self) -> Any:
        return None if "drop" in self._done else self._done.get("disable")

    def prepare(self) -> None:
        if "prepare" not in self._done:
            _skip_exit_handlers_in_children()
            with self._lock:
                exclusive.claim()
                self._once("prepare", torch_compat.find("prepare_profiler"), *self._arguments)

    def start(self) -> None:
        self.prepare()
        with self._lock:
            if "disable" not in self._done and not self.is_overtaken:
                self._enable()

    def _enable(self) -> None:
        # A forked child would go on recording its allocations and its calls, without bound.
        is_enabled = iter(torch_compat.find("profiler_enabled"), None)
        drop = map(patches.call, compress([torch_compat.profiler_dropper()], is_enabled))
        patches.in_child[self] = functools.partial(list, drop)
        self._patches.set(*torch_compat.profiler_flag(), True)
        name = "enable again" if "drop" in self._done else "enable"
        self._once_quietly(name, torch_compat.find("enable_profiler"), *self._arguments)

    def stop(self) -> None:
        with self._lock:
            if self.is_overtaken:
                # Kineto's side now belongs to the job's profiler, so only torch's side is dropped.
                if self.is_running:
                    self._once("drop", torch_compat.profiler_dropper())
                self._done.setdefault("disable", None)
            # A prepared Kineto must be started before it can be stopped.
            elif "prepare" in self._done:
                self.start()
                self._once_quietly("disable", torch_compat.find("disable_profiler"))
        self._patches.undo()
        patches.in_child.pop(self, None)

    def overtake(self) -> None:
        """Leave Kineto alone from now on. The job's profiler cancels our trace as it prepares."""
        with self._lock:
            if "disable" not in self._done:
                self.is_overtaken = True
                # The job's profiler sets this flag too, and must keep it.
                self._patches.undo()

    def discard(self) -> None:
        """Stop without freeing the events, which live on until gloo has let go of them.

        torch's side of the trace is dropped, and Kineto's side is stopped with an empty one.
        """
        if self.is_running:
            self._arguments = torch_compat.profiler_arguments(cuda=self._cuda, lean=True)
            self._once("drop", torch_compat.profiler_dropper())
        self.stop()

    def free(self) -> None:
        if "disable" in self._done:
            self._done["disable"] = None

    def _once(self, name: str, function: Any, *args: Any) -> None:
        if name not in self._done:
            # Native code makes the call and notes it, so no signal handler can run in between.
            self._done.update(zip([name], starmap(function, [args])))

    def _once_quietly(self, name: str, function: Any, *args: Any) -> None:
        """Call `_once` with Kineto silenced, since it would print a line in the job's log."""
        level = torch_compat.kineto_log_level() or ctypes.c_int()
        usual = level.value
        try:
            level.value = _SILENT
            self._once(name, function, *args)
        finally:
            level.value = usual


class Recording:
    """A Kineto session with our ranges, which stops only when gloo can no longer write to it."""

    def __init__(self, *, cuda: bool, lean: bool, **options: bool) -> None:
        self.session = KinetoSession(cuda=cuda, lean=lean, **options)
        self.annotations = Annotations(modules=options["with_modules"])
        self.collectives: gloo.Collectives | None = None
        self.is_muted = False
        self.stop_s = 0.0
        """For how long the stop paused the rank."""
        self._options = options
        self._point_to_point = gloo.PointToPoint()
        self._until_stop = patches.Patches()

    def start(self) -> None:
        self.collectives = self.collectives or gloo.Collectives()
        if self._options["with_stack"]:
            self._until_stop.on_undo(functools.partial(sys.setprofile, None))
        self.session.start()
        self._point_to_point.open()
        self.annotations.open()
        self._add_metadata()

    def mute(self) -> None:
        """End the open ranges and record no more operators, while the profiler stays on."""
        if self.session.is_running and not self.is_muted:
            self._point_to_point.close()
            self.annotations.close()
            record_operators = torch_compat.find("record_operators")
            self._until_stop.on_undo(functools.partial(record_operators, True))
            record_operators(False)
            if self.collectives:
                self.collectives.recording_ended()
            self.is_muted = True

    def can_stop(self) -> bool:
        if self.collectives is None or not self.session.is_running:
            return True
        return self.collectives.have_ended()

    def stop(self, objection: str | None = None) -> None:
        """Stop now. With an objection to reading the trace, discard it and raise `Refused`."""
        self.mute()
        if not self.can_stop():
            objection = "a gloo operation was still in flight"
        began_s, began_cpu_s = time.monotonic(), time.thread_time()
        try:
            self.session.discard() if objection else self.session.stop()
        finally:
            cpu_s = time.thread_time() - began_cpu_s
            self.stop_s += min(time.monotonic() - began_s, _MAX_WALL_PER_CPU * cpu_s)
        self._until_stop.undo()
        self.is_muted = False
        if self.session.is_overtaken:
            objection = "the job started its own profiler on another thread"
        if objection:
            raise Refused(f"{objection}, so the trace was given up")

    def _add_metadata(self) -> None:
        add = torch_compat.find("add_metadata")
        for name in _METADATA:
            if self._options[name]:
                add(name, "1")
        with suppress_own(Exception):
            if info := torch_compat.find("distributed_info")(None):
                add("distributedInfo", json.dumps(info, default=int))


def _skip_exit_handlers_in_children() -> None:
    """Make a forked child flush C's streams and exit, without running the older exit handlers.

    Kineto starts a thread, and its exit handler waits for that thread, which a child does not have.
    The handlers that are registered last run first, and `on_exit` passes the status to `_exit`.
    """
    libc = ctypes.PyDLL(None)
    patches.in_child["exit"] = functools.partial(libc.on_exit, libc._exit, None)
    patches.in_child["flush"] = functools.partial(libc["__cxa_atexit"], libc.fflush, None, None)
