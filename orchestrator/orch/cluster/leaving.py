"""Keeps a node from ending before its worker has delivered what it was recording.

The two talk through files in the node's own folder, since Ray may have lost its head by then. The
worker holds a lock until it has delivered, so one that has died is not waited for.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import filelock

NODE_FOLDER_VARIABLE = "ORCH_NODE_FOLDER"
# Enough to collect and reduce a trace, and within the minute that a worker's pod is given to end.
DELIVERY_TIMEOUT_S = 40

_ASKED, _LOCK = "leaving", "delivering.lock"
_POLL_S = 0.5


def wait_for_worker(folder: Path) -> bool:
    """Have this node's worker deliver, and return whether it did so in time."""
    (folder / _ASKED).touch()
    lock = filelock.FileLock(folder / _LOCK, DELIVERY_TIMEOUT_S)
    with contextlib.suppress(filelock.Timeout), lock:
        return True
    return False


def before_leaving(deliver: Callable[[], None]) -> None:
    """Call `deliver` when this worker's node is to end. orch ends no node of someone else's Ray."""

    def wait(folder: Path) -> None:
        with filelock.FileLock(folder / _LOCK):
            while not (folder / _ASKED).exists():
                time.sleep(_POLL_S)
            deliver()

    if folder := os.environ.get(NODE_FOLDER_VARIABLE):
        threading.Thread(
            target=wait, args=(Path(folder),), name="orch-leaving", daemon=True
        ).start()
