"""The two temporary files through which the agent reaches a rank, and the rank answers."""

import contextlib
import ctypes
import errno
import functools
import os
import secrets
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Self

import msgspec

from orch_agent.files import TEMPORARY_ROOTS
from orch_workers.host import proc
from orch_workers.injection.errors import Refusal

_MAX_ANSWER_BYTES = 2048
_POLL_S = 0.01


class Answer(msgspec.Struct):
    """What `orch_agent.injected` writes when it is done."""

    cpu_s: float
    error: str | None


class Parcel:
    """A script that holds the agent's source, in the rank's own /tmp. The rank needs no orch."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._name = f"orch-inject-{secrets.token_hex(8)}"
        self._is_unclaimed = False
        problems = []
        for root in TEMPORARY_ROOTS:
            try:
                self._cleanup = self._place(root)
                return
            except OSError as error:
                problems.append(f"{root}: {error.strerror}")
        raise Refusal(f"it has no folder for the agent ({', '.join(problems)}): mount a /tmp")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def expect_claim(self) -> None:
        """Note that the rank may from now on hold a request to run the script."""
        self._is_unclaimed = True

    def wait_for_answer(self, timeout_s: float) -> Answer | None:
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s and Path(f"/proc/{self._pid}/exe").exists():
            with contextlib.suppress(msgspec.DecodeError):
                written = os.pread(self._answer, _MAX_ANSWER_BYTES, 0)
                answer = msgspec.json.decode(written, type=Answer)
                self._is_unclaimed = False
                return answer
            time.sleep(_POLL_S)
        return None

    def _place(self, root: str) -> contextlib.ExitStack:
        """Write the files, and return what removes them."""
        self.path, answer_name = f"{root}/{self._name}.py", f"{self._name}.json"
        with contextlib.ExitStack() as cleanup:
            folder = _open_folder(self._pid, root)
            cleanup.callback(os.close, folder)
            script = self._create(folder, f"{self._name}.py", 0o644)
            cleanup.callback(self._withdraw, folder, script)
            self._answer = self._create(folder, answer_name, 0o622)
            cleanup.callback(_remove, folder, answer_name, self._answer)
            own_pid = proc.own_id(Path(f"/proc/{self._pid}"))
            with os.fdopen(script, "wb", closefd=False) as file:
                file.write(_script(own_pid, f"{root}/{answer_name}").encode())
            return cleanup.pop_all()

    def _create(self, folder: int, name: str, mode: int) -> int:
        create = functools.partial(
            os.open, name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder
        )
        try:
            file = create()
        except OSError as error:
            if error.errno != errno.EOVERFLOW:
                raise
            # A rootless container's own file system takes files only from the users that it maps.
            with _making_files_as(self._pid):
                file = create()
        os.fchmod(file, mode)
        return file

    def _withdraw(self, folder: int, script: int) -> None:
        if not self._is_unclaimed:
            _remove(folder, f"{self._name}.py", script)
            return
        # The rank may yet run whatever has that name, so nobody else must be able to take it.
        with contextlib.suppress(OSError):
            os.ftruncate(script, 0)
        os.close(script)


def _open_folder(pid: int, path: str) -> int:
    """Open a folder of the rank's. It follows no link, which would lead into the worker's files."""
    folder = os.open(f"/proc/{pid}/root", os.O_PATH)
    for part in Path(path).parts[1:]:
        parent = folder
        try:
            folder = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return folder


def _remove(folder: int, name: str, file: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)
    os.close(file)


@contextlib.contextmanager
def _making_files_as(pid: int) -> Iterator[None]:
    """Have this thread alone make files as the process's user."""
    libc, status = ctypes.CDLL(None), proc.read_status(Path(f"/proc/{pid}"))
    group, user = libc.setfsgid(int(status["Gid"][1])), libc.setfsuid(int(status["Uid"][1]))
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)


def _script(own_pid: int, answer_path: str) -> str:
    sources = _sources()
    return f"{sources['injected.py']}\nstart({own_pid}, {answer_path!r}, {sources!r})\n"


@functools.cache
def _sources() -> dict[str, str]:
    """Return the text of each of the agent's files, by its path within the package."""
    package = Path(str(files("orch_agent")))
    return {str(p.relative_to(package)): p.read_text("utf-8") for p in package.rglob("*.py")}
