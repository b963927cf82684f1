"""Which job and which run a process belongs to."""

import re
from pathlib import Path

from orch_workers.discovery.process import Process

_MAX_NAME = 256
_GENERATED_RUN_ID = re.compile(r"none|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LOOPBACK = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0")


def job_names(process: Process, script: str | None) -> list[str]:
    variables = process.environment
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


def rendezvous(process: Process, node: str) -> str:
    """The same text on every rank of a run, and as far as possible on no other."""
    variables = process.environment
    host, port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
    if host and port:
        # Every pod has a localhost of its own.
        where = f"{node}/{_network(process)}" if _LOOPBACK.fullmatch(host) else host
        return f"{where}:{port}"
    if process.agent and process.agent.store:
        return f"store {process.agent.store}"
    if "SLURM_JOB_ID" in variables:
        return f"slurm {variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID')}"
    rank, world_size = process.place
    if rank is not None and world_size != 1:
        return "unnamed"
    return f"{node}/{process.parent if process.script is None else process.pid}"


def _network(process: Process) -> int:
    return Path(f"/proc/{process.pid}/ns/net").stat().st_ino
