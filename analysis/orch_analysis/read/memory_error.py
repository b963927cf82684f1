"""Reads the figures in the text of torch's out-of-memory error, in its old and new wordings."""

import re
from dataclasses import dataclass

from orch_analysis.schema.hang import Raised
from orch_analysis.schema.stacks import Frame, Stack

_SIZE = r"(\d{1,15}(?:\.\d+)?) (bytes|[KMGT]iB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


@dataclass(kw_only=True)
class GpuState:
    """The GPU as a whole. What is not known is None."""

    device: int | None = None
    asked_bytes: int | None = None
    """The request that failed, if one did."""
    total_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None
    """A limit that the job set with `set_per_process_memory_fraction`."""
    process_bytes: int | None = None
    """All that the process holds, in torch's allocator or not."""
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    others: tuple[tuple[int, int], ...] = ()
    """The pid and the bytes of other processes."""
    stack: Stack = ()
    """Where the request was made."""


def memory_error(raised: Raised | None) -> GpuState | None:
    """Return the figures of an out-of-memory error, or of one that caused this exception."""
    if raised is None:
        return None

    def size(pattern: str) -> int | None:
        found = re.search(pattern.replace("#", _SIZE), raised.message)
        return _bytes(found[1], found[2]) if found else None

    if (asked_bytes := size(r"out of memory\. Tried to allocate #")) is None:
        return memory_error(raised.context)
    device = re.search(r"GPU (\d{1,4})\b", raised.message)
    allocated = size("# (?:is allocated by PyTorch|already allocated)")
    unused = size("# (?:is reserved by PyTorch but unallocated|cached)")
    reserved = size("# reserved in total")
    if allocated is not None and unused is not None:
        reserved = allocated + unused
    listed = re.findall(rf"Process (\d{{1,9}}) has {_SIZE} memory in use", raised.message)
    others = sorted(((int(pid), _bytes(*rest)) for pid, *rest in listed), key=lambda one: one[1])
    own = size("this process has #")
    # In a container, torch does not know its own pid among them.
    if own is None and (fitting := [one for one in others if one[1] >= (reserved or 0)]):
        own = others.pop(others.index(fitting[0]))[1]
    return GpuState(
        device=int(device[1]) if device else None,
        asked_bytes=asked_bytes,
        total_bytes=size("total capaci?ty of #") or size("# total capacity"),
        free_bytes=size("# (?:is )?free"),
        allowed_bytes=size("# allowed"),
        process_bytes=own,
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        others=tuple(reversed(others)),
        stack=tuple(Frame(function, file, line) for file, function, line in raised.frames),
    )


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * _UNITS[unit])
