"""Tells whether a stack waits for another process or thread, and for what."""

import re
from typing import Literal

from orch_analysis.schema.stacks import Frame, Stack
from orch_analysis.stacks.code import activity_of, origin

Awaited = Literal["work", "signal", "reply", "peers"]
"""Something to arrive on a queue, pipe or socket; an event; the answer to a call; a collective."""

# Each matches a library's `path:function`. A reply's frames can lie above any of the others.
_REPLY = re.compile(
    r"(?:http/client\.py|urllib3?/|requests/|httpx/|httpcore/|xmlrpc/client\.py|subprocess\.py)"
    r"|concurrent/futures/_base\.py:|multiprocessing/(?:pool\.py:(?:get|wait|next)$|popen_)"
    r"|threading\.py:join|ray/_private/worker\.py:(?:get|wait)|grpc/_channel\.py"
    r"|torch/(?:distributed/rpc|futures)/"
)
_WORK = re.compile(
    r"(?:multiprocessing/)?queues?\.py:get|multiprocessing/connection\.py:_?(?:recv|poll|wait|acc)"
    r"|selectors\.py:select|socket\.py:(?:accept|readinto)|zmq/.*:(?:recv|poll)"
    r"|ray/_private/worker\.py:main_loop|ray/util/queue\.py:get|concurrent/futures/thread\.py:_worker"
    r"|vllm/.*shm_broadcast\.py:|sglang/.*:(?:on_idle|self_check_during_idle)$"
)
# No frame shows below these while a native event loop is idle, or a pool runs a bare `recv`.
_FRAMELESS = re.compile(r"asyncio/runners\.py:run|uvloop/|concurrent/futures/thread\.py:run")
_DISPATCHER = re.compile(r"asyncio/|uvloop/|anyio/|socketserver\.py:process_request")
_IDLE_POOL = "concurrent/futures/thread.py:_worker"
_SIGNAL = re.compile(r"threading\.py:(?:wait|acquire)|multiprocessing/synchronize\.py:wait")
_KERNEL_READS = re.compile(
    r"sk_wait_data|wait_woken|unix_stream|pipe_read|csk_accept|skb_wait|ep_poll|do_poll|do_select"
    r"|poll_schedule"
)


def call_of(frame: Frame) -> str:
    """Return the frame as `path:function`, the form in which a library's calls are matched."""
    return f"{origin(frame.file).path}:{frame.name}"


def awaited(stack: Stack, *, is_reading: bool = False) -> Awaited | None:
    """Return what the stack waits for. A wait for a DataLoader is that rank's own time.

    `is_reading` says that the kernel has the thread blocked, which a bare `recv()` needs: it
    leaves no frame.
    """
    activity = activity_of(stack)
    if activity in ("communication", "data_loading", "compilation"):
        return "peers" if activity == "communication" else None
    calls: list[str] = []
    for frame in reversed(stack):
        if origin(frame.file).kind == "project":
            break
        calls.append(call_of(frame))
    if any(map(_REPLY.match, calls)) and not any("ray/util/queue" in call for call in calls):
        return "reply"
    if calls and (_WORK.match(calls[0]) or _FRAMELESS.match(calls[0])):
        return "work"
    if any(_WORK.match(call) and not call.endswith(("main_loop", "_worker")) for call in calls):
        return "work"
    if calls and _SIGNAL.match(calls[0]):
        return "signal"
    return "work" if is_reading and activity == "python" else None


def takes_requests(stack: Stack) -> bool:
    """Return whether its thread runs an event loop, a request's handler or a pool's tasks.

    A pool's thread must be seen idle, since a task that never ends is a background loop.
    """
    calls = list(map(call_of, stack))
    return calls[-1] == _IDLE_POOL or any(map(_DISPATCHER.match, calls))


def is_read(kernel_wait: str | None) -> bool:
    """Return whether a thread that sleeps in this kernel function waits on a pipe or a socket."""
    return bool(kernel_wait and _KERNEL_READS.search(kernel_wait))
