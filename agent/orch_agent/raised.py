"""Describes the exception that is ending the process, or that a thread is in the midst of."""

from __future__ import annotations

import gc
import opcode
import sys
from traceback import walk_tb
from typing import Any, Callable

from orch_agent.errors import suppress_own

_MAX_MESSAGE, _MAX_FRAMES, _MAX_CHAIN = 2000, 128, 16
_RAISING = {opcode.opmap[name] for name in ("RAISE_VARARGS", "RERAISE")}
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit)


def fatal() -> dict[str, Any] | None:
    """Return the exception that nothing caught. Call it as Python exits."""
    error = sys.exc_info()[1] or _uncaught()
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    return _with_context(error, _text) if error is not None else None


def being_handled(thread_id: int) -> dict[str, Any] | None:
    """Return the exception whose `except`, `finally` or `__exit__` a thread is running."""
    current = getattr(sys, "_current_exceptions", None)
    if current is None or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    # In Python 3.11, a collection that started inside this call could deadlock.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        found = current().get(thread_id)
    finally:
        if was_enabled:
            gc.enable()
    error = found[1] if isinstance(found, tuple) else found
    if error is None or isinstance(error, _CONTROL_FLOW):
        return None
    return _with_context(error, _plain_arguments)


def _uncaught() -> BaseException | None:
    """Return `sys.last_value`, unless a debugger, a test or a console left it there earlier."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or (outermost := error.__traceback__) is None:
        return None
    frame = outermost.tb_frame
    ended_there = (
        frame.f_lasti == outermost.tb_lasti or frame.f_code.co_code[frame.f_lasti] in _RAISING
    )
    return error if frame.f_back is None and ended_there else None


def _with_context(error: BaseException, text: Callable[[BaseException], str]) -> dict[str, Any]:
    first = error
    for _ in range(_MAX_CHAIN):
        earlier = first.__context__ if first.__cause__ is None else first.__cause__
        if earlier is None or isinstance(earlier, _CONTROL_FLOW):
            break
        first = earlier
    return {
        **_described(error, text),
        "context": None if first is error else _described(first, text),
    }


def _described(error: BaseException, text: Callable[[BaseException], str]) -> dict[str, Any]:
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line)
        for frame, line in walk_tb(error.__traceback__)
    ]
    name, message = type(error).__name__, text(error)[:_MAX_MESSAGE]
    return {"name": name, "message": message, "frames": frames[-_MAX_FRAMES:]}


def _text(error: BaseException) -> str:
    with suppress_own(Exception):
        return str(error)
    return _plain_arguments(error)


def _plain_arguments(error: BaseException) -> str:
    """Return its text without running any of the job's code."""
    return ", ".join(str(one) for one in error.args if type(one) in (str, int))
