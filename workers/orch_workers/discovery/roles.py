"""Finds which processes are one job though they share no process group, and what each is called."""

import re
from collections import defaultdict
from collections.abc import Iterator

from orch_agent.link.protocol import LAUNCH_VARIABLE
from orch_workers.discovery.process import Process

# The workers of each of Ray Train's runs are a job of their own, as are the trials of a sweep.
_RAY_TRAIN = "ray::RayTrainWorker"
_RAYS_OWN = re.compile(r"ray::(?:IDLE|_|\w*Agent|JobSupervisor|AutoscalingRequester)")
_PLACE_IN_TITLE = re.compile(r"(?:_(?:TP|PP|DP|EP|CP)\d+)*$")
_PLAIN_WORDS = re.compile(
    r"_.*|(?:main|run|worker|work|target|entry|loop|process|fn)(?:_\w+)?", re.I
)
# A process with no model that has not lived this long is taken to do a passing chore.
_SETTLED_S = 5
_MAX_NAME = 64


def inherit_from_servers(pythons: dict[int, Process]) -> None:
    """Give each retitled worker of vLLM or SGLang the names and variables that its title erased."""
    for process in (one for one in pythons.values() if one.is_engine):
        server = process
        while server.is_engine and server.parent in pythons:
            server = pythons[server.parent]
        process.server = server.server = server
        process.environment = server.environment | process.environment


def given_role(process: Process) -> str | None:
    """Return the role that the user, Ray or an inference engine has given it."""
    title = (process.title or "").partition("::")[2].partition(".")[0]
    name = process.environment.get("ORCH_ROLE") or _PLACE_IN_TITLE.sub("", title)
    if not name and process.server is process:
        return "server"
    is_driver = process.ray_job and process.does == "other"
    return name[:_MAX_NAME] or ("driver" if is_driver else None)


def task_of(process: Process) -> str | None:
    """Return the function that it was started to run, if that name says anything."""
    task = process.agent.task if process.agent else None
    return None if task is None or _PLAIN_WORDS.fullmatch(task) else task


def families(
    candidates: list[Process], ranks: list[Process], node: str
) -> Iterator[tuple[str, list[Process]]]:
    """Yield the members of each launch, Ray job or server, with a rendezvous for them all.

    They are its `ranks`, and those of the other `candidates` that have a part in its work.
    """
    ray_jobs: dict[str | None, set[str]] = defaultdict(set)
    for process in candidates:
        ray_jobs[_launch(process)] |= {process.ray_job} if process.ray_job else set()
    found: dict[tuple[str, str | None], list[Process]] = defaultdict(list)
    for process in candidates:
        launch = _launch(process)
        only = ray_jobs[launch] if launch and len(ray_jobs[launch]) == 1 else ()
        ray_job = process.ray_job or next(iter(only), None)
        if key := f"ray {ray_job}" if ray_job else launch and f"{node}/{launch}":
            found[key, process.environment.get("ORCH_JOB")].append(process)
    kept = {process.pid for process in ranks}
    for (key, _), all_members in found.items():
        if any(one.title == _RAY_TRAIN for one in all_members):
            continue
        members = [one for one in all_members if one.pid in kept or _has_a_part(one, all_members)]
        if any(one.is_training or one.is_engine or one.does == "infers" for one in members):
            yield (
                key if key.startswith("ray ") else _leading_rendezvous(members, node) or key,
                members,
            )


def _launch(process: Process) -> str | None:
    server = process.server
    return process.environment.get(LAUNCH_VARIABLE) or (f"server {server.pid}" if server else None)


def _leading_rendezvous(members: list[Process], node: str) -> str | None:
    """Return that of the trainers' group, through which other nodes' launches join this one."""
    placed = [one for one in members if one.place[0] is not None and (one.place[1] or 2) > 1]
    best = min(
        placed,
        key=lambda one: (
            one.does in ("infers", "other"),
            -(one.place[1] or 0),
            one.rendezvous(node),
        ),
        default=None,
    )
    return best.rendezvous(node) if best else None


def _has_a_part(process: Process, family: list[Process]) -> bool:
    """Return whether a process that is no rank works for the job, and does not only start it."""
    if process.title:
        return not _RAYS_OWN.match(process.title)
    if process.is_part_of_ray:
        return False
    if process.server or process.ray_job:
        return True
    if any(process.pid in one.ancestors for one in family) and not process.is_training:
        return False
    if "ORCH_ROLE" in process.environment and process.script != "multiprocessing.resource_tracker":
        parent = next((one for one in family if one.pid == process.parent), None)
        if (
            parent is None
            or parent.environment.get("ORCH_ROLE") != process.environment["ORCH_ROLE"]
        ):
            return process.script is not None or process.has_agent
    if process.age_s < _SETTLED_S and process.does != "infers":
        return False
    if process.agent:
        return bool(process.agent.task or (process.script and process.does == "infers"))
    # With no torch it has no agent. A rank's own children are then its pools and the like.
    is_sibling = not any(one.pid in process.ancestors and one.is_training for one in family)
    is_spawned = any("multiprocessing.spawn" in word for word in process.command)
    return is_sibling and (is_spawned or process.runs_own_script)
