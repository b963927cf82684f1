"""Every private torch name that the agent uses, and a probe for those that are missing.

A feature runs only if all of its names are found. Nothing here imports torch or starts CUDA.
Run as a script, it prints the installed torch's version and what that lacks, as JSON.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from os import RTLD_NOLOAD
from typing import Any, Callable

from orch_agent.errors import Refused, suppress_own

_AUTOGRAD = "torch._C._autograd"
_PROFILER = "torch.autograd.profiler"
_MODULE = "torch.nn.modules.module"
_C10D = "torch.distributed.distributed_c10d"
_BINDINGS = "torch._C._distributed_c10d"

# Each name's places, as `module:attribute`, in order of preference.
_PLACES = {
    "graph_task_id": ["torch._C:_current_graph_task_id"],
    "autograd_nodes": [f"{_AUTOGRAD}:_get_sequence_nr"],
    "optimizer_hook": ["torch.optim.optimizer:register_optimizer_step_post_hook"],
    "optimizer_hooks": ["torch.optim.optimizer:_global_optimizer_post_hooks"],
    "optimizer_wrapper": ["torch.optim.optimizer:Optimizer.profile_hook_step"],
    "no_overrides": ["torch._C:DisableTorchFunction"],
    "scaler": ["torch.amp.grad_scaler:GradScaler", "torch.cuda.amp.grad_scaler:GradScaler"],
    "module_call": [f"{_MODULE}:Module._call_impl"],
    "forward_pre_hooks": [f"{_MODULE}:_global_forward_pre_hooks"],
    "forward_hooks": [f"{_MODULE}:_global_forward_hooks"],
    "parameter_hooks": [f"{_MODULE}:_global_parameter_registration_hooks"],
    "is_compiling": ["torch.compiler:is_compiling", "torch._utils:is_compiling"],
    "disable_dynamo": ["torch:_disable_dynamo"],
    "dynamo_disable": ["torch._dynamo:disable"],
    "dynamo_callback": ["torch._C._dynamo.eval_frame:get_eval_frame_callback"],
    "dynamo_counters": ["torch._dynamo.utils:counters"],
    "dynamo_breaks": ["torch._dynamo.utils:graph_break_reasons"],
    "dynamo_failures": ["torch._dynamo.utils:guard_failures"],
    "dynamo_backends": ["torch._dynamo.eval_frame:cached_backends"],
    "current_stream_id": ["torch._C:_cuda_getCurrentRawStream"],
    "when_cuda_starts": ["torch.cuda:_lazy_call"],
    "attach_memory_observer": ["torch._C:_cuda_attach_out_of_memory_observer"],
    "memory_snapshot": ["torch.cuda.memory:_snapshot"],
    "record_memory": ["torch.cuda.memory:_record_memory_history"],
    "records_memory": ["torch._C:_cuda_isHistoryEnabled"],
    "jobs_prepare": [f"{_PROFILER}:profile._prepare_trace"],
    "profiler_config": [f"{_PROFILER}:profile.config"],
    "experimental_config": ["torch._C._profiler:_ExperimentalConfig"],
    "prepare_profiler": [f"{_PROFILER}:_prepare_profiler"],
    "enable_profiler": [f"{_PROFILER}:_enable_profiler"],
    "disable_profiler": [f"{_PROFILER}:_disable_profiler"],
    "legacy_disable": [f"{_AUTOGRAD}:_disable_profiler_legacy"],
    "legacy_options": [f"{_AUTOGRAD}:_ProfilerDisableOptions"],
    "profiler_enabled": ["torch.autograd:_profiler_enabled"],
    "save_trace": [f"{_AUTOGRAD}:_ProfilerResult.save"],
    "trace_events": [f"{_AUTOGRAD}:_ProfilerResult.events"],
    "add_metadata": ["torch.autograd:_add_metadata_json"],
    "distributed_info": ["torch.profiler:profile._get_distributed_info"],
    "record_operators": ["torch.autograd:_enable_record_function"],
    "enter_range": ["torch.autograd:_record_function_with_args_enter"],
    "exit_range": ["torch.autograd:_record_function_with_args_exit"],
    "group_names": [f"{_C10D}:_pg_names"],
    "group_backends": [f"{_C10D}:_world.pg_backend_config"],
    "group_sequence": [f"{_BINDINGS}:ProcessGroup._get_sequence_number_for_group"],
    "default_store": [f"{_C10D}:_get_default_store"],
    "backend_class": [f"{_BINDINGS}:Backend"],
    "gloo_class": [f"{_BINDINGS}:ProcessGroupGloo"],
    "work_class": [f"{_BINDINGS}:Work"],
    "dump_recorder": [f"{_BINDINGS}:_dump_fr_trace"],
    "dump_nccl_recorder": [f"{_BINDINGS}:_dump_nccl_trace"],
}

SCALERS_STEP = "_maybe_opt_step"

_STEPS = "graph_task_id is_compiling module_call forward_pre_hooks forward_hooks"
# The names that each feature cannot do without. A name in no list is optional.
_NEEDS = {
    "automatic steps": f"{_STEPS} optimizer_hook optimizer_wrapper",
    "torch traces": f"""{_STEPS} jobs_prepare profiler_config experimental_config prepare_profiler
        enable_profiler disable_profiler profiler_enabled save_trace trace_events add_metadata
        record_operators enter_range exit_range""",
}
_DISTRIBUTED_NEEDS = {"torch traces": "group_backends backend_class work_class"}


def find(name: str) -> Any:
    """Return what `name` stands for in the job's torch, or None."""
    for place in _PLACES[name]:
        module, _, path = place.partition(":")
        found = sys.modules.get(module)
        for attribute in path.split("."):
            found = getattr(found, attribute, None)
        if found is not None:
            return found
    return None


