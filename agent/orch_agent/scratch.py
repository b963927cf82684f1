"""Where a rank writes a file on its way to the worker."""

from __future__ import annotations

import os
import shutil
import tempfile

from orch_agent.protocol import SOCKET_ROOTS


def _root() -> str:
    # Not tempfile's own search, which falls back on the job's working folder.
    roots = (os.environ.get("TMPDIR", ""), *SOCKET_ROOTS)
    return next(root for root in roots if os.access(root, os.W_OK))


def folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="orch-export-", dir=_root())


def free_bytes() -> int:
    return shutil.disk_usage(_root()).free
