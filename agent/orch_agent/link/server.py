"""The agent's Unix socket, which only its own user and root can use."""

from __future__ import annotations

import functools
from _socket import AF_UNIX
from contextlib import suppress
from stat import S_ISDIR
from typing import Callable

from orch_agent import files, patches, threads
from orch_agent.errors import suppress_own
from orch_agent.link import protocol
from orch_agent.native import Socket, posix, time

_MAX_CONNECTIONS = 16
_ALL_UIDS = 2**32 - 1


class Server:
    """Listens on a thread, and calls `serve` for each connection on a thread of its own."""

    def __init__(self, serve: Callable[[Socket], None]) -> None:
        self._serve = serve
        self._connections: set[Socket] = set()
        self._folder, self._namespace = _private_folder(), posix.stat("/proc/self/ns/pid").st_ino
        self._path = f"{self._folder}/{protocol.socket_name(self._namespace, posix.getpid())}"
        self._listener = _closed_in_children(Socket(AF_UNIX))
        # The job may have changed the default timeout of sockets.
        self._listener.settimeout(None)
        self.unlink()
        self._listener.bind(self._path)
        self._listener.listen()
        threads.start("listen", self._accept)

    def unlink(self) -> None:
        with suppress_own(OSError):
            posix.unlink(self._path)

    def _accept(self) -> None:
        _remove_stale_sockets(self._folder, self._namespace)
        while True:
            try:
                descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
                self._admit(Socket(fileno=descriptor))
            except (OSError, RuntimeError):
                # The process is out of descriptors or threads. Back off, as the job needs them.
                time.sleep(1)

    def _admit(self, connection: Socket) -> None:
        _, uid = protocol.peer(connection)
        is_allowed = uid in (0, posix.geteuid()) or uid == _outsiders_uid()
        if not is_allowed or len(self._connections) >= _MAX_CONNECTIONS:
            connection.close()
            return

        def converse() -> None:
            self._connections.add(_closed_in_children(connection))
            try:
                self._serve(connection)
            finally:
                self._connections.discard(connection)
                patches.in_child.pop(connection)
                connection.close()

        threads.start("link", converse)


def _closed_in_children(opened: Socket) -> Socket:
    patches.in_child[opened] = functools.partial(Socket.close, opened)
    return opened


def _outsiders_uid() -> int | None:
    """Return the uid under which the host's root appears, if the rank is in a user namespace.

    Every user from outside appears under it, but only root can enter the socket's private folder.
    """
    ranges = files.read("/proc/self/uid_map").splitlines()
    overflow = files.read("/proc/sys/kernel/overflowuid")
    is_mapped = ranges and sum(int(line.split()[2]) for line in ranges) < _ALL_UIDS
    return int(overflow) if is_mapped and overflow else None


def _private_folder() -> str:
    for folder in protocol.socket_folders(posix.geteuid(), posix.stat("/proc/self/ns/user").st_ino):
        with suppress_own(OSError):
            with suppress_own(FileExistsError):
                posix.mkdir(folder, mode=0o700)
            found = posix.lstat(folder)
            private = found.st_uid == posix.geteuid() and not found.st_mode & 0o077
            if private and S_ISDIR(found.st_mode) and posix.access(folder, posix.W_OK):
                return folder
    raise OSError(f"no private folder could be made in {' or '.join(files.TEMPORARY_ROOTS)}")


def _remove_stale_sockets(folder: str, own_namespace: int) -> None:
    """Remove the sockets that killed ranks have left behind."""
    for name in posix.listdir(folder):
        namespace, _, pid = name.removesuffix(".sock").partition("-")
        if namespace == str(own_namespace) and not posix.access(f"/proc/{pid}", posix.F_OK):
            with suppress(OSError):
                posix.unlink(f"{folder}/{name}")
