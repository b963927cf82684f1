"""Reads a process's memory on the host, and the limits that it counts against."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orch_agent import cgroups
from orch_agent.files import read
from orch_agent.native import posix

# Mapped files are left out, since the kernel can drop them. Batches from loader workers are shmem.
_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_NUMBER = re.compile(rb"(\w+):?\s+(\d+)")
# For cgroups v2 and v1: the limit's file, and what cannot be reclaimed.
_MEMORY_FILES = {
    True: ("memory.max", ("anon", "shmem")),
    False: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def host_limits() -> list[dict[str, Any]]:
    """Return the limits of the node, each tighter cgroup and /dev/shm, with what is left."""
    node = _numbers("/proc/meminfo")
    found = [limit("node", "", node["MemTotal"] << 10, node["MemAvailable"] << 10)]
    found += [c for c in cgroup_limits() if c["limit_bytes"] < found[0]["limit_bytes"]]
    return found + _shm()


def shm_used_bytes() -> int | None:
    return next((one["limit_bytes"] - one["free_bytes"] for one in _shm()), None)


def _shm() -> list[dict[str, Any]]:
    """Return the limit of /dev/shm, through which loader workers pass their batches."""
    with suppress(OSError):
        disk, name = posix.statvfs("/dev/shm"), str(posix.stat("/dev/shm").st_dev)
        return [limit("shm", name, disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize)]
    return []


def limit(kind: str, name: str, limit_bytes: int, free_bytes: int) -> dict[str, Any]:
    return {"kind": kind, "name": name, "limit_bytes": limit_bytes, "free_bytes": free_bytes}


def cgroup_limits() -> Iterator[dict[str, Any]]:
    for is_v2, folder in cgroups.folders("memory"):
        limit_file, used = _MEMORY_FILES[is_v2]
        if (text := read(f"{folder}/{limit_file}").strip()).isdigit():
            stat = _numbers(f"{folder}/memory.stat")
            free_bytes = int(text) - sum(stat.get(name, 0) for name in used)
            yield limit("cgroup", str(posix.stat(folder).st_ino), int(text), free_bytes)


def resident_bytes(pid: int | str) -> int | None:
    return sum(map(int, _RESIDENT.findall(read(f"/proc/{pid}/status")))) << 10 or None


def inherited_bytes(pid: int) -> int | None:
    """Return the written pages that a process still shares with another, as after a fork."""
    sizes = _numbers(f"/proc/{pid}/smaps_rollup")
    if "Anonymous" not in sizes:
        return None
    return max(sizes["Anonymous"] - sizes.get("Private_Dirty", 0), 0) << 10


def _numbers(path: str) -> dict[str, int]:
    return {name.decode(): int(n) for name, n in _NUMBER.findall(read(path))}
