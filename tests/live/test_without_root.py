"""orch as an ordinary user whom the kernel keeps out of the job, and a job in a user namespace."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from orch_workers.agent_link import AgentLink
from tests.support.live import LiveJob
from tests.support.processes import ORCH, wait_for
from tests.support.unprivileged import NOBODY, as_nobody

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="nobody-", dir="/tmp") as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


def environment(home):
    names = (
        "HOME",
        "XDG_STATE_HOME",
        "XDG_DATA_HOME",
        "XDG_CONFIG_HOME",
        "TORCHINDUCTOR_CACHE_DIR",
    )
    return dict.fromkeys(names, str(home))


def test_with_py_spy_refused_the_line_is_still_named(home):
    def orch(*args):
        ranks = [rank.pid for rank in psutil.Process(job.pid).children()]
        command = as_nobody([*ORCH, *args, "--json"], [], shut_out_of=ranks)
        done = subprocess.run(
            command, env=os.environ | environment(home), capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    options = {"env": environment(home), "wrapper": as_nobody([], [])}
    with LiveJob(home, "--slow-rank=1", **options) as job:
        summary = orch("profile", "--job", job.name)
        checks = {check["name"]: check for check in orch("doctor")["checks"]}
        job.assert_unharmed()

    finding = summary["findings"][0]
    assert (finding["cause"], finding["ranks"]) == ("data_loading", [1])
    assert re.fullmatch(r"train\.py:\d+ in decode", finding["location"])
    assert summary["session"]["status"] == "complete"
    assert any("its agent sampled the stacks" in warning for warning in summary["warnings"])
    assert checks["ptrace"]["status"] == "warning"


def test_a_tracer_is_let_in_only_for_as_long_as_its_link(tmp_path):
    def calls():
        return re.findall(r"PR_SET_PTRACER, (\d+)", (tmp_path / "calls").read_text())

    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=prctl", "-o", tmp_path / "calls"]
    with LiveJob(tmp_path, ranks=None, wrapper=strace) as job:
        with AgentLink(job.execute("result = os.getpid()")) as link:
            link.allow_tracer()
            assert wait_for(calls) == [str(os.getpid())]
        wait_for(lambda: calls() == [str(os.getpid()), "0"], "the right to be withdrawn")


def test_root_reaches_an_agent_in_a_user_namespace(home, client):
    # The job takes itself for root, whose usual folders for sockets are not its own.
    for root in ("/tmp", "/dev/shm"):
        Path(root, "orch-agent-0").mkdir(mode=0o700, exist_ok=True)
    wrapper = as_nobody(["unshare", "--user", "--map-root-user"], [])
    with LiveJob(home, ranks=None, env=environment(home), wrapper=wrapper) as job:
        session = client.profile(job.name, steps=3)

    assert session.status == "complete"
    assert len(session.summary.ranks[0].steps) == 3
    assert session.summary.operators
