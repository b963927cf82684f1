"""Which of two related processes is a rank."""

import os
import subprocess
import sys

import pytest

from orch_workers.discovery.process import LOADER_WORKER, Process, loader_pids
from orch_workers.discovery.ranks import _not_a_rank
from tests.support.hosts import can_make_hosts
from tests.support.processes import wait_for
from tests.support.unprivileged import as_nobody


def process(script, **environment):
    found = Process(
        0, 0, 0, "python", ["python", script], environment, None, has_agent=False, network=0
    )
    found.has_torch, found.is_in_group = True, False
    return found


@pytest.mark.parametrize(
    "child",
    [process("train.py", ORCH_JOB="a"), process("train.py"), process("-c", SLURM_PROCID="0")],
)
def test_a_parent_that_has_imported_torch_does_not_hide_the_job_it_starts(child):
    assert _not_a_rank(process("sweep.py"), child) is not child


@pytest.mark.parametrize("script", ["-c", "train.py", "/env/site-packages/torch/worker.py"])
def test_a_jobs_own_helpers_are_not_ranks(script):
    child = process(script)

    assert _not_a_rank(process("train.py"), child) is child


def test_mpirun_inside_slurm_gives_the_rank():
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}

    assert process("train.py", PMI_RANK="11", PMI_SIZE="16", **slurm).place == (11, 16)


FORKS_UNDER_HIDEPID = """
import os, signal, sys
from orch_workers.discovery import find_ranks
from orch_workers.discovery.process import family_pids

reader, writer = os.pipe()
if (child := os.fork()) == 0:
    os.close(writer)
    os._exit(len(os.read(reader, 1)))
found = [rank.pid for rank in find_ranks("node")]
print(found == [os.getpid()], family_pids(os.getpid()) == [os.getpid(), child])
"""


@pytest.mark.skipif(not can_make_hosts(), reason="it needs root")
def test_a_forked_child_is_no_rank_where_other_users_processes_are_hidden(tmp_path):
    command = as_nobody([sys.executable, "-c", FORKS_UNDER_HIDEPID], [tmp_path])
    hidden = ["unshare", "--mount", "--pid", "--fork", "sh", "-c"]
    script = 'mount -t proc -o hidepid=1 proc /proc && "$@"; exit $?'

    done = subprocess.run(
        [*hidden, script, "_", *command],
        env=os.environ | {"RANK": "0"},
        capture_output=True,
        text=True,
    )

    assert done.stdout.split() == ["True", "True"], done.stderr


def test_loaders_that_come_and_go_are_followed_with_remembered_parents():
    name_itself = (
        f"import sys; open('/proc/self/comm', 'w').write({LOADER_WORKER!r}); sys.stdin.read()"
    )
    parents = {}
    for _ in range(2):
        with subprocess.Popen([sys.executable, "-c", name_itself], stdin=subprocess.PIPE) as loader:
            wait_for(lambda pid=loader.pid: pid in loader_pids(os.getpid(), parents), "the loader")

        assert loader.pid not in loader_pids(os.getpid(), parents)
        assert loader.pid not in parents


def test_a_process_that_has_ended_since_it_was_read_keeps_its_rendezvous():
    gone = process("train.py", MASTER_ADDR="localhost", MASTER_PORT="1")

    assert gone.rendezvous("node") == "node/0:1"
