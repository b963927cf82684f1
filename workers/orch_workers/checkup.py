"""The checks that `orch doctor` runs on a node. None of them disturbs a job."""

import contextlib
import os
import platform
import secrets
import subprocess
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import msgspec
import psutil
import pynvml

from orch_analysis.schema.service import Check, CheckStatus, Checkup
from orch_analysis.wording import some_of
from orch_storage import layout
from orch_storage.errors import ForbiddenError, NotFoundError, StoreError
from orch_storage.store import Store
from orch_workers import discovery
from orch_workers.agent_link import AgentError, AgentLink
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.host.own import python_module
from orch_workers.samplers import gpus, pyspy
from orch_workers.samplers.base import NotApplicable

Outcome = tuple[CheckStatus, str, str | None]

_CAP_DAC_OVERRIDE, _CAP_SYS_PTRACE = 1, 19
_YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia")
_PTRACE_FIX = (
    "Run orch as root with the SYS_PTRACE and DAC_OVERRIDE capabilities. Or run it as the job's "
    "user, after `sudo sysctl kernel.yama.ptrace_scope=0`."
)
_AGENT_HELPS = "A job under `orch run` still gets stacks, though not its loader workers'."
_PROBE_TIMEOUT_S = 60


def versions() -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    return {"orch": version("orch-profiler"), "ray": version("ray"), "python": python}


def spell(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in found.items())


def examine(node: str, store_url: str, probe_key: str | None) -> Checkup:
    """Run every check. `probe_key` is a file that the controller has just written to the store."""
    store = Check("store", node, *check_store(store_url, probe_key))
    return Checkup(versions(), [store, *check_machine(node)])


def check_machine(node: str, *, tries_own_torch: bool = False) -> list[Check]:
    """Check ptrace, NVML and the agents. With none, `tries_own_torch` probes orch's own torch."""
    ranks = discovery.find_ranks(node)
    return [
        Check("ptrace", node, *_check_ptrace(ranks)),
        Check("nvml", node, *_check_nvml()),
        Check("agent", node, *_check_agents(ranks, tries_own_torch)),
    ]


def check_store(url: str, probe_key: str | None = None) -> Outcome:
    right = "s3:PutObject and s3:GetObject"
    try:
        store = Store(url)
        if probe_key is not None and not _holds(store, probe_key):
            fix = "Set ORCH_STORE to a bucket or a shared folder, with the same AWS_* variables."
            return "failed", f"{url} is not the same place here as on the controller.", fix
        if probe_key is None:
            # Otherwise the controller has made the bucket, and the nodes need not share a key.
            store.check()
        for right, use in _uses(store).items():  # noqa: B007  (the handler names it)
            use()
    except ForbiddenError as error:
        fix = f"Grant {right} there. docs/iam-policy.json has all orch needs."
        if not url.startswith("s3"):
            fix = "Give orch the right to write, read, list and delete there."
        return "failed", str(error), fix
    except StoreError as error:
        fix = "Give orch on this machine a route to the store, and the right to write there."
        return "failed", str(error), fix
    return "ok", f"{store.url} takes writes, reads, listings and deletes.", None


def _uses(store: Store) -> dict[str, Callable[[], object]]:
    """Return a use of each right that orch needs, by its name in S3."""
    key = f"{layout.PROBES}/{secrets.token_hex(8)}"
    return {
        "s3:PutObject": lambda: store.write(key, b"probe"),
        "s3:GetObject": lambda: store.read(key),
        "s3:ListBucket": lambda: store.names(layout.PROBES),
        "s3:DeleteObject": lambda: store.delete(key),
    }


def _holds(store: Store, key: str) -> bool:
    with contextlib.suppress(NotFoundError):
        store.read(key)
        return True
    return False


