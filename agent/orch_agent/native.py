"""The agent's own copies of Python's built-in modules, which the job cannot patch.

gevent replaces threads, sockets and `sleep` with greenlets, and tests replace anything. So the
agent takes time, threads and files from here, and binds other functions when it is imported.
"""

from __future__ import annotations

import _imp
import sys
from _socket import socket as Socket
from importlib.machinery import BuiltinImporter
from io import FileIO
from typing import TYPE_CHECKING, Any

__all__ = ["FileIO", "Socket", "posix", "thread", "time"]


def _own_copy(name: str) -> Any:
    spec = BuiltinImporter.find_spec(name)
    assert spec
    # Python 3.9 would instead reset the job's module, if it found that.
    hidden = {name: sys.modules.pop(name)} if sys.version_info < (3, 10) else {}
    try:
        module = _imp.create_builtin(spec)
        _imp.exec_builtin(module)
    finally:
        sys.modules.update(hidden)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import os as posix
    import time
else:
    posix, thread, time = map(_own_copy, ("posix", "_thread", "time"))
