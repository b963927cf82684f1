"""Reads the rank's own Python stacks, for when py-spy cannot, and lets py-spy attach."""

from __future__ import annotations

import ctypes
import gc
import sys
from functools import partial
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter
from random import Random
from types import CodeType, FrameType
from typing import Any, Callable

from orch_agent import threads
from orch_agent.native import time
from orch_agent.patches import call
from orch_agent.timing import Clock

_PR_SET_PTRACER = 0x59616D61
_MAX_BATCH_S, _MAX_RATE_HZ = 1, 200
_MAX_THREADS = 32
_MODEL_FILES = ("torch/nn/modules/module.py", "torch/utils/_contextlib.py")
_DESCRIBE = attrgetter("f_code.co_filename", "f_code.co_name", "f_lineno")

Frame = tuple[str, str, int]


def snapshot() -> dict[str, Any]:
    """Return the stack of each of the job's threads, outermost frame first."""
    keys = ("file", "function", "line")
    return {
        "threads": [
            {"thread_id": ident, "name": name, "frames": [dict(zip(keys, f)) for f in stack]}
            for ident, name, stack in _stacks()
        ]
    }


def sample(duration_s: float, rate_hz: float, clock: Clock) -> dict[str, Any]:
    """Sample the job's threads for up to a second. A sample names frames by index in `frames`."""
    frames: dict[Frame, int] = {}
    samples = []
    # The job may have seeded the global generator, so leave that alone.
    generator = Random()
    end_ns = clock.now_ns() + min(duration_s, _MAX_BATCH_S) * 1e9
    while (now_ns := clock.now_ns()) < end_ns:
        # Random gaps keep the samples from locking onto the job's period.
        gap_s = generator.expovariate(min(rate_hz, _MAX_RATE_HZ))
        time.sleep(gap_s)
        seen = [
            (ident, name, [frames.setdefault(frame, len(frames)) for frame in stack])
            for ident, name, stack in _stacks()
        ]
        # Use the time it was due: a thread that kept the GIL since then is still on the same line.
        samples.append((now_ns + int(gap_s * 1e9), seen))
    return {"frames": list(frames), "samples": samples}


def allow_tracer(pid: int) -> None:
    """Tell Yama that `pid` and its descendants may read this process. 0 withdraws that."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def is_nested(code: CodeType) -> bool:
    """Return whether `code` is on this thread's stack twice. It is too slow for every step."""
    # Compare by name and file, since Dynamo runs rewritten copies of a function's code.
    seen, place = 0, (code.co_name, code.co_filename)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and seen < 2:
        seen += (frame.f_code.co_name, frame.f_code.co_filename) == place
        frame = frame.f_back
    return seen == 2


def _stacks() -> list[tuple[int, str | None, list[Frame]]]:
    names = {ident: thread.name for ident, thread in threads.of_job().items()}
    return [(ident, names.get(ident), stack) for ident, stack in _jobs_stacks().items()]


def _jobs_stacks() -> dict[int, list[Frame]]:
    found = current_stacks().items()
    return {ident: stack[::-1] for ident, stack in found if stack and not threads.is_own(stack[-1])}


def stack_of(thread_id: int) -> list[Frame]:
    """Return a thread's frames, outermost first, or none where reading them is not safe."""
    # With no GIL, a thread can return from a frame while that is being read.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return []
    return current_stacks([thread_id])[thread_id][::-1]


def model_stack() -> list[Frame]:
    """Return the frames of a thread that is inside a model or a `no_grad` function, if any is."""
    found = map(stack_of, list(threads.of_job())[:_MAX_THREADS])
    return next((one for one in found if any(f[0].endswith(_MODEL_FILES) for f in one)), [])


def autograd_stack() -> list[Frame]:
    """Return what a thread that native code started runs, outermost first, as autograd's does."""
    known = {ident for ident, t in threads.of_job().items() if type(t).__name__ != "_DummyThread"}
    unknown = (stack for ident, stack in _jobs_stacks().items() if ident not in known)
    # Under gevent, `threading` does not know the training thread's id either.
    return next((stack for stack in unknown if stack[0][1] != "<module>"), [])


def current_stacks(wanted: list[int] | None = None) -> dict[int, list[Frame]]:
    """Return the frames of the `wanted` threads or of all, innermost first, read at one moment.

    In Python 3.11, making a frame object can start a collection. Its finalizers can then deadlock,
    or let the other thread return from the frame that is being read, which crashes. So the walk
    is made with the collector off, and in native code alone, so that no other thread sees that.
    """
    innermost: dict[int, FrameType | None] = {}
    stacks: list[list[Frame]] = []
    restore: list[Callable[[], None]] = []
    idents = innermost if wanted is None else wanted
    starts = zip(map(innermost.get, chain.from_iterable([idents])))
    callers = map(accumulate, map(chain, starts, repeat(repeat("f_back"))), repeat(getattr))
    walks = map(map, repeat(_DESCRIBE), map(takewhile, repeat(bool), callers))
    switches = gc.disable, gc.enable
    steps: tuple[Callable[[], Any], ...] = (
        partial(restore.extend, map(switches.__getitem__, map(call, [gc.isenabled]))),
        gc.disable,
        partial(list, map(innermost.update, map(call, [sys._current_frames]))),
        partial(stacks.extend, map(list, walks)),
        # This function's own frame is among them, which would be a cycle.
        partial(list, map(innermost.__setitem__, chain.from_iterable([innermost]), repeat(None))),
        partial(list, map(call, restore)),
    )
    list(map(call, steps))
    return dict(zip(idents, stacks))
