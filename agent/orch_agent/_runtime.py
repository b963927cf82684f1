"""The job's entry points: starting the agent, and marking steps and ranges.

`import torch` loads this module in every process, so it imports the rest only if ORCH_JOB is set.

`step` and `named_range` raise no error of their own, and are cheap when idle. Inside a compiled
function they do nothing, so that a session never makes it compile again.
"""

from __future__ import annotations

import os
import sys
from time import perf_counter_ns
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orch_agent.agent import Agent

agent: Agent | None = None
tried = False


def start() -> None:
    """Start the agent, once. Its own errors are only logged, as one would break `import torch`."""
    global agent, tried
    tried = True
    if not os.environ.get("ORCH_JOB"):
        return
    try:
        if agent is None:
            from orch_agent.agent import Agent
            from orch_agent.conversation import serve
            from orch_agent.signal_toggle import SignalToggle

            agent = Agent(serve, SignalToggle.from_environment)
        agent.watch_torch()
    except Exception as error:
        from orch_agent.errors import is_jobs, log

        if is_jobs(error):
            raise
        what = "is off" if agent is None else "takes no torch traces"
        log(f"the agent {what}, and the job runs as usual: {error!r}")


def start_late() -> None:
    """Start the agent in a job that is already training, from a thread that is not the job's."""
    global agent, tried
    from orch_agent import torch_compat
    from orch_agent.agent import Agent
    from orch_agent.conversation import serve
    from orch_agent.errors import Refused

    # torch would raise in the job if our hook were added while it is between two of those.
    if len(torch_compat.find("optimizer_hooks") or ()) > 1:
        raise Refused("the job has several global optimizer hooks, so none can be added safely")
    agent, tried = Agent(serve, lambda _: None), True
    agent.watch_running_torch()


def step() -> None:
    """Mark the end of a step. Once called, this replaces the optimizer as the source of steps."""
    if _is_compiling():
        return
    if not tried:
        start()
    if agent is not None:
        agent.on_step("manual")


class named_range:
    """A context manager that names a block of code in the trace and times it in the summary."""

    __slots__ = ("_name", "_start_ns")

    def __init__(self, name: str) -> None:
        self._name = name
        self._start_ns: int | None = None

    def __enter__(self) -> None:
        if _is_compiling():
            return
        capture = agent and agent.capture
        if capture and capture.state == "recording":
            capture.enter_range(self._name)
            self._start_ns = perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        if self._start_ns is None:
            return
        duration_ns, self._start_ns = perf_counter_ns() - self._start_ns, None
        capture = agent and agent.capture
        if capture:
            capture.exit_range(self._name, duration_ns)


def _is_compiling() -> bool:
    # Not through torch_compat, which must stay unloaded while the agent is off.
    check = getattr(sys.modules.get("torch.compiler"), "is_compiling", None)
    return check is not None and bool(check())