def probe() -> dict[str, str]:
    """Return the features that the job's torch cannot support, each with the reason."""
    version = getattr(sys.modules.get("torch"), "__version__", "")
    problems = {}
    for feature, names in _NEEDS.items():
        needed = names.split()
        if _BINDINGS in sys.modules:
            needed += _DISTRIBUTED_NEEDS.get(feature, "").split()
        missing = [_PLACES[name][0].replace(":", ".") for name in needed if find(name) is None]
        if feature == "torch traces" and profiler_dropper() is None:
            missing.append("way to drop a trace")
        if missing:
            more = f" and {len(missing) - 1} more that orch needs" if missing[1:] else ""
            problems[feature] = f"torch {version} has no {missing[0]}{more}"
    return problems


def require(feature: str) -> None:
    """Raise `Refused` if the job's torch cannot support the feature."""
    if problem := probe().get(feature):
        raise Refused(f"{feature} are off, because {problem}")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that torch.compile leaves it alone, without importing Dynamo now."""
    wrap = find("disable_dynamo")

    def wrap_when_called(*args: Any, **kwargs: Any) -> Any:
        disable = find("dynamo_disable")
        return (disable(function) if disable else function)(*args, **kwargs)

    return wrap(function) if wrap else wrap_when_called


def has_compiled() -> bool:
    """Return whether the job has called torch.compile, or True if that cannot be told."""
    if "torch._dynamo.eval_frame" not in sys.modules:
        return False
    counters = find("dynamo_counters")
    if counters is None or counters.get("frames") or counters.get("stats"):
        return True
    return any(tuple((find("dynamo_backends") or {}).values()))


def compilations() -> int | None:
    """Return how many frames torch.compile has compiled, or None if it is not loaded."""
    counters = find("dynamo_counters")
    return None if counters is None else int(counters.get("frames", {}).get("total", 0))


def timeout_s(group: Any) -> float:
    """Return how long a process group waits for a collective. With two backends, the shorter."""
    backends = map(group._get_backend, group._device_types)
    return float(min(backend.options._timeout.total_seconds() for backend in backends))


def memory_recorders() -> list[tuple[Any, str]]:
    """Return the places of the functions through which a job records its allocations."""
    bindings = sys.modules["torch._C"]
    names = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
    return [(bindings, name) for name in names if hasattr(bindings, name)]


def has_optimizer() -> bool:
    """Return whether the job has built an optimizer, which makes torch mark its class's `step`."""
    classes = [sys.modules["torch"].optim.Optimizer]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return any(getattr(cls.step, "hooked", False) for cls in classes)


