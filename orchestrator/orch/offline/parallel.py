"""Runs a function over items on all cores, from any script or notebook.

Spawning workers would run the caller's script again, and forking a process that has threads can
deadlock. So a caller with threads hands the whole job to one fresh interpreter, which then forks.

`ProcessPoolExecutor` is not used because its parent only waits, and holds as much memory as a
worker: on two cores, that is a third more in all. Here the parent works too.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from orch.collector import collector_paused
from orch.errors import InputError

A = TypeVar("A")
R = TypeVar("R")

# So many tickets fit the smallest pipe. With more items than that, a ticket stands for several.
_MAX_TICKETS, _TICKET_BYTES = 2048, 2
_HELPER = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import _serve; _serve()"
)


def map_on_cores(function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """Return the results in order. The function, the items and the results must pickle."""
    if min(_core_count(), len(items)) < 2 or not hasattr(os, "fork") or not sys.executable:
        return [function(item) for item in items]
    return _forked(function, items) if _has_one_thread() else _in_helper(function, items)


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_one_thread() -> bool:
    threads = Path("/proc/self/task")
    return threads.is_dir() and len(list(threads.iterdir())) == 1


def _forked(function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """Share the items with forked children. This process works too, to save a child's memory."""
    with _tickets(min(len(items), _MAX_TICKETS)) as tickets, ExitStack() as children:

        def work() -> dict[int, R]:
            results = {}
            while ticket := tickets.read(_TICKET_BYTES):
                for at in range(int.from_bytes(ticket), len(items), _MAX_TICKETS):
                    results[at] = function(items[at])
            return results

        others = min(_core_count(), len(items)) - 1
        pipes = [children.enter_context(_child(work)) for _ in range(others)]
        results = work()
        for pipe in pipes:
            results |= _received(pipe.read())
    return [results[at] for at in range(len(items))]


def _tickets(count: int) -> BinaryIO:
    """Return a pipe full of numbers, from which any process can take the next without a lock."""
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        pipe.write(b"".join(number.to_bytes(_TICKET_BYTES) for number in range(count)))
    return os.fdopen(reader, "rb", buffering=0)


@contextmanager
def _child(work: Callable[[], object]) -> Iterator[BinaryIO]:
    """Yield the pipe on which a forked child sends its outcome. The child ends with the block."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(reader)
            _volunteer_for_oom_kill()
            _send(work, os.fdopen(writer, "wb"))
        finally:
            os._exit(0)
    try:
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            yield pipe
    finally:
        # A caller that ignores SIGCHLD has no child left to end or to wait for.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _volunteer_for_oom_kill() -> None:
    """Have Linux kill this process first if memory runs out, so that its parent can say so."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _in_helper(function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    import subprocess

    helper = subprocess.run(
        [sys.executable, "-P", "-c", _HELPER],
        input=pickle.dumps(sys.path) + pickle.dumps((function, items)),
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        check=False,
    )
    results: list[R] = _received(helper.stdout)
    return results


def _serve() -> None:
    _send(lambda: _forked(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def _send(work: Callable[[], object], pipe: BinaryIO) -> None:
    """Write what the work returns or raises, for `_received`."""
    # Ctrl-C reaches the whole group. Workers should just end, without a traceback each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    pickle.dump(outcome, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


@collector_paused()
def _received(data: bytes) -> Any:
    try:
        outcome = pickle.loads(data)
    except (EOFError, pickle.UnpicklingError):
        raise InputError(
            "A process that was reading the traces died, perhaps for lack of memory. "
            "Run on fewer cores (taskset -c 0-3 ...) or name fewer files."
        ) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
