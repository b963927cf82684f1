"""What /proc, and an agent if there is one, say about one process."""

import contextlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil

from orch_workers.agent_link import AgentError, AgentLink, AgentStatus, socket_path
from orch_workers.discovery.model import start_ticks

# Set for orch's own processes, which under Slurm have a rank variable like any task.
OWN_PROCESS_VARIABLE = "ORCH_OWN_PROCESS"
LOADER_WORKER = "pt_data_worker"

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "orch"}
_GROUP_THREAD = re.compile(r"pt_gloo|gloo_tcp|pt_nccl")
_AGENT_TIMEOUT_S = 2


@dataclass
class Process:
    pid: int
    parent: int
    start_ticks: int
    name: str
    command: list[str]
    environment: dict[str, str]
    cwd: str | None
    has_agent: bool
    agent: AgentStatus | None = None

    @classmethod
    def read(cls, process: psutil.Process) -> Self:
        """Raises OSError or psutil.Error if the process is gone or is not ours to read."""
        return cls(
            pid=process.pid,
            parent=process.ppid(),
            start_ticks=start_ticks(process.pid),
            name=process.name(),
            command=[_text(word) for word in process.cmdline()],
            environment={name: _text(value) for name, value in process.environ().items()},
            cwd=_text(process.cwd()),
            has_agent=socket_path(process.pid) is not None,
        )

    def ask_agent(self) -> None:
        with contextlib.suppress(AgentError), AgentLink(self.pid, _AGENT_TIMEOUT_S) as link:
            self.agent = link.status()
            self.environment |= self.agent.environment

    @cached_property
    def script(self) -> str | None:
        """The script or module that the interpreter was given."""
        if not self.command or "python" not in Path(self.command[0]).name.lower():
            return self.command[0] if self.command else None
        words = iter(self.command[1:])
        for word in words:
            if word in ("-W", "-X"):
                next(words, None)
            elif word == "-c":
                return None
            elif word == "-m":
                return next(words, None)
            elif not word.startswith("-"):
                return word
        return None

    @property
    def is_helper(self) -> bool:
        """A launcher, a loader worker or a part of orch: never a rank."""
        return (
            self.name in (LOADER_WORKER, "pt_elastic")
            or Path(self.script or "").name in _LAUNCHERS
            or OWN_PROCESS_VARIABLE in self.environment
        )

    @cached_property
    def has_torch(self) -> bool:
        try:
            return b"/libtorch_python" in Path(f"/proc/{self.pid}/maps").read_bytes()
        except OSError:
            return False

    @property
    def is_part_of_ray(self) -> bool:
        """One of Ray's services, or an actor or task, which Ray gives a title."""
        script = self.script or ""
        return script.startswith("ray::") or "-packages/ray/" in script

    @property
    def is_training(self) -> bool:
        """It makes steps or belongs to a process group, which no mere wrapper does."""
        return self.is_in_group or (self.agent is not None and self.agent.step > 0)

    @cached_property
    def is_in_group(self) -> bool:
        if self.agent is not None:
            return self.agent.rank is not None
        try:
            threads = Path(f"/proc/{self.pid}/task").glob("*/comm")
            return any(_GROUP_THREAD.match(path.read_text(errors="replace")) for path in threads)
        except OSError:
            return False

    @property
    def place(self) -> tuple[int | None, int | None]:
        """Its rank and the world's size, as far as they can be read."""
        if self.agent is not None and self.agent.rank is not None:
            return self.agent.rank, self.agent.world_size
        for rank, world_size in _RANK_VARIABLES:
            if self.number(rank) is not None:
                return self.number(rank), self.number(world_size)
            if self.number("LOCAL_RANK") is not None:
                # Whatever set that and no RANK started this process, so Slurm's is its parent's.
                break
        return None, self.number("WORLD_SIZE")

    def number(self, variable: str) -> int | None:
        value = self.environment.get(variable, "")
        return int(value) if re.fullmatch(r"[0-9]{1,7}", value) else None


def is_python(process: psutil.Process) -> bool:
    return "python" in Path(process.exe()).name.lower()


def family_pids(root: int) -> list[int]:
    """A process and its descendants, parents first."""
    try:
        return [root, *(child.pid for child in psutil.Process(root).children(recursive=True))]
    except psutil.Error:
        return []


def _text(value: str) -> str:
    """Bytes that are not UTF-8 could not be stored."""
    return value.encode(errors="replace").decode()
