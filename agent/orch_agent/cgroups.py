"""Finds the cgroups that limit this process, and their quotas of CPU time."""

from __future__ import annotations

from collections.abc import Iterator

from orch_agent.files import read


def folders(controller: str) -> Iterator[tuple[bool, str]]:
    """Yield whether it is v2, and the folder, for each cgroup that may limit this process."""
    for line in read("/proc/self/cgroup").splitlines():
        _, names, path = line.decode(errors="surrogateescape").split(":", 2)
        if not names or controller in names.split(","):
            root, parts = f"/sys/fs/cgroup/{names}".rstrip("/"), path.rstrip("/").split("/")
            # Slurm and Kubernetes set limits on ancestors. A container sees its own as the root.
            yield from ((not names, root + "/".join(parts[: n + 1])) for n in range(len(parts)))


def cpu_quotas() -> Iterator[float]:
    """Yield each quota of CPU time, in cores."""
    for is_v2, folder in folders("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        numbers = b" ".join(read(f"{folder}/{name}") for name in names).split()
        if len(numbers) == 2 and numbers[0].isdigit():
            yield int(numbers[0]) / int(numbers[1])
