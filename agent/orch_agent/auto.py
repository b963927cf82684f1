"""`import orch_agent.auto` starts the agent under a torch older than 2.5, which does not."""

import torch  # noqa: F401

from orch_agent import _runtime

_runtime.start()
