"""Reads the state of the job's torch, without importing it or initialising CUDA."""

from __future__ import annotations

import contextlib
import gc
import sys
from os import environ
from typing import Any, Callable

from orch_agent import torch_compat

# Never the whole environment, which holds secrets.
_SETTINGS = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_NET_GDR_LEVEL"),
    *("NCCL_SOCKET_IFNAME", "TORCH_NCCL_BLOCKING_WAIT", "TORCH_DISTRIBUTED_DEBUG"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF"),
    *("PYTORCH_ALLOC_CONF", "OMP_NUM_THREADS"),
)
_MAX_SETTING = 200
_PARENTS_GROUPS: list[Any] = []


def loaded() -> Any:
    return sys.modules.get("torch")


def version() -> str | None:
    return str(getattr(loaded(), "__version__", "")) or None


def uses_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def setup() -> dict[str, str]:
    """Return the versions and settings that often explain a change in speed."""
    torch = loaded()
    found = {name: environ.get(name, "unset")[:_MAX_SETTING] for name in _SETTINGS}
    readers: dict[str, Callable[[], Any]] = {
        "CUDA": lambda: torch.version.cuda or torch.version.hip,
        "NCCL": lambda: uses_cuda() and ".".join(map(str, torch.cuda.nccl.version())),
        "float32_matmul_precision": lambda: torch.get_float32_matmul_precision(),
        "cudnn.benchmark": lambda: str(torch.backends.cudnn.benchmark),
        "anomaly mode": lambda: str(torch.is_anomaly_enabled()),
        "deterministic_algorithms": lambda: str(torch.are_deterministic_algorithms_enabled()),
    }
    for name, read in readers.items():
        # The job may have no torch, or one that lacks the setting.
        with contextlib.suppress(Exception):
            found.update({name: str(value)} if (value := read()) else {})
    return found


def instances(*classes: type) -> list[Any]:
    """Return the objects of these Python classes. It holds the GIL while it walks the heap."""
    family = list(classes)
    for cls in family:
        family.extend(cls.__subclasses__())
    return [found for found in gc.get_referrers(*family) if issubclass(type(found), classes)]


def is_safe_point() -> bool:
    """Return whether a profiler may start or stop here. Inside backward() it crashes the job."""
    graph_task_id = torch_compat.find("graph_task_id")
    if graph_task_id is not None and graph_task_id() != -1:
        return False
    return not (uses_cuda() and loaded().cuda.is_current_stream_capturing())


def c10d() -> Any:
    """Return torch.distributed's core module, once it has a default group."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    is_initialized = getattr(module, "is_initialized", None)
    return module if is_initialized and is_initialized() and not has_parents_groups() else None


def disown_groups() -> None:
    """In a forked child, keep away from the parent's groups, whose locks may have been held."""
    if module := c10d():
        _PARENTS_GROUPS.append(module.group.WORLD)


def has_parents_groups() -> bool:
    module: Any = sys.modules.get("torch.distributed.distributed_c10d")
    return any(group is module.group.WORLD for group in _PARENTS_GROUPS)


def gloo_groups() -> list[str | None]:
    """Return the names of the process groups that have gloo among their backends."""
    configs = list(torch_compat.find("group_backends").items()) if c10d() else []
    names = torch_compat.find("group_names") or {}
    return [names.get(group) for group, config in configs if "gloo" in config]


def distributed() -> dict[str, Any]:
    """Return the rank, world size, groups and store, or as many of them as can be read."""
    report: dict[str, Any] = {}
    # The job may be making or destroying its groups right now.
    with contextlib.suppress(Exception):
        module = c10d()
        if module is not None:
            report.update(rank=module.get_rank(), world_size=module.get_world_size())
            report.update(groups=_group_ranks(), store=_rendezvous_store())
    return report


def world() -> dict[str, Any]:
    """Return the world's size and the default group's timeout, which the job may change."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        if (module := c10d()) is not None:
            found["world_size"] = module.get_world_size()
            found["timeout_s"] = torch_compat.timeout_s(module.group.WORLD)
    return found


def _group_ranks() -> dict[str, list[int]]:
    module = c10d()
    if module is None:
        return {}
    return {
        str(name): sorted(module.get_process_group_ranks(group))
        for group, name in list((torch_compat.find("group_names") or {}).items())
    }


def _rendezvous_store() -> str | None:
    """Return the store's port or path. It identifies a run with a `tcp://` or `file://` init."""
    default_store = torch_compat.find("default_store")
    if c10d() is None or default_store is None:
        return None
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    where = getattr(store, "port", None) or getattr(store, "path", None)
    return None if where is None else str(where)
