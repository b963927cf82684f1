"""The released orch, as the baseline that a benchmark runs beside this one."""

import compileall
import os
import subprocess
from pathlib import Path

RELEASE = "ac2584b"
ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("agent", "analysis", "storage", "workers", "orchestrator")


def released_env(release: str = RELEASE) -> dict[str, str]:
    """Return an environment in which `python -m orch` is the release, on the same libraries."""
    home = ROOT / ".tools" / release
    if not home.exists():
        tree = subprocess.check_output(["git", "archive", release, *PACKAGES], cwd=ROOT)
        home.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", home], input=tree, check=True)
        compileall.compile_dir(home, quiet=1)
    return os.environ | {"PYTHONPATH": ":".join(str(home / package) for package in PACKAGES)}
