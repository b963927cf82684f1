"""Starts the process's agent, once, and only if ORCH_JOB is set."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orch_agent.agent import Agent

agent: Agent | None = None
tried = False


def start() -> None:
    """Never raises: an error here would break `import torch`."""
    global agent, tried
    tried = True
    if not os.environ.get("ORCH_JOB"):
        return
    try:
        if agent is None:
            from orch_agent.agent import Agent

            agent = Agent()
        agent.watch_torch()
    except Exception as error:
        if sys.stderr is not None:
            print(f"orch: the agent is off, and the job runs as usual: {error!r}", file=sys.stderr)
