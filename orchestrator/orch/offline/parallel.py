"""Runs a function over items on all cores, from any script or notebook."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import sleep
from typing import TypeVar

from orch.collector import collector_paused
from orch.errors import InputError

A = TypeVar("A")
R = TypeVar("R")

_TASKS_A_CORE = 16


@collector_paused()
def map_on_cores(function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """Return the results in order. The function, the items and the results must pickle."""
    if (count := min(_core_count(), len(items))) < 2:
        return [function(item) for item in items]
    try:
        with _pool(count) as pool:
            chunk = max(len(items) // (count * _TASKS_A_CORE), 1)
            return list(pool.map(function, items, chunksize=chunk))
    except BrokenExecutor:
        raise InputError(
            "A process that was reading the traces died, perhaps for lack of memory. "
            "Run on fewer cores (taskset -c 0-3 ...) or name fewer files."
        ) from None


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _pool(count: int) -> Executor:
    """Fork, which saves each worker its imports, unless other threads make that unsafe."""
    if len(list(Path("/proc/self/task").glob("*"))) == 1:
        return ProcessPoolExecutor(
            count, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),)
        )
    # Unlike the standard library's fresh interpreters, loky's do not run the caller's script again.
    import loky

    pool: Executor = loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(os.getpid(),)
    )
    return pool


def _start_worker(parent: int) -> None:
    """Make a worker end with its parent or at Ctrl-C, and go first if memory runs out."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
