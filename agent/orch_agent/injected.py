"""Loads the agent into a rank that is already running, for `orch profile --inject`.

A worker sends this file as a script, with a call of `start` and the agent's source added to it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "orch_agent"
# The analysis tells the agent's frames from the job's by the package's name in their path. Tools
# such as coverage look for no source behind a name in angle brackets.
_FOLDER = f"<injected>/{_PACKAGE}"
_TIMEOUT_S = 10
_MAX_ERROR = 300


def start(pid: int, answer_path: str, sources: dict[str, str]) -> None:
    """Load the agent on a thread of its own, since this one may be anywhere in the job's code."""
    # A child that was forked meanwhile has inherited the request.
    if os.getpid() == pid:
        # Not with `threading`, whose lock the interrupted code may hold.
        native: dict[str, Any] = {}
        exec(compile(sources["native.py"], f"{_FOLDER}/native.py", "exec"), native)
        native["thread"].start_new_thread(_load_and_answer, (answer_path, sources, native))


def _load_and_answer(answer_path: str, sources: dict[str, str], native: dict[str, Any]) -> None:
    import json
    import signal

    posix, time, lock = native["posix"], native["time"], native["thread"].allocate_lock()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # A worker that has given up has removed the file.
    with contextlib.suppress(OSError):
        answer = posix.open(answer_path, os.O_WRONLY | os.O_NOFOLLOW)
        with native["FileIO"](answer, "w") as file:
            error = None
            try:
                # Two requests can arrive together, if the first one's worker was killed.
                with vars(sys).setdefault(f"_orch_loading_{posix.getpid()}", lock):
                    _wait_for_torch(time)
                    _load(sources)
            except Exception as raised:
                error = f"the agent did not start: {raised}"[:_MAX_ERROR]
            answered = {"cpu_s": time.thread_time(), "error": error}
            file.write(json.JSONEncoder().encode(answered).encode())


def _load(sources: dict[str, str]) -> None:
    # Where orch is installed, torch has imported a part of that version's agent, which is off.
    installed: Any = sys.modules.get(f"{_PACKAGE}._runtime")
    if installed and installed.agent:
        return
    _Importer(sources).install()
    from orch_agent import _runtime

    _runtime.start_late()
    if installed:
        # The job may be calling that version's `step` and `named_range`.
        installed.agent = _runtime.agent


def _wait_for_torch(time: Any) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while getattr(sys.modules["torch"].__spec__, "_initializing", False):
        if time.monotonic() > deadline_s:
            raise TimeoutError("the job is still importing torch")
        time.sleep(0.05)


class _Importer:
    """Imports the agent's modules from memory, so that it needs no file and no `sys.path` entry."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def install(self) -> None:
        from importlib.util import module_from_spec

        for name in list(sys.modules):
            if name.startswith(f"{_PACKAGE}."):
                del sys.modules[name]
        # Last, so that only imports that fail reach it. No other finder can answer for a package
        # whose path is empty.
        sys.meta_path.append(self)
        package = sys.modules[_PACKAGE] = module_from_spec(self.find_spec(_PACKAGE))
        self.exec_module(package)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        file = self._file(name)
        if file is None:
            return None
        from importlib.machinery import ModuleSpec

        loader: Any = self
        return ModuleSpec(name, loader, is_package=file.endswith("__init__.py"))

    def create_module(self, spec: object) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        file = self._file(module.__name__) or ""
        module.__file__ = f"{_FOLDER}/{file}"
        exec(compile(self._sources[file], module.__file__, "exec", dont_inherit=True), vars(module))

    def _file(self, name: str) -> str | None:
        package, *parts = name.split(".")
        files = ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py")
        return next((f for f in files if f in self._sources), None) if package == _PACKAGE else None
