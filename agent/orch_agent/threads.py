"""Starts the agent's threads, reads threads' state in /proc, and calls into the main thread."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from signal import SIG_BLOCK, pthread_sigmask, valid_signals
from typing import Any, Callable

from orch_agent import files
from orch_agent.native import posix, thread, time

_ASK_AGAIN_S = 5


def start(name: str, target: Callable[[], None]) -> None:
    """Run `target` on a thread that takes none of the job's signals and never delays its exit.

    `threading` does not know of it, so the job can neither list, count, join nor trace it.
    """
    thread.start_new_thread(_run, (name, target))


def _run(name: str, target: Callable[[], None]) -> None:
    pthread_sigmask(SIG_BLOCK, valid_signals())
    with suppress(OSError):
        files.write("/proc/thread-self/comm", f"orch-{name}".encode())
    with suppress(Exception):
        target()


def is_own(outermost: tuple[str, str, int]) -> bool:
    """Return whether a stack that begins with this frame is one of the agent's threads'."""
    return outermost[:2] == (_run.__code__.co_filename, _run.__name__)


def is_main() -> bool:
    return thread.get_native_id() == posix.getpid()


def of_job() -> dict[int, Any]:
    """Return the job's `Thread` objects by id. It takes no lock, which gevent may have replaced."""
    return dict(getattr(sys.modules.get("threading"), "_active", {}))


def native_ids() -> set[int]:
    return set(map(int, posix.listdir("/proc/self/task")))


def named(prefix: str) -> set[int]:
    return {one for one in native_ids() if read(one, "comm").startswith(prefix.encode())}


def read(native_id: int, file: str) -> bytes:
    """Return one of a thread's files in /proc, or nothing if it is not there."""
    return files.read(f"/proc/self/task/{native_id}/{file}")


def times_ns(native_id: int) -> tuple[int, int] | None:
    """Return a thread's CPU time and run-queue wait, where the kernel keeps them."""
    fields = read(native_id, "schedstat").split()
    return (int(fields[0]), int(fields[1])) if fields else None


def wait_until(condition: Callable[[], object], timeout_s: float, poll_s: float) -> bool:
    """Poll a condition, and return whether it came true.

    An Event's lock would stay taken if an exception from the job interrupted `set()`.
    """
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline_s:
            return False
        time.sleep(poll_s)
    return True


class MainThreadCall:
    """Makes the main thread call a function between two of its instructions, with no signal.

    Python's pending calls take a C function. A ctypes callback would drop the exception of a signal
    handler that ran inside it, so that function is `PyObject_IsTrue`, which calls `__bool__`.
    Python's queue holds no reference, so an instance must live as long as the process.
    """

    def __init__(self, function: Callable[[], None], wrap: Callable[[Any], Any]) -> None:
        """`wrap` is applied to the outermost Python function that the main thread will run."""
        self._due_s = 0.0

        def run() -> bool:
            self._due_s = 0.0
            function()
            return False

        self._argument = ctypes.py_object(type("Call", (), {"__bool__": staticmethod(wrap(run))})())

    def request(self) -> None:
        """Queue the call. Any thread may ask."""
        # The queue is short and the job may need it, so a blocked thread is asked only rarely.
        if time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + _ASK_AGAIN_S
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, self._argument)
