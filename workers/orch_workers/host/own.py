"""Marks and starts orch's own Python processes. `orch run` imports nothing heavier."""

import sys

# Set for orch's own processes, which under Slurm have a rank variable like any task.
OWN_PROCESS_VARIABLE = "ORCH_OWN_PROCESS"
SUPERVISOR = "orch.launch.supervisor"
"""The module that `orch run` becomes. It has the job's variables and words, and is no rank."""


def python_module(name: str, *args: str) -> list[str]:
    """Return the command that runs a module, with the working folder left off the import path."""
    return [sys.executable, "-P", "-m", name, *args]
