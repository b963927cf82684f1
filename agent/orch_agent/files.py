"""Reads the kernel's files, and keeps the scratch folders in which traces wait for a worker."""

from __future__ import annotations

from collections.abc import Iterator
from os import environ

from orch_agent.errors import suppress_own
from orch_agent.native import FileIO, posix

TEMPORARY_ROOTS = ("/tmp", "/dev/shm")
"""In order of preference: a container's /tmp may be read-only."""

_BLOCK_BYTES = 1 << 20


def read(path: str) -> bytes:
    """Return a file's content, or nothing if it cannot be read."""
    with suppress_own(OSError), FileIO(path) as file:
        return file.readall()
    return b""


def write(path: str, data: bytes) -> None:
    with FileIO(path, "w") as file:
        while data:
            data = data[file.write(data) :]


def blocks(path: str) -> Iterator[bytes]:
    with FileIO(path) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def holds(path: str, text: bytes) -> bool:
    """Return whether the text occurs in a file, which may be large."""
    tail = b""
    for block in blocks(path):
        if text in block or text in tail + block[: len(text)]:
            return True
        tail = block[-len(text) :]
    return False


def scratch_root() -> str:
    roots = (environ.get("TMPDIR", ""), *TEMPORARY_ROOTS)
    return next(root for root in roots if posix.access(root, posix.W_OK))


def scratch_free_bytes() -> int:
    disk = posix.statvfs(scratch_root())
    return disk.f_bavail * disk.f_frsize


def make_scratch(root: str) -> str:
    folder = f"{root}/.orch-export-{posix.urandom(8).hex()}"
    posix.mkdir(folder, 0o700)
    return folder


def remove_scratch(folder: str) -> None:
    with suppress_own(OSError):
        for name in posix.listdir(folder):
            posix.unlink(f"{folder}/{name}")
        posix.rmdir(folder)
