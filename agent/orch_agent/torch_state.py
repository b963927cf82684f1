"""Questions about the job's own torch. None of them imports it or initialises CUDA."""

from __future__ import annotations

import sys
from typing import Any, Callable


def loaded() -> Any:
    return sys.modules.get("torch")


def version() -> str | None:
    return str(getattr(loaded(), "__version__", "")) or None


def uses_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def is_safe_point() -> bool:
    """Whether a profiler may start or stop here. Inside backward() it crashes the process."""
    torch = loaded()
    if torch is None:
        return True
    if torch._C._current_graph_task_id() != -1:
        return False
    return not (uses_cuda() and torch.cuda.is_current_stream_capturing())


def has_compiled() -> bool:
    """Whether torch.compile has traced anything."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters.get("frames") or utils.counters.get("stats"))


def has_optimizer() -> bool:
    """torch marks an optimizer class's `step` when the first one is built."""
    classes = [loaded().optim.Optimizer]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return any(getattr(cls.step, "hooked", False) for cls in classes)


def gpu_uuids() -> list[str]:
    """The calling thread's GPU: CUDA's current device is per thread."""
    if not uses_cuda():
        return []
    cuda = loaded().cuda
    uuid = getattr(cuda.get_device_properties(cuda.current_device()), "uuid", None)
    return [] if uuid is None else [f"GPU-{uuid}"]


def c10d() -> Any:
    """torch.distributed's core module, once it has a default group."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    is_initialized = getattr(module, "is_initialized", None)
    return module if is_initialized and is_initialized() else None


def uses_gloo() -> bool:
    module = c10d()
    configs = list(module._world.pg_backend_config.values()) if module else []
    return any("gloo" in config for config in configs)


def group_names() -> dict[Any, str]:
    """torch's own live table of groups. A copy would keep destroyed groups alive."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    names: dict[Any, str] = getattr(module, "_pg_names", {})
    return names


def group_ranks() -> dict[str, list[int]]:
    module = c10d()
    if module is None:
        return {}
    return {
        str(name): sorted(module.get_process_group_ranks(group))
        for group, name in list(group_names().items())
    }


def rendezvous_store() -> str | None:
    """Identifies the run where no MASTER_PORT does, as with a `tcp://` or `file://` init method."""
    module = c10d()
    if module is None:
        return None
    store = module._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    where = getattr(store, "port", None) or getattr(store, "path", None)
    return None if where is None else str(where)


def flight_recorder() -> list[bytes]:
    """The recorders' pickles. NCCL has its own; the other backends share one."""
    bindings = getattr(getattr(loaded(), "_C", None), "_distributed_c10d", None)
    dumps = (getattr(bindings, name, None) for name in ("_dump_nccl_trace", "_dump_fr_trace"))
    # Asking for stack traces imports Inductor, and a hung job may hold the import lock.
    with_stacks = "torch._inductor.codecache" in sys.modules
    return [dump(True, with_stacks) for dump in dumps if dump is not None]


def compile_check() -> Callable[[], bool]:
    """A function that is true while torch.compile traces its caller."""
    torch = loaded()
    check = getattr(getattr(torch, "compiler", None), "is_compiling", None)
    result: Callable[[], bool] = check or torch._utils.is_compiling
    return result
