"""Tells ranks from the launchers above them and the helpers below, which share their variables."""

import contextlib
import fnmatch
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from msgspec import Struct

from orch_analysis.schema.roles import Does, Part
from orch_workers.agent_link import AgentStatus, socket_path
from orch_workers.discovery.process import Process, family_pids, is_python
from orch_workers.discovery.roles import families, given_role, inherit_from_servers, task_of
from orch_workers.discovery.scope import is_allowed, may_profile, pod_of, scope_of, subdomain_of
from orch_workers.host import proc
from orch_workers.host.own import OWN_PROCESS_VARIABLE, SUPERVISOR

_AGENTS_ASKED_AT_ONCE = 32


class RankProcess(Struct, kw_only=True):
    """A rank as its node sees it."""

    node: str
    pid: int
    start_ticks: int
    """With the pid, this names one process for as long as the node is up."""
    scope: str
    pod: str | None = None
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
    agent_mismatch: str | None = None
    """Why an agent from another release is left alone. `has_agent` is then False."""
    awaits_agent: bool = False
    group: str | None = None
    """The rendezvous of its own process group, which can be one of several in its run."""
    role: str | None = None
    task: str | None = None
    """The role that it was given, and the function that it runs."""
    does: Does | None = None
    step: int = 0
    part: Part | None = None
    """Set by whoever knows its whole run, unless all of that run's processes only train."""

    def is_running(self) -> bool:
        return proc.is_running(self.pid, self.start_ticks)


def find_ranks(node: str, below: int | None = None) -> list[RankProcess]:
    """Return every rank on the node, or only among the process `below` and its descendants."""
    pids = psutil.pids() if below is None else family_pids(below)
    pythons = {process.pid: process for process in _read(pids, is_python)}
    inherit_from_servers(pythons)
    not_helpers = (p for p in pythons.values() if not p.is_helper)
    candidates = {p.pid: p for p in not_helpers if "ORCH_JOB" in p.environment or p.could_train}
    with ThreadPoolExecutor(_AGENTS_ASKED_AT_ONCE) as pool:
        list(pool.map(Process.ask_agent, (p for p in candidates.values() if p.has_agent)))
    ranks = _without_bystanders(_without_relatives(candidates))
    _place_lightning_ranks(ranks)
    joined = {
        member.pid: (rendezvous, member)
        for rendezvous, members in families(list(candidates.values()), ranks, node)
        for member in members
    }
    own = {process.pid for process in ranks}
    extras = [member for pid, (_, member) in joined.items() if pid not in own]
    found = _describe(ranks + extras, pythons, node)
    for one in (one for one in found if one.pid in joined):
        one.rendezvous, process = joined[one.pid]
        # Any rank in its variables is its parent's.
        if one.pid not in own and not _has_own_group(process, candidates):
            one.rank = one.world_size = None
    return found


def _has_own_group(process: Process, candidates: dict[int, Process]) -> bool:
    return process.is_in_group and all(
        _identity(one) != _identity(process)
        for one in _ancestors(process, candidates)
        if one.is_in_group
    )


def agent_pids() -> set[int]:
    """Return the processes that have an agent. This is far cheaper than finding ranks."""
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if "python" in _program(pid).lower() and socket_path(pid):
                found.add(pid)
    return found


def _program(pid: int) -> str:
    # This runs for every process on the node every two seconds, so it builds no Path.
    return os.readlink(f"/proc/{pid}/exe").rpartition("/")[2]  # noqa: PTH115


def unreadable_pods() -> list[str]:
    """Return the pods that may be profiled, and whose processes the kernel does not show."""
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if (pod := pod_of(pid)) and is_allowed(pod):
                try:
                    Path(f"/proc/{pid}/exe").readlink()
                except PermissionError:
                    found.add("/".join(pod))
    return sorted(found)


def find_processes(node: str, pids: list[int], pattern: str | None) -> list[RankProcess]:
    """Return any processes, by id or by a shell pattern that occurs in their command line."""

    def wanted(process: psutil.Process) -> bool:
        command = " ".join(process.cmdline())
        matches = pattern is not None and fnmatch.fnmatchcase(command, f"*{pattern}*")
        # The command that asks holds the pattern too, and so does `orch run`.
        is_orch = "--match" in command or SUPERVISOR in command
        return process.pid in pids or (matches and not is_orch)

    chosen = [p for p in _read(psutil.pids(), wanted) if OWN_PROCESS_VARIABLE not in p.environment]
    found = _describe(chosen, {}, node)
    for process in found:
        process.rendezvous, process.restart, process.rank, process.world_size = "", 0, None, None
        process.role = None
    return found


def _read(pids: list[int], wanted: Callable[[psutil.Process], bool]) -> Iterator[Process]:
    for pid in pids:
        # Not process_iter(), whose cache goes stale when a process calls exec.
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if wanted(process) and may_profile(pid):
                yield Process.read(process)


