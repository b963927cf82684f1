"""Whose job a process belongs to."""

import psutil

from orch_workers.discovery.process import Process


def scope_of(process: Process) -> str | None:
    """The user's name. None for a process that this worker may not profile."""
    return psutil.Process(process.pid).username()
