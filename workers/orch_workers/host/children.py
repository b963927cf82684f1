"""Starts orch's child processes, and keeps them from outliving their parent."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

import msgspec
import psutil

from orch_workers.host.own import python_module

T = TypeVar("T")
Child = subprocess.Popen[bytes]


def dying_with_parent(command: list[str]) -> list[str]:
    """Wrap a command so that the kernel kills it when the thread that started it ends."""
    setpriv = shutil.which("setpriv")
    return [setpriv, "--pdeathsig", "KILL", *command] if setpriv else command


def start_module(
    name: str,
    plan: msgspec.Struct,
    *,
    log: IO[Any],
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> Child:
    """Run a module in a session of its own, so that Ctrl-C reaches only its parent.

    The child reads `plan` with `receive_plan`. It goes through a pipe, because plans hold tokens
    and anyone may read a command line.
    """
    child = subprocess.Popen(
        python_module(name),
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=env,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    assert child.stdin
    with child.stdin as pipe:
        pipe.write(msgspec.json.encode(plan))
    return child


def receive_plan(kind: type[T]) -> T:
    return msgspec.json.decode(sys.stdin.buffer.read(), type=kind)


def when_orphaned(parent_pid: int, action: Callable[[], object]) -> None:
    """Call `action` once the parent has ended, for a child that has more to do than die."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()


def ask_to_end(child: Child | None, timeout_s: float) -> None:
    """Send SIGTERM, and wait that long for the child to exit."""
    if child is not None:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout_s)


def kill_all(processes: list[psutil.Process]) -> None:
    """Kill these processes. psutil checks start times, so a reused pid is left alone."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