def _without_relatives(candidates: dict[int, Process]) -> list[Process]:
    dropped: set[int] = set()
    for child in candidates.values():
        for ancestor in _ancestors(child, candidates):
            if loser := _not_a_rank(ancestor, child):
                dropped.add(loser.pid)
    return [process for pid, process in candidates.items() if pid not in dropped]


def _ancestors(process: Process, candidates: dict[int, Process]) -> list[Process]:
    return [candidates[pid] for pid in process.ancestors if pid in candidates]


def _not_a_rank(ancestor: Process, child: Process) -> Process | None:
    """Return the one that is no rank, or None if both are, as Lightning's rank 0 starts others."""
    if _is_another_job(ancestor, child):
        return None
    if child.is_in_group:
        if not ancestor.is_in_group:
            return ancestor
        # A fork that makes steps of its own still reports its parent's rank.
        return child if _identity(child) == _identity(ancestor) else None
    if ancestor.is_training:
        return child
    has_own_place = (child.place[0], _identity(child)) != (ancestor.place[0], _identity(ancestor))
    is_wrapper = (child.has_torch or child.has_agent) and not ancestor.has_torch
    return ancestor if child.is_training or has_own_place or is_wrapper else child


def _is_another_job(ancestor: Process, child: Process) -> bool:
    """Return whether the child is a separate job, as one that a notebook or a sweep starts."""
    job = child.environment.get("ORCH_JOB")
    if job or ancestor.environment.get("ORCH_JOB"):
        return bool(job) and job != ancestor.environment.get("ORCH_JOB")
    is_idle = not ancestor.is_training and ancestor.place[0] is None
    return is_idle and child.runs_own_script and child.has_torch and child.script != ancestor.script


def _without_bystanders(processes: list[Process]) -> list[Process]:
    """Drop what only runs beside a job, such as its TensorBoard or the rest of a Ray cluster."""
    jobs = {process.environment.get("ORCH_JOB") for process in processes if process.could_train}
    return [
        process
        for process in processes
        if (process.could_train or process.environment.get("ORCH_JOB") not in jobs)
        and (process.is_training or not process.is_part_of_ray)
    ]


def _identity(process: Process) -> tuple[int, int]:
    rank = process.place[0]
    return (rank, 0) if rank is not None else (0, process.number("LOCAL_RANK") or 0)


def _place_lightning_ranks(ranks: list[Process]) -> None:
    """Fill in the ranks of a Lightning job that runs on one node.

    Lightning gives its children only local ranks, and its first process shows nothing. Where
    that process and its children are the whole world, those are enough to know every rank.
    """
    for first in ranks:
        children = [p for p in ranks if p.parent == first.pid and p.place[0] is None]
        local_ranks = {child.number("LOCAL_RANK") for child in children}
        if not children or local_ranks != set(range(1, len(children) + 1)):
            continue
        shared = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
        first.environment |= {k: v for k, v in children[0].environment.items() if k in shared}
        if first.number("WORLD_SIZE") == len(children) + 1:
            first.environment["RANK"] = "0"
            for child in children:
                child.environment["RANK"] = child.environment["LOCAL_RANK"]


def _describe(ranks: list[Process], pythons: dict[int, Process], node: str) -> list[RankProcess]:
    described = []
    for process in ranks:
        # multiprocessing starts a child with `python -c`.
        script = (process.server or process).script or pythons.get(process.parent, process).script
        rank, world_size = process.place
        with contextlib.suppress(OSError, psutil.Error):
            if is_allowed(pod := pod_of(process.pid)):
                owner = pod.owner(subdomain_of(process.pid)) if pod else None
                aliases = [owner] if owner else []
                described.append(
                    RankProcess(
                        node=node,
                        pid=process.pid,
                        start_ticks=process.start_ticks,
                        scope=scope_of(process.pid, pod),
                        pod=pod.name if pod else None,
                        names=list(dict.fromkeys(process.job_names(script) + aliases)),
                        rendezvous=process.rendezvous(node),
                        restart=process.number("TORCHELASTIC_RESTART_COUNT") or 0,
                        launcher=f"{node}/{process.parent}",
                        rank=rank,
                        world_size=world_size,
                        script=script,
                        cwd=process.cwd,
                        visible_gpus=process.environment.get("CUDA_VISIBLE_DEVICES"),
                        has_agent=process.has_agent and not process.agent_mismatch,
                        agent_mismatch=process.agent_mismatch,
                        awaits_agent=process.awaits_agent,
                        agent=process.agent,
                        group=process.rendezvous(node),
                        role=given_role(process),
                        task=task_of(process),
                        does=process.does,
                        step=process.agent.step if process.agent else 0,
                    )
                )
    return described
