"""Processes that retitle themselves, as vLLM's and SGLang's workers do."""

import os
import subprocess
import sys

import pytest

from orch.sessions.runs import group_runs
from orch_workers.discovery import find_ranks
from tests.support.processes import end_tree, wait_for

SERVER = """
import multiprocessing, sys, time

def work(title):
    import setproctitle
    setproctitle.setproctitle(title)
    time.sleep(600)

if __name__ == "__main__":
    for title in sys.argv[1:]:
        multiprocessing.get_context("spawn").Process(target=work, args=(title,)).start()
"""


@pytest.mark.parametrize(
    ("titles", "roles"),
    [
        ("VLLM::EngineCore VLLM::Worker_TP0 VLLM::Worker_TP1", {"EngineCore": 1, "Worker": 2}),
        ("sglang::scheduler_DP0_TP0 sglang::detokenizer", {"scheduler": 1, "detokenizer": 1}),
    ],
)
@pytest.mark.parametrize("name", ["", "chat"])
def test_a_server_and_its_workers_are_one_job_with_no_agent(tmp_path, titles, roles, name):
    (tmp_path / "api.py").write_text(SERVER)
    command = [sys.executable, tmp_path / "api.py", *titles.split()]
    server = subprocess.Popen(command, env=os.environ | {"ORCH_JOB": name})

    def found():
        ranks = find_ranks("node", below=server.pid)
        return sum(bool(one.role) for one in ranks) > len(titles.split()) and group_runs(ranks)

    try:
        (run,) = wait_for(found, "the workers' titles", 30)
    finally:
        end_tree(server)

    assert run.names[0] == (name or "api")
    assert {role.name: len(role.ranks) for role in run.roles} == roles | {"server": 1}
    assert run.serves
