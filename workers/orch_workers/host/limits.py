"""How many cores and how much memory this process's cgroups leave it."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from orch_agent.memory import cgroup_folders, cgroup_limits


def cores() -> int:
    """Return the cores that it may run on, or its quota of CPU time if that is less."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas())])


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(one["free_bytes"] for one in cgroup_limits())])


def _quotas() -> list[float]:
    found = []
    for is_v2, folder in cgroup_folders("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join(Path(folder, name).read_text() for name in names).split()
            found += [int(quota) / int(period)] if quota.isdigit() else []
    return found