def _check_agents(ranks: list[RankProcess], tries_own_torch: bool) -> Outcome:
    """Report what each agent's probe found of the private names that it needs from torch."""
    found: list[tuple[str | None, dict[str, str]]] = []
    if other := next((process for process in ranks if process.agent_mismatch), None):
        detail = f"The rank with pid {other.pid}: {other.agent_mismatch}."
        return "warning", detail, "Until then it gets only stacks and metrics."
    for process in (process for process in ranks if process.has_agent):
        try:
            with AgentLink(process.pid) as link:
                status = link.status()
        except AgentError as error:
            return "warning", f"The rank with pid {process.pid}: {error}.", "See `orch hang`."
        found.append((status.torch_version, status.torch_problems))
    whose = "the running ranks" if found else "orch's own environment"
    if not found and tries_own_torch and find_spec("torch"):
        try:
            found.append(_probe_own_torch())
        except (subprocess.SubprocessError, msgspec.DecodeError):
            return "warning", "The torch beside orch cannot be imported.", "Install it again."
    if not found:
        return "skipped", "No rank with an agent runs here now.", None
    problems = sorted({item for _, problems in found for item in problems.items()})
    if problems:
        detail = "; ".join(f"{feature} are off, because {why}" for feature, why in problems)
        return "failed", f"In {whose}, {detail}.", "Upgrade orch, or use a torch in docs/limits.md."
    torches = ", ".join(sorted({f"torch {v}" if v else "no torch" for v, _ in found}))
    return "ok", f"The agent reports nothing missing in {whose} ({torches}).", None


def _probe_own_torch() -> tuple[str | None, dict[str, str]]:
    command = python_module("orch_agent.torch_compat")
    done = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_TIMEOUT_S)
    return msgspec.json.decode(done.stdout, type=tuple[str, dict[str, str]])


def _check_ptrace(ranks: list[RankProcess]) -> Outcome:
    try:
        pyspy.executable()
    except FileNotFoundError:
        return "failed", "py-spy is not installed.", "Run `pip install py-spy`."
    if pods := discovery.unreadable_pods():
        fix = "Give the worker an AppArmor profile or SELinux options that reach those pods."
        return "failed", f"The processes of these pods cannot be read: {some_of(pods)}.", fix
    refused = [process for process in ranks if not _may_read_memory(process.pid)]
    if bare := [process.pid for process in refused if not process.has_agent]:
        return "failed", f"py-spy may not read the rank with pid {bare[0]}.", _PTRACE_FIX
    if refused:
        detail = f"py-spy may not read the rank with pid {refused[0].pid}. {_AGENT_HELPS}"
        return "warning", detail, _PTRACE_FIX
    if ranks:
        return "ok", f"py-spy may read every rank found here ({len(ranks)}).", None
    scope = int(_YAMA_SCOPE.read_text()) if _YAMA_SCOPE.exists() else 0
    if scope == 3:
        fix = "Reboot with kernel.yama.ptrace_scope under 3, or leave pyspy out of --samplers."
        return "failed", "The kernel forbids ptrace to everyone.", fix
    if _has_capability(_CAP_SYS_PTRACE) and _has_capability(_CAP_DAC_OVERRIDE):
        return "ok", "orch may read every user's processes. No rank runs here now.", None
    if scope > 0 and not _has_capability(_CAP_SYS_PTRACE):
        detail = f"kernel.yama.ptrace_scope is {scope}, which stops py-spy. {_AGENT_HELPS}"
        return "warning", detail, _PTRACE_FIX
    user = psutil.Process().username()
    return "ok", f"orch may read the processes of {user}. No rank runs here now.", None


def _may_read_memory(pid: int) -> bool:
    """Try to open the process's memory, which takes ptrace's right and does not disturb it."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def _has_capability(bit: int) -> bool:
    effective = proc.read_status(Path("/proc/self"))["CapEff"][0]
    return bool(int(effective, 16) >> bit & 1)


def _check_nvml() -> Outcome:
    fix = (
        "Make `nvidia-smi` work where orch runs. A container needs the NVIDIA runtime, "
        "NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=utility."
    )
    try:
        found = gpus.open_gpus()
    except NotApplicable as reason:
        if _NVIDIA_DRIVER.exists():
            return "failed", "The NVIDIA driver is loaded, but NVML opens no GPU.", fix
        return "skipped", f"No GPU metrics: {reason}.", None
    except pynvml.NVMLError as error:
        return "failed", f"NVML does not start: {error}.", fix
    gpus.close_gpus(found)
    return "ok", f"GPUs that NVML reads: {len(found)}.", None
