"""Finds native code outside torch that a trace could collide with, and that no hook would show."""

from __future__ import annotations

from functools import cache
from struct import Struct, error

from orch_agent import files, torch_compat
from orch_agent.errors import suppress_own
from orch_agent.native import FileIO, posix

# Parts of the symbols through which an extension starts torch's profiler, and uses process groups.
PROFILER, PROCESS_GROUPS = b"8profiler15prepareProfiler", b"4c10d"

_ELF_64 = b"\x7fELF\x02\x01"
_HEADER, _SECTION = Struct("<40xQ12xH"), Struct("<4xI16xQQI20x")
_DYNAMIC_SYMBOLS = 11


def first_using(symbol: bytes) -> str | None:
    """Return the name of a loaded library that is not torch's and refers to such a symbol."""
    lines = files.read("/proc/self/maps").decode(errors="surrogateescape").splitlines()
    paths = {line[line.index(" /") + 1 :] for line in lines if " r-xp " in line and " /" in line}
    others = (path for path in sorted(paths) if not _is_torchs(path))
    return next((path.rpartition("/")[2] for path in others if symbol in _used_by(path)), None)


def _is_torchs(path: str) -> bool:
    # By name, since conda and Linux distributions keep torch's libraries outside its package.
    name = path.rpartition("/")[2]
    return name.startswith(("libtorch_", "libtorch.", "libc10")) or path.startswith(
        f"{torch_compat.folder()}/"
    )


@cache
def _used_by(path: str) -> list[bytes]:
    names = b""
    with suppress_own(OSError, error, IndexError), FileIO(path) as file:
        header = file.read(64)
        if header.startswith(_ELF_64):
            table_at, count = _HEADER.unpack_from(header)
            table = posix.pread(file.fileno(), count * _SECTION.size, table_at)
            sections = list(_SECTION.iter_unpack(table))
            for link in (link for kind, _, _, link in sections if kind == _DYNAMIC_SYMBOLS):
                _, offset, size, _ = sections[link]
                names = posix.pread(file.fileno(), size, offset)
    return [symbol for symbol in (PROFILER, PROCESS_GROUPS) if symbol in names]
