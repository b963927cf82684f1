"""Reads what psutil leaves out of /proc."""

import contextlib
import os
import re
import struct
import time
from pathlib import Path
from typing import NamedTuple

_PF_EXITING = 0x4
# From linux/pidfd.h. Of `struct pidfd_info`, these are the mask and the exit status.
_PIDFD_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class Stat(NamedTuple):
    is_zombie: bool
    parent: int
    flags: int
    start_ticks: int
    """With the pid, this names one process. psutil's start time moves when the clock is set."""
    exit_code: int | None
    """Negative for a signal. None unless it is exiting or waits to be collected."""


def read_stat(pid: int) -> Stat:
    """Parse /proc/PID/stat. Raises OSError if the process is gone."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    flags = int(fields[6])
    exit_code = os.waitstatus_to_exitcode(int(fields[49])) if flags & _PF_EXITING else None
    return Stat(fields[0] == b"Z", int(fields[1]), flags, int(fields[19]), exit_code)


def started_ns(start_ticks: int) -> int:
    """Return a process's start as Unix time. psutil's can be a second off."""
    since_boot_ns = start_ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot_ns


class Handle:
    """Gives a process's exit status even after its parent has collected it, from Linux 6.15 on."""

    def __init__(self, pid: int) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._descriptor = os.pidfd_open(pid)

    def exit_code(self) -> int | None:
        import fcntl  # Clients load this module too, and Windows has no fcntl.

        with contextlib.suppress(OSError):
            if self._descriptor is not None:
                info = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _INFO.pack(_INFO_EXIT, 0))
                mask, status = _INFO.unpack(info)
                return os.waitstatus_to_exitcode(status) if mask & _INFO_EXIT else None
        return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def oom_kills() -> int | None:
    """Return how many processes the kernel has killed for lack of memory, in any cgroup."""
    with contextlib.suppress(OSError):
        found = re.search(rb"^oom_kill (\d+)", Path("/proc/vmstat").read_bytes(), re.MULTILINE)
        return int(found[1]) if found else None
    return None


def read_status(folder: Path) -> dict[str, list[str]]:
    """Return the words of each field in the `status` file of a process's or a thread's folder."""
    lines = (folder / "status").read_bytes().decode(errors="replace").split("\n")
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def own_id(folder: Path) -> int:
    """Return the id that a process or thread knows itself by, which differs in a container."""
    return int(read_status(folder).get("NSpid", [folder.name])[-1])


def thread_folders(pid: int) -> dict[int, Path]:
    """Return the folder of each of a process's threads, by the id that it knows itself by."""
    found = {}
    with contextlib.suppress(OSError):
        for folder in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                found[own_id(folder)] = folder
    return found


def kernel_wait(folder: Path) -> str | None:
    """Return the kernel function in which a thread sleeps, `0` if it runs, or None if unknown."""
    with contextlib.suppress(OSError):
        return (folder / "wchan").read_text()
    return None


def is_running(pid: int, start_ticks: int) -> bool:
    """Return whether the process that started at that time still runs under this pid."""
    try:
        stat = read_stat(pid)
    except OSError:
        return False
    return not stat.is_zombie and stat.start_ticks == start_ticks