def profiler_entries() -> list[tuple[Any, str]]:
    """Return the class and method of each way in which Python starts one of torch's profilers."""
    profiler, legacy = sys.modules[_PROFILER], sys.modules.get(f"{_PROFILER}_legacy")
    others = [getattr(profiler, name, None) for name in ("emit_nvtx", "emit_itt")]
    others.append(getattr(legacy, "profile", None))
    return [(profiler.profile, "_prepare_trace"), *((cls, "__enter__") for cls in others if cls)]


def may_be_prepared(profile: Any) -> bool:
    """Return whether one of torch's profiler objects may be warming up or running."""
    has_stopped = getattr(profile, "kineto_results", None) is not None
    # One that accumulates events is used again, and keeps its last results meanwhile.
    is_reused = getattr(profile, "acc_events", False)
    return bool(getattr(profile, "entered", False) and (is_reused or not has_stopped))


def has_gpu_trace(profile: Any) -> bool:
    """Return whether one of torch's profiler objects has stopped, and holds a trace of the GPU."""
    on_gpu = getattr(profile, "use_device", None) == "cuda" or getattr(profile, "use_cuda", False)
    return bool(on_gpu) and getattr(profile, "kineto_results", None) is not None


def profiler_arguments(*, cuda: bool, lean: bool, **options: bool) -> tuple[Any, Any]:
    """Return the configuration and the activities that prepare and enable the profiler.

    Where torch allows it, a `lean` trace is the same and stops sooner, but has no Python events.
    """
    torch, experimental = sys.modules["torch"], find("experimental_config")
    extra = {"trace_only": True} if lean and hasattr(experimental, "trace_only") else {}
    # It adds only TorchScript's modules to our own ranges, and from 2.14 it warns in the job's log.
    if options.get("with_modules") and torch.__version__ >= (2, 14):
        options["with_modules"] = False
    profile = torch.autograd.profiler.profile(
        use_kineto=True, experimental_config=experimental(**extra), **options
    )
    kinds = torch.profiler.ProfilerActivity
    return profile.config(), {kinds.CPU, kinds.CUDA} if cuda else {kinds.CPU}


def profiler_flag() -> tuple[Any, str]:
    """Return where torch notes that a profiler runs. Inductor reads it to name its kernels."""
    return sys.modules[_PROFILER], "_is_profiler_enabled"


def profiler_dropper() -> Callable[[], Any] | None:
    """Return native code that takes the running profiler off this thread, with no processing."""
    disable, options = find("legacy_disable"), find("legacy_options")
    if disable and options:
        return functools.partial(disable, options(True, False))
    name = "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv"
    dropper: Callable[[], Any] | None = getattr(_library(), name, None)
    return dropper


def kineto_log_level() -> ctypes.c_int | None:
    """Return Kineto's own variable for the least severity that it prints."""
    with suppress_own(AttributeError, ValueError):
        return ctypes.c_int.in_dll(_library(), "_ZN9libkineto6Logger14severityLevel_E")
    return None


def folder() -> str:
    return (sys.modules["torch"].__file__ or "").rpartition("/")[0]


def _library() -> Any:
    with suppress_own(OSError):
        return ctypes.PyDLL(f"{folder()}/lib/libtorch_cpu.so", mode=RTLD_NOLOAD)
    return None


def functional_p2p_calls() -> list[tuple[Any, str]]:
    """Return the objects and attributes through which functional sends and receives are made."""
    operators = sys.modules["torch"].ops._c10d_functional
    packets = [getattr(operators, name, None) for name in ("isend", "irecv", "batch_p2p_ops")]
    return [(op, "_op") for packet in packets if packet for op in (packet, packet.default)]


def flight_recorders() -> list[bytes]:
    """Return the recorders' pickles: NCCL's, nccl2's, and the one that other backends share."""
    # Asking for stack traces imports Inductor, and a hung job may hold the import lock.
    arguments = (True, "torch._inductor.codecache" in sys.modules)
    shared = find("dump_recorder")
    dumps = [dump(*arguments) for dump in (find("dump_nccl_recorder"), shared) if dump]
    if shared and "backend" in (shared.__doc__ or "").partition("\n")[0]:
        dumps.append(shared(*arguments, backend="nccl2"))
    return dumps


if __name__ == "__main__":
    import json

    import torch

    print(json.dumps([torch.__version__, probe()]))
