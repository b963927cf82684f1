"""How the agent gets into a process, and stays out of it."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.processes import orch

REPORT = """
import importlib.util, sys, threading, torch, orch_agent
assert orch_agent._runtime.agent
print(importlib.util.find_spec("orch") is not None, sorted(t.name for t in threading.enumerate()))
"""


def test_without_orch_job_nothing_is_loaded():
    code = "import sys, torch; print(sorted(m for m in sys.modules if m.startswith('orch')))"

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    assert done.stdout.strip() == "['orch_agent', 'orch_agent._runtime']"


def test_orch_run_brings_the_agent_to_an_environment_with_no_orch(tmp_path):
    venv.create(tmp_path)
    [packages] = tmp_path.glob("lib/*/site-packages")
    for ours in Path(sysconfig.get_path("purelib")).iterdir():
        if "orch_profiler" not in ours.name and not ours.name.startswith("orch"):
            (packages / ours.name).symlink_to(ours)

    done = orch("run", "--job", "bare", "--", tmp_path / "bin" / "python", "-c", REPORT)

    assert done.stdout.strip() == "False ['MainThread']"


def test_a_broken_agent_leaves_the_job_alone():
    code = (
        "import orch_agent.link.protocol as p; p.TEMPORARY_ROOTS = (); "
        "import torch; print(torch.ones(1))"
    )

    done = orch("run", "--job", "broken", "--", sys.executable, "-c", code)

    assert done.stdout.strip() == "tensor([1.])"
    assert "the agent is off" in done.stderr
