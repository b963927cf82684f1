"""Reads a process's memory on the host, and the limits that it counts against."""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    """Return the node's and each tighter cgroup's limit, and what is left of it."""
    node = _numbers("/proc/meminfo")
    found = [limit("node", "", node["MemTotal"] << 10, node["MemAvailable"] << 10)]
    return found + [c for c in cgroup_limits() if c["limit_bytes"] < found[0]["limit_bytes"]]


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


def _numbers(path: str) -> dict[str, int]:
    return {name.decode(): int(n) for name, n in _NUMBER.findall(read(path))}
