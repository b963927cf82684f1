"""Profile a running distributed PyTorch job. These names are the whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orch_analysis import views as _views

if TYPE_CHECKING:
    from orch.comparing import compare
    from orch.errors import InputError, OrchError
    from orch.sdk.client import Client
    from orch.sdk.session import Session
    from orch.sources import analyze, analyze_hang, analyze_memory, load_stacks
    from orch.trackers import attach
    from orch_analysis.schema.compare import Comparison
    from orch_analysis.schema.findings import Finding
    from orch_analysis.schema.history import JobHistory
    from orch_analysis.schema.memory import GpuMemory
    from orch_analysis.schema.service import Check, Job, Progress, Schedule
    from orch_analysis.schema.summary import Summary
    from orch_analysis.schema.watch import Incident, Watched

__all__ = [
    "Check",
    "Client",
    "Comparison",
    "Finding",
    "GpuMemory",
    "Incident",
    "InputError",
    "Job",
    "JobHistory",
    "OrchError",
    "Progress",
    "Schedule",
    "Session",
    "Summary",
    "Watched",
    "analyze",
    "analyze_hang",
    "analyze_memory",
    "attach",
    "compare",
    "load_stacks",
]

# Each name is imported on first use, so that `orch --help` stays quick.
_NAMES_BY_MODULE = {
    "orch.comparing": ("compare",),
    "orch.errors": ("InputError", "OrchError"),
    "orch.sdk.client": ("Client",),
    "orch.sdk.session": ("Session",),
    "orch.sources": ("analyze", "analyze_hang", "analyze_memory", "load_stacks"),
    "orch.trackers": ("attach",),
    "orch_analysis.schema.compare": ("Comparison",),
    "orch_analysis.schema.findings": ("Finding",),
    "orch_analysis.schema.history": ("JobHistory",),
    "orch_analysis.schema.memory": ("GpuMemory",),
    "orch_analysis.schema.service": ("Check", "Job", "Progress", "Schedule"),
    "orch_analysis.schema.summary": ("Summary",),
    "orch_analysis.schema.watch": ("Incident", "Watched"),
}


def _notebook() -> _views.Views:
    from orch.present import notebook

    return notebook


_views.provide(_notebook)


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'orch' has no attribute {name!r}")
