"""A rank as its node sees it."""

from pathlib import Path

import psutil
from msgspec import Struct

from orch_workers.agent_link import AgentStatus


class RankProcess(Struct, kw_only=True):
    node: str
    pid: int
    start_ticks: int
    """With the pid, this names one process for as long as the node is up."""
    scope: str
    names: list[str]
    """What its job answers to, the usual name first."""
    rendezvous: str
    restart: int
    launcher: str
    """Tells apart runs that nothing else does."""
    rank: int | None
    world_size: int | None
    script: str | None
    cwd: str | None
    visible_gpus: str | None
    has_agent: bool
    agent: AgentStatus | None
    """None, despite `has_agent`, if the agent is silent."""

    def is_running(self) -> bool:
        try:
            is_zombie = psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
            return not is_zombie and start_ticks(self.pid) == self.start_ticks
        except (OSError, psutil.Error):
            return False


def start_ticks(pid: int) -> int:
    """psutil's start time moves when the clock is set. This does not."""
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
