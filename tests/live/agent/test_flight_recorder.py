"""When the flight recorder is dumped, and which recorders."""

import pytest

from orch_workers.agent_link import AgentLink
from orch_workers.capture import snapshot
from orch_workers.discovery import find_ranks
from tests.support.live import LiveJob
from tests.support.processes import wait_for

RECORDER = '''
    import pickle
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dumped = []
    def dump(collectives, stacks, backend="gloo"):
        """_dump_fr_trace(includeCollectives, includeStackTraces, backend: str = 'gloo')"""
        dumped.append(backend)
        return pickle.dumps({"entries": []})
    torch._C._distributed_c10d._dump_fr_trace = dump
'''


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("recorder"), ranks=None) as job:
        job.execute(RECORDER)
        yield job


@pytest.fixture
def job(running):
    running.execute("dumped.clear()")
    return running


def dumped_by_a_snapshot(job, waiting):
    """Hold one step for 1.5 s, take the snapshot of `orch hang`, and return what was dumped."""
    job.execute(f"""
        (trainer.out / "hold").touch()
        def each_step():
            while (trainer.out / "hold").exists():
                {waiting}
    """)
    with AgentLink(job.pid) as link:
        wait_for(lambda: link.status().since_step_s > 1.5, "a long step")
    snapshot.take_snapshots({0: find_ranks("node", job.pid)[0]})
    (job.out / "hold").unlink()
    return job.execute("result = dumped")


def test_an_overdue_rank_gives_nccl2s_recorder_too(job):
    assert dumped_by_a_snapshot(job, "time.sleep(0.01)") == ["gloo", "nccl2"]


def test_a_rank_whose_collectives_are_running_gives_none(job):
    assert dumped_by_a_snapshot(job, "dist.barrier(), time.sleep(0.01)") == []


def test_nor_does_a_rank_whose_steps_are_always_long(job):
    job.execute("""
        from orch_agent._runtime import agent
        agent.probes.boundaries.clear()
        each_step = lambda: time.sleep(2)
    """)
    job.wait_for_steps(2)

    assert dumped_by_a_snapshot(job, "time.sleep(0.01)") == []
