"""The agent's Unix socket, which only its own user and root can use."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import stat
import threading
import time
from typing import Callable

from orch_agent import protocol

_MAX_CONNECTIONS = 16


def start_thread(name: str, target: Callable[[], None]) -> None:
    """Runs `target` on a thread that takes none of the job's signals and never delays its exit."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(Exception):
            target()

    threading.Thread(target=run, name=name, daemon=True).start()


class Server:
    def __init__(self, serve: Callable[[socket.socket], None]) -> None:
        self._serve = serve
        self._connections: set[socket.socket] = set()
        self._path = os.path.join(
            _private_folder(),
            protocol.socket_name(os.stat("/proc/self/ns/pid").st_ino, os.getpid()),
        )
        self._listener = socket.socket(socket.AF_UNIX)
        # The job may have changed the default timeout of sockets.
        self._listener.settimeout(None)
        self.unlink()
        self._listener.bind(self._path)
        self._listener.listen()
        start_thread("orch-agent", self._accept)

    def unlink(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def close_inherited(self) -> None:
        """In a forked child: lets go of the parent's sockets, which stay open in the parent."""
        for inherited in (self._listener, *self._connections):
            os.close(inherited.detach())

    def _accept(self) -> None:
        _remove_stale_sockets(self._path)
        while True:
            try:
                self._admit(self._listener.accept()[0])
            except (OSError, RuntimeError):
                # Out of descriptors or threads, which the job needs more than we do.
                time.sleep(1)

    def _admit(self, connection: socket.socket) -> None:
        _, uid = protocol.peer(connection)
        if uid not in (0, os.geteuid()) or len(self._connections) >= _MAX_CONNECTIONS:
            connection.close()
            return

        def converse() -> None:
            self._connections.add(connection)
            try:
                self._serve(connection)
            finally:
                self._connections.discard(connection)
                connection.close()

        start_thread("orch-agent-link", converse)


def _private_folder() -> str:
    for root in protocol.SOCKET_ROOTS:
        folder = protocol.socket_folder(root, os.geteuid())
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            found = os.lstat(folder)
            private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
            if private and stat.S_ISDIR(found.st_mode) and os.access(folder, os.W_OK):
                return folder
    raise OSError(f"no private folder could be made in {' or '.join(protocol.SOCKET_ROOTS)}")


def _remove_stale_sockets(own_path: str) -> None:
    """A killed rank leaves its socket behind."""
    folder, own_name = os.path.split(own_path)
    own_namespace = own_name.partition("-")[0]
    for name in os.listdir(folder):
        namespace, _, pid = name.removesuffix(".sock").partition("-")
        if namespace == own_namespace and not os.path.exists(f"/proc/{pid}"):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, name))
