"""Writes a finished capture's files, away from the training thread."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from orch_agent.capture import Capture, describe

if TYPE_CHECKING:
    from orch_agent.agent import Agent

_MAX_BREATHER_S = 1


def export(agent: Agent, capture: Capture, folder: str) -> dict[str, str]:
    """Stopping, writing and freeing a trace each hold the GIL, so the job runs between them."""
    files: dict[str, str] = {}
    if capture.end_step is None:
        return files
    for name, profiler in list(capture.profilers.items()):
        _let_job_run(agent)
        try:
            with capture.pause("export"):
                files.update(profiler.export(folder))
        except Exception as error:
            capture.failures[name] = describe(error)
    return files


def free(agent: Agent, capture: Capture) -> None:
    _let_job_run(agent)
    with capture.pause("free"):
        for profiler in list(capture.profilers.values()):
            profiler.release()


def _let_job_run(agent: Agent) -> None:
    step, deadline_s = agent.step, time.monotonic() + _MAX_BREATHER_S
    while agent.step == step and time.monotonic() < deadline_s:
        time.sleep(0.01)
