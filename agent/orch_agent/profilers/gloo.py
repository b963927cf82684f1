"""Keeps gloo from writing into a trace that has stopped.

torch records a gloo operation's end in the trace's memory, even after a stop has freed that.
Collectives end on gloo's own threads, whoever started them, so a stop waits for those threads.
Sends and receives end whenever the job waits for them, so torch is kept from recording those.
"""

from __future__ import annotations

import re
from typing import Any, Callable

from orch_agent import threads, torch_compat, torch_state
from orch_agent.errors import Refused
from orch_agent.native import time
from orch_agent.patches import Patches, WeakMap, observed
from orch_agent.profilers import extensions

_THREAD_NAME = "pt_gloo_runloop"
_FIRST_TORCH_THAT_NAMES_THREADS = [2, 6]
_FUTEX_WAIT, _FUTEX_WAIT_BITSET, _FUTEX_FLAGS = 0, 9, 0x180
_CONTENDED_LOCK = 2
_START_TIMEOUT_S, POLL_S = 1, 0.001
# For each method, the two ranges that torch would record.
_P2P_RANGES = {
    "send": ("c10d::send", "gloo:send"),
    "recv": ("c10d::recv_", "gloo:recv"),
    "recv_anysource": ("c10d::recv_any_source_", "gloo:recvAnySource"),
}

_unnamed_threads: set[int] = set()


def watch() -> None:
    """Under a torch that does not name gloo's threads, note them as each group makes them."""
    version = [int(number) for number in re.findall(r"\d+", torch_state.version() or "")[:2]]
    cls = torch_compat.find("gloo_class")
    if cls is None or version >= _FIRST_TORCH_THAT_NAMES_THREADS:
        return
    earlier: set[int] = set()

    def note_new_threads(_: Any) -> None:
        new, deadline_s = threads.native_ids() - earlier, time.monotonic() + _START_TIMEOUT_S
        while b"running\n" in [threads.read(thread, "syscall") for thread in new]:
            if time.monotonic() > deadline_s:
                break
            time.sleep(POLL_S)
        # The new threads that are not idle poll sockets, and run no collectives.
        _unnamed_threads.update(filter(_is_idle, new))

    cls.__init__ = observed(
        cls.__init__, before=lambda _: earlier.update(threads.native_ids()), after=note_new_threads
    )


def require_no_unseen_sends(is_busy: Callable[[str | None], bool]) -> None:
    """Raise `Refused` if native code may start a send or a receive that outlasts a trace."""
    uses_gloo = any(map(is_busy, torch_state.gloo_groups()))
    if uses_gloo and (library := extensions.first_using(extensions.PROCESS_GROUPS)):
        raise Refused(f"{library} may send through gloo, so a trace could not be stopped safely")


class Collectives:
    """Tells when every collective that began under a trace has ended.

    Once each thread has been seen idle, all of those have left the queue. Once each has been seen
    idle again, they are over. The job may start others meanwhile, if they are not recorded.
    """

    def __init__(self) -> None:
        """Note the threads' state before the trace starts. Raise `Refused` if it is unreadable."""
        self._times_at_start = {thread: threads.times_ns(thread) for thread in _threads()}
        is_visible = [threads.read(thread, "syscall") for thread in self._times_at_start]
        if not all(is_visible) or (torch_state.gloo_groups() and not is_visible):
            raise Refused(
                "gloo's threads cannot be watched here, so a trace could not be stopped safely"
            )
        self._rounds: list[set[int]] | None = None

    def recording_ended(self) -> None:
        if self._rounds is None:
            unseen = _threads()
            self._rounds = [unseen, set(unseen)]

    def have_ended(self) -> bool:
        """Return whether the recorded collectives are over. Any thread may poll this.

        It returns False until `recording_ended` has been called.
        """
        for unseen in self._rounds or ():
            unseen.difference_update([thread for thread in list(unseen) if self._is_clear(thread)])
            if unseen:
                return False
        return self._rounds is not None

    def _is_clear(self, thread: int) -> bool:
        """Return whether a thread is idle, or has slept since before the trace started."""
        # Check the state first: a thread that was woken but has yet to run still seems to sleep.
        if threads.read(thread, "stat").rpartition(b") ")[2][:1] not in (b"S", b""):
            return False
        times = threads.times_ns(thread)
        return _is_idle(thread) or (times is not None and times == self._times_at_start.get(thread))


def _threads() -> set[int]:
    return threads.named(_THREAD_NAME) | (_unnamed_threads & threads.native_ids())


def _is_idle(thread: int) -> bool:
    """Return whether a thread is gone, or waits for work. Every wait for a peer has a timeout."""
    fields = threads.read(thread, "syscall").split()
    if len(fields) < 5:
        return not fields
    operation, value, timeout = (int(field, 16) for field in fields[2:5])
    operation &= ~_FUTEX_FLAGS
    is_lock = operation == _FUTEX_WAIT and value == _CONTENDED_LOCK
    return operation in (_FUTEX_WAIT, _FUTEX_WAIT_BITSET) and not timeout and not is_lock


class PointToPoint:
    """Records gloo's sends and receives as ranges of our own, which a stop can end early."""

    def __init__(self) -> None:
        self._begin = torch_compat.find("enter_range")
        self._end = torch_compat.find("exit_range")
        self._record_operators = torch_compat.find("record_operators")
        self._ranges = WeakMap()
        self._patches = Patches()

    def open(self) -> None:
        work = torch_compat.find("work_class")
        if work is None:
            return
        self._patches.undo()
        distributed = torch_state.loaded().distributed
        for cls in (distributed.ProcessGroup, torch_compat.find("backend_class")):
            for name in _P2P_RANGES.keys() & vars(cls).keys():
                self._patches.set(cls, name, self._unrecorded(getattr(cls, name), name))
        for owner, name in torch_compat.functional_p2p_calls():
            self._patches.set(owner, name, self._unrecorded(getattr(owner, name), None))
        self._patches.set(work, "wait", observed(work.wait, after=self._end_range))

    def close(self) -> None:
        self._patches.undo()
        for work in self._ranges:
            self._end_range(work)

    def _end_range(self, work: Any) -> None:
        if (opened := self._ranges.pop(work)) is not None:
            self._end(opened)

    def _unrecorded(self, start: Any, method: str | None) -> Callable[..., Any]:
        """Wrap `start` so that torch does not record it. With a `method`, it gets our ranges."""

        def pass_through(*args: Any, **kwargs: Any) -> Any:
            tensors = _host_tensors([*args, *kwargs.values()])
            if not tensors:
                return start(*args, **kwargs)
            names = _P2P_RANGES[method] if method else ()
            for name in names[:1]:
                self._end(self._begin(name))
            opened = [self._begin(name, *tensors) for name in names[1:]]
            try:
                self._record_operators(False)
                work = start(*args, **kwargs)
            finally:
                self._record_operators(True)
            if opened and work is not None:
                self._ranges.add(work, opened[0])
            return work

        is_compiled = torch_compat.has_compiled()
        return torch_compat.untraced(pass_through) if is_compiled else pass_through


def _host_tensors(arguments: list[Any]) -> list[Any]:
    items = [item for arg in arguments for item in (arg if isinstance(arg, list) else [arg])]
    return [item for item in items if getattr(item, "is_cpu", False)]
