"""Lists every cause. To add one, define a `Cause` in a module of this package and name it here."""

from pkgutil import resolve_name

from orch_analysis.causes.base import Cause

# The specific come before the general. Each shared loss is priced with those before it fixed, so a
# GPU that idles while the loader works is not host-bound as well, and the first sign that fits
# names a loss.
_NAMES = (
    "debug_setting:DEBUG_SETTING",
    "gpu_sharing:GPU_SHARING",
    "compilation:COMPILATION",
    "autotuning:AUTOTUNING",
    "gc:GC",
    "allocator:ALLOCATOR",
    "data_loading:DATA_LOADING",
    "memory_copy:MEMORY_COPY",
    "synchronization:READ_LOOPS",
    "python:PYTHON",
    "routines:CHECKPOINT",
    "routines:EVALUATION",
    "slow_gpu:GPU_THROTTLE",
    "cpu_contention:CPU_CONTENTION",
    "synchronization:SYNCHRONIZATION",
    "host_bound:HOST_BOUND",
    "stage_imbalance:STAGE_IMBALANCE",
    "slow_gpu:SLOW_GPU",
    "work_imbalance:WORK_IMBALANCE",
    "communication:COMMUNICATION",
    "pipeline_bubble:PIPELINE_BUBBLE",
    "precision:PRECISION",
    "phases:FORWARD",
    "phases:BACKWARD",
    "phases:OPTIMIZER",
    "role_wait:ROLE_WAIT",
    "unexplained:STALL",
    "unexplained:SLOWDOWN",
)

IN_ORDER: list[Cause] = [resolve_name(f"{__package__}.{name}") for name in _NAMES]
CAUSES = {cause.name: cause for cause in IN_ORDER}
