"""Tells the agent's own errors, which must not reach the job, from the job's, which must.

Python can run one of the job's signal handlers between any two instructions of the main thread,
the agent's included. Code on a job's thread must therefore ask `is_jobs` about whatever it catches.
"""

from __future__ import annotations

import opcode
import sys

# The wrapper in `signal` would swallow a ValueError from a handler that ran inside it.
from _signal import NSIG, getsignal  # type: ignore[import-not-found]
from types import FrameType, TracebackType

_RAISE = opcode.opmap["RAISE_VARARGS"]
_HAS_VARARGS = 0x04


class Refused(Exception):
    """A profiler or a request will not run, for a reason that the user should read."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"


def log(text: str) -> None:
    """Write a line to the job's standard error, if it has one."""
    if sys.stderr is not None:
        sys.stderr.write(f"orch: {text}\n")


def is_jobs(error: BaseException) -> bool:
    """Return whether the error is the job's: from a signal handler, or sent by another thread."""
    if not isinstance(error, Exception):
        return True
    handlers = _handler_codes()
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code in handlers or _was_given_a_frame(entry.tb_frame):
            return True
        if entry.tb_next is None:
            return _was_sent(error, entry)
        entry = entry.tb_next
    return False


class suppress_own:
    """Like `contextlib.suppress`, but lets the job's exceptions through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_jobs(error)


def _handler_codes() -> list[object]:
    handlers = map(getsignal, range(1, NSIG))
    return [getattr(handler, "__code__", None) for handler in handlers]


def _was_given_a_frame(frame: FrameType) -> bool:
    """Return whether a function has a frame among its arguments, as a signal handler does.

    This finds a handler that is wrapped or no longer installed. A deleted argument counts too,
    since handlers often delete the ones that they do not use.
    """
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name, frame) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount], (frame,))
        arguments += rest if isinstance(rest, tuple) else ()
    return FrameType in map(type, arguments)


def _was_sent(error: Exception, innermost: TracebackType) -> bool:
    """Return whether the error came from `PyThreadState_SetAsyncExc`, as time-out libraries' do.

    No `raise` statement made such an error. Nor did native code, which gives its errors a message
    and takes their classes from Python or torch.
    """
    if innermost.tb_frame.f_code.co_code[innermost.tb_lasti] == _RAISE:
        return False
    is_native_class = type(error).__module__.partition(".")[0] in ("builtins", "torch", "ctypes")
    has_message = bool(error.args) or isinstance(error, (MemoryError, StopIteration))
    return not (is_native_class and has_message)
