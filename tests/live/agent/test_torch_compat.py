"""What the agent does under a torch in which a private name has moved."""

import re

import pytest

from orch_workers import checkup, discovery
from orch_workers.agent_link import AgentError, AgentLink
from tests.support import agents
from tests.support.live import LiveJob


def without(tmp_path, *names):
    return LiveJob(tmp_path, *names, script="moved_names.py", ranks=None)


def test_without_the_guard_against_two_profilers_there_is_no_trace(tmp_path):
    with without(tmp_path, "autograd.profiler.profile._prepare_trace") as job:
        progress, files, record = agents.capture(job.pid, steps=2, profilers=("torch", "cprofile"))
        ranks = discovery.find_ranks("node", job.pid)
        status, detail, _ = checkup._check_agents(ranks, tries_own_torch=False)
        job.assert_unharmed()

    assert (list(files), record.end_step - record.first_step) == (["cprofile"], 2)
    assert status == "failed"
    for text in (progress.failures["torch"], detail, job.log.read_text()):
        assert re.search(r"torch traces are off, because torch \S+ has no .*_prepare_trace", text)


def test_without_a_way_to_see_backward_nothing_is_hooked(tmp_path):
    with without(tmp_path, "_C._current_graph_task_id") as job, AgentLink(job.pid) as link:
        assert set(link.status().torch_problems) == {"automatic steps", "torch traces"}
        assert link.status().step == 0
        assert link.stacks()
        with pytest.raises(AgentError, match="automatic steps are off"):
            link.count_forwards()


def test_the_legacy_profiler_is_not_needed(tmp_path):
    with without(tmp_path, "_C._autograd._disable_profiler_legacy") as job:
        if job.execute("result = torch.__version__ < '2.5'"):
            pytest.skip("this torch has no other way to drop a trace")
        with agents.connect(job.pid) as link:
            agents.arm(link, steps=5000)
            agents.wait_for_state(link, "recording")
            assert not job.execute("""
                child = os.fork() or os._exit(torch.autograd._profiler_enabled())
                result = os.waitpid(child, 0)[1]
            """)
            link.end(30)
            assert "trace" in agents.finish(link)[1]
