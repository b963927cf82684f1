"""Decides which work is worth a task of its own, and waits for tasks with a deadline."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import TypeVar, TypeVarTuple

from orch.errors import OrchError
from orch_storage.manifest import Artifact

T = TypeVar("T")
Args = TypeVarTuple("Args")

TASK_TIMEOUT_S = 600
# Reading this much of compressed traces takes about as long as starting a process for it.
_LIGHT_BYTES = 2 << 20


class RemoteExecutor(Executor):
    """Runs tasks in other processes. It can be passed to a task, which can then submit more."""


def begin(
    tasks: Executor, files: Iterable[Artifact], function: Callable[[*Args], T], *args: *Args
) -> Callable[[], T]:
    """Start work on these files, and return a function that gives its result.

    Work on small files is left for that function to do, in its caller's thread.
    """
    if sum(file.size for file in files) <= _LIGHT_BYTES:
        return lambda: run_here(function, *args)
    task = tasks.submit(function, *args)
    return lambda: result_of(task)


def result_of(task: Future[T], timeout_s: float = TASK_TIMEOUT_S) -> T:
    """Wait for a task. However it fails, this raises an OrchError."""
    return run_here(task.result, timeout_s)


def run_here(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call a function in this thread, and have it fail as a task would."""
    try:
        return function(*args)
    except Exception as error:
        # Ray wraps what a task raised, and puts the traceback in the message.
        cause = getattr(error, "cause", error)
        if isinstance(cause, OrchError):
            raise cause from None
        raise OrchError(f"The merge failed: {cause!r}. `orch merge` tries it again.") from error
