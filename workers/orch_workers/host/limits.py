"""How many cores and how much memory this process's cgroups leave it."""

import math
import os

import psutil

from orch_agent.cgroups import cpu_quotas
from orch_agent.memory import cgroup_limits


def cores() -> int:
    """Return the cores that it may run on, or its quota of CPU time if that is less."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, cpu_quotas())])


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(one["free_bytes"] for one in cgroup_limits())])
