"""Gives a job the agent, in an environment that has no orch."""

import hashlib
import os
import secrets
import shutil
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from orch.errors import OrchError
from orch_agent.link.protocol import LAUNCH_VARIABLE, RECORDED_VARIABLE
from orch_workers.host.paths import state_dir

_ENTRY_POINTS = "[torch.backends]\norch_agent = orch_agent:_autoload\n"


def job_environment(job: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(_cached_agent()), os.environ.get("PYTHONPATH")]))
    marks = {RECORDED_VARIABLE: "1", LAUNCH_VARIABLE: secrets.token_hex(8)}
    return os.environ | {"ORCH_JOB": job, "PYTHONPATH": path, **marks}


def copy_agent(folder: Path) -> None:
    """Copy the agent and its entry point into a folder to put on PYTHONPATH."""
    shutil.copytree(
        _source(),
        folder / "orch_agent",
        ignore=shutil.ignore_patterns("__pycache__"),
        dirs_exist_ok=True,
    )
    # Under the installed distribution's name, or torch would load both.
    release = version("orch-profiler")
    metadata = folder / f"orch_profiler-{release}.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: orch-profiler\nVersion: {release}\n"
    )
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)


def _cached_agent() -> Path:
    """Return a copy of the agent, named by its content so that an upgrade leaves it unchanged."""
    sources = b"".join(path.read_bytes() for path in sorted(_source().rglob("*.py")))
    folder = state_dir() / "agents" / hashlib.sha256(sources).hexdigest()[:12]
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Several nodes may do this at once in a shared home.
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                copy_agent(Path(scratch) / "agent")
                (Path(scratch) / "agent").rename(folder)
    except OSError as error:
        if not folder.exists():
            raise OrchError(
                f"Cannot write to {folder.parent}: {error.strerror}. "
                "Set ORCH_STATE_DIR to a folder that can be written."
            ) from error
    return folder


def _source() -> Path:
    spec = find_spec("orch_agent")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent
