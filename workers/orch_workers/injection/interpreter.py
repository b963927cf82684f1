"""Finds the CPython interpreter in another process, and reads it without stopping it."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import GNUHashTable

from orch_workers.injection import layouts
from orch_workers.injection.errors import Refusal

_TORCH = re.compile(r"/torch/_C\.cpython-3(\d+)([a-z]*)-([a-z0-9_]+)-linux-\w+\.so")
_LIBRARY = re.compile(r"/libpython3[^/]*\.so")
_SYMBOLS = ("_PyRuntime", "PyRun_SimpleString")
_PAGE_BYTES = 4096
_MAX_THREADS = 100_000
# A Ray actor's main thread runs Python for under a millisecond, every two seconds.
_POLL_S = 0.00002


class Build(NamedTuple):
    """The kind of Python that a process runs."""

    minor: int
    flags: str
    """`t` if it is free-threaded, and `d` if it is a debug build."""
    machine: str

    @classmethod
    def of(cls, pid: int) -> "Build":
        """Read it from the name of torch's extension module.

        Others can mislead: torchao loads one that is named for CPython 3.10 under any Python.
        """
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        found = {cls(int(minor), *rest) for minor, *rest in _TORCH.findall(maps)}
        if len(found) != 1:
            raise Refusal("its version of CPython cannot be told from the torch that it has loaded")
        return found.pop()

    @property
    def is_known(self) -> bool:
        """Return whether `layouts` describes it."""
        return self.minor in layouts.RUNTIMES and not self.flags and self.machine == "x86_64"

    def __str__(self) -> str:
        return f"Python 3.{self.minor}{self.flags} on {self.machine}"


class Interpreter:
    """A process's main interpreter. Raises Refusal unless its memory has the expected layout."""

    def __init__(self, pid: int, build: Build) -> None:
        self.pid, self.build = pid, build
        self.layout = layouts.RUNTIMES[build.minor]
        self.runtime, self.run_string = self._find_symbols()
        self.address = self.read(self.runtime + self.layout.main_interpreter)
        self.expect(self.read(self.address + self.layout.runtime) == self.runtime)
        self.main_thread = self._oldest_thread()

    def read(self, address: int, size: int = 8) -> int:
        """Return the unsigned number at an address."""
        return int.from_bytes(self._read_bytes(address, size), "little")

    def expect(self, is_as_expected: bool) -> None:
        if not is_as_expected:
            raise Refusal(f"its memory is not laid out as that of {self.build}")

    def runs_python(self, patience_s: float) -> bool:
        """Return whether the main thread calls, or returns from, any function within that time."""
        first = self._read_bytes(self.main_thread, layouts.THREAD_BYTES)
        # The first two words link it to other threads, which come and go by themselves.
        own = slice(layouts.THREAD_INTERPRETER, None)
        deadline_s = time.monotonic() + patience_s
        while self._read_bytes(self.main_thread, layouts.THREAD_BYTES)[own] == first[own]:
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True

    def _read_bytes(self, address: int, size: int) -> bytes:
        with Path(f"/proc/{self.pid}/mem").open("rb", buffering=0) as memory:
            try:
                data = os.pread(memory.fileno(), size, address)
            except (OSError, OverflowError):
                data = b""
        self.expect(len(data) == size)
        return data

    def _oldest_thread(self) -> int:
        """Return the state of the main thread, which is the last in the interpreter's list."""
        thread = self.read(self.address + self.layout.threads)
        for _ in range(_MAX_THREADS):
            self.expect(self.read(thread + layouts.THREAD_INTERPRETER) == self.address)
            if not (older := self.read(thread + layouts.THREAD_NEXT)):
                return thread
            thread = older
        raise Refusal("its list of threads has no end")

    def _find_symbols(self) -> list[int]:
        """Return the addresses of `_SYMBOLS`, in the program or else in its libpython."""
        folder = Path(f"/proc/{self.pid}")
        program = str((folder / "exe").readlink())
        starts: dict[str, int] = {}
        for line in (folder / "maps").read_text(errors="surrogateescape").splitlines():
            span, _, offset, _, _, *mapped = line.split(maxsplit=5)
            if mapped and int(offset, 16) == 0:
                starts.setdefault(mapped[0], int(span.partition("-")[0], 16))
        files = {program: folder / "exe"}
        files |= {name: Path(f"{folder}/root{name}") for name in starts if _LIBRARY.search(name)}
        for name, path in files.items():
            if name in starts and (offsets := self._symbols_of(name, path, starts[name])):
                return [starts[name] + offset for offset in offsets]
        raise Refusal(f"its Python does not export {' and '.join(_SYMBOLS)}")

    def _symbols_of(self, name: str, path: Path, start: int) -> list[int]:
        # The first page holds the build's id.
        loaded = self._read_bytes(start, _PAGE_BYTES)
        if path.is_file():
            with path.open("rb") as file:
                if file.read(_PAGE_BYTES) == loaded:
                    try:
                        return _symbol_offsets(ELFFile(file))
                    except ELFError as error:
                        raise Refusal(f"{name} cannot be read: {error}") from error
        raise Refusal(f"{name.removesuffix(' (deleted)')} was replaced since it started")


def _symbol_offsets(elf: ELFFile) -> list[int]:
    """Return how far each of `_SYMBOLS` is from the start of a loaded binary, if it has them all.

    They come from the table that extension modules link against, which stripping leaves in place.
    """
    start = min((segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD")), default=0)
    for segment in elf.iter_segments("PT_DYNAMIC"):
        assert isinstance(segment, DynamicSegment)
        if (table := segment.get_table_offset("DT_GNU_HASH")[1]) is not None:
            symbols = map(GNUHashTable(elf, table, segment).get_symbol, _SYMBOLS)
            found = [one["st_value"] for one in symbols if one and one["st_shndx"] != "SHN_UNDEF"]
            if len(found) == len(_SYMBOLS):
                return [address - start // _PAGE_BYTES * _PAGE_BYTES for address in found]
    return []
