"""orch's folders on this host."""

import contextlib
import os
from pathlib import Path

import platformdirs

from orch_analysis.errors import InputError

# Ray's own processes run with a private home. This variable holds the user's.
REAL_HOME_VARIABLE = "ORCH_REAL_HOME"
_PARTS = ("agents", "controllers", "hosts", "ray-token", "spool", "token")


def restore_home() -> None:
    """Point HOME at the user's home again, where the store's credentials are."""
    if REAL_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME_VARIABLE]


def state_dir() -> Path:
    """Return the folder for the spool, copies of the agent, and running controllers' addresses."""
    chosen = os.environ.get("ORCH_STATE_DIR")
    folder = (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_state_path("orch")
    )
    # Made at once, so that nobody else can make it between the check and its use.
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "geteuid"):
        for path in (folder, *(folder / name for name in _PARTS)):
            _check_owner(path)
    return folder


def _check_owner(path: Path) -> None:
    """Refuse another user's folder, since its owner could put code there for a job to run."""
    with contextlib.suppress(OSError):
        if {path.lstat().st_uid, path.stat().st_uid} - {0, os.geteuid()}:
            raise InputError(
                f"{path} belongs to another user. Set ORCH_STATE_DIR to a folder of your own."
            )


def spool_dir() -> Path:
    return state_dir() / "spool"
