"""What /proc, and an agent if there is one, say about one process."""

import contextlib
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil

from orch_analysis.schema.roles import Does
from orch_workers.agent_link import AgentError, AgentLink, AgentStatus, OtherRelease, socket_path
from orch_workers.host import proc
from orch_workers.host.own import OWN_PROCESS_VARIABLE, SUPERVISOR

LOADER_WORKER = "pt_data_worker"

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # Last, since mpirun inside Slurm leaves all of a node's ranks with that of its one helper.
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "orch", SUPERVISOR}
_GROUP_THREAD = re.compile(r"pt_gloo|gloo_tcp|pt_nccl")
_TITLE = re.compile(r"(?:ray|VLLM|sglang)::[\w.]+")
_AGENT_TIMEOUT_S = 2
# Importing torch from a cold network file system can take this long.
_IMPORT_S = 120
_MAX_NAME = 256
_GENERATED_RUN_ID = re.compile(r"none|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LOOPBACK = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0")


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
    network: int
    agent: AgentStatus | None = None
    agent_mismatch: str | None = None
    server: "Process | None" = field(default=None, repr=False, compare=False)
    """For a server whose workers retitle themselves, and for those workers: that server."""

    @classmethod
    def read(cls, process: psutil.Process) -> Self:
        """Read a process. Raises OSError or psutil.Error if it is gone or may not be read."""
        return cls(
            pid=process.pid,
            parent=process.ppid(),
            start_ticks=proc.read_stat(process.pid).start_ticks,
            name=process.name(),
            command=[_text(word) for word in process.cmdline()],
            environment={name: _text(value) for name, value in process.environ().items()},
            cwd=_text(process.cwd()),
            has_agent=socket_path(process.pid) is not None,
            network=Path(f"/proc/{process.pid}/ns/net").stat().st_ino,
        )

    def ask_agent(self) -> None:
        with contextlib.suppress(AgentError), AgentLink(self.pid, _AGENT_TIMEOUT_S) as link:
            try:
                self.agent = link.status()
                self.environment |= self.agent.environment
            except OtherRelease as error:
                self.agent_mismatch = str(error)

    @cached_property
    def ancestors(self) -> list[int]:
        """Return the ids of the processes above it, its parent first."""
        found, pid = [], self.parent
        # Under hidepid, the walk ends at another user's process. psutil would give none at all.
        with contextlib.suppress(OSError):
            while pid:
                found.append(pid)
                pid = proc.read_stat(pid).parent
        return found

    @cached_property
    def script(self) -> str | None:
        """Return the script or module that the interpreter was given."""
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
        """Return whether it is a launcher, a loader worker or a part of orch, and so no rank."""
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
        """Return whether it is one of Ray's services, or an actor or task, which Ray titles."""
        script = self.script or ""
        return script.startswith("ray::") or "-packages/ray/" in script

    @property
    def title(self) -> str | None:
        """Return the title that Ray, vLLM or SGLang has given it, as `VLLM::Worker_TP0`."""
        found = _TITLE.match(self.command[0]) if self.command else None
        return found[0] if found else None

    @property
    def is_engine(self) -> bool:
        return self.title is not None and not self.is_part_of_ray

    @property
    def ray_job(self) -> str | None:
        return self.agent.ray_job if self.agent else None

    @property
    def does(self) -> Does | None:
        if self.agent:
            return self.agent.does
        return "infers" if self.is_engine else "other" if self.server else None

    @property
    def runs_own_script(self) -> bool:
        script = self.script or ""
        return script.endswith(".py") and "-packages/" not in script

    @property
    def age_s(self) -> float:
        return (time.time_ns() - proc.started_ns(self.start_ticks)) / 1e9

    @property
    def could_train(self) -> bool:
        return self.has_agent or self.place[0] is not None or self.has_torch or bool(self.server)

    @property
    def awaits_agent(self) -> bool:
        """Return whether it asks for the agent, and may not have finished importing torch."""
        if self.has_agent or "ORCH_JOB" not in self.environment:
            return False
        return not self.has_torch or (self.age_s < _IMPORT_S and not self.is_in_group)

    @property
    def is_training(self) -> bool:
        """Return whether it makes steps or belongs to a process group, which no wrapper does."""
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
        """Return its rank and the world's size, as far as they can be read."""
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

    def job_names(self, script: str | None) -> list[str]:
        """Return the names that its job answers to, the usual one first."""
        variables = self.environment
        if variables.get("ORCH_JOB"):
            return [variables["ORCH_JOB"][:_MAX_NAME]]
        run_id = variables.get("TORCHELASTIC_RUN_ID", "none")
        names = (
            Path(script or "").name.removesuffix(".py"),
            variables.get("SLURM_JOB_NAME"),
            variables.get("SLURM_JOB_ID"),
            None if _GENERATED_RUN_ID.fullmatch(run_id) else run_id,
        )
        return list(dict.fromkeys(name[:_MAX_NAME] for name in names if name)) or ["python"]

    def rendezvous(self, node: str) -> str:
        """Return text that is the same on every rank of a run, and if possible on no other."""
        variables = self.environment
        host, port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
        if host and port:
            # Every pod has a localhost of its own.
            where = f"{node}/{self.network}" if _LOOPBACK.fullmatch(host) else host
            return f"{where}:{port}"
        if self.agent and self.agent.store:
            return f"store {self.agent.store}"
        if "SLURM_JOB_ID" in variables:
            return f"slurm {variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID')}"
        rank, world_size = self.place
        if rank is not None and world_size != 1:
            return "unnamed"
        return f"{node}/{self.parent if self.script is None else self.pid}"


def is_python(process: psutil.Process) -> bool:
    return "python" in Path(process.exe()).name.lower()


def family_pids(root: int) -> list[int]:
    """Return a process and its descendants, parents first."""
    family = [root] if psutil.pid_exists(root) else []
    parents: dict[int, int] = {}
    for pid in family:
        family += _children(pid, parents)
    return family


def loader_pids(pid: int, parents: dict[int, int] | None = None) -> list[int]:
    """Return a rank's loader workers: its children, or under a fork server its grandchildren.

    A caller that asks often passes the same `parents` each time, so that no process is read twice.
    """
    found, parents = [], {} if parents is None else parents
    for child in _children(pid, parents):
        with contextlib.suppress(OSError):
            is_loader = Path(f"/proc/{child}/comm").read_bytes().strip() == LOADER_WORKER.encode()
            if is_loader:
                found.append(child)
            elif b"forkserver" in Path(f"/proc/{child}/cmdline").read_bytes():
                found += loader_pids(child, parents)
    return found


def _children(pid: int, parents: dict[int, int]) -> list[int]:
    """List the children from the kernel's own files, since psutil would read every process."""
    try:
        if lists := [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]:
            return [int(child) for child in " ".join(lists).split()]
    except OSError:
        return []
    # Not every kernel has those files.
    running = set(psutil.pids())
    for ended in parents.keys() - running:
        del parents[ended]
    for new in sorted(running - parents.keys()):
        with contextlib.suppress(OSError):
            parents[new] = proc.read_stat(new).parent
    return [child for child, parent in parents.items() if parent == pid]


def _text(value: str) -> str:
    """Replace the bytes that are not UTF-8, which could not be stored."""
    return value.encode(errors="replace").decode()
