"""gloo operations that end after their step has. In these jobs, touching freed memory is fatal."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from orch_agent.link.protocol import CapturePlan
from tests.support import agents
from tests.support.captures import named, per_step, take, trace_events
from tests.support.live import LiveJob


@pytest.mark.slow
def test_a_receive_that_never_ends_does_not_keep_a_profiler_on(tmp_path, client):
    with LiveJob(tmp_path, "--variant", "late-forever") as job:
        assert client.profile(job.name, steps=12, samplers="torch").status == "complete"
        job.assert_unharmed()


@pytest.mark.parametrize(
    ("variant", "operation"),
    [
        ("late-reduce", "gloo:all_reduce"),
        pytest.param("late-receive", "gloo:recv", marks=pytest.mark.slow),
    ],
)
def test_an_operation_left_in_flight_between_steps(tmp_path, client, poisoned, variant, operation):
    with LiveJob(tmp_path, "--variant", variant, env=poisoned) as job:
        for _ in range(2):
            session = client.profile(job.name, steps=4, samplers="torch")

            job.assert_unharmed()
            assert session.status == "complete"
            events = trace_events(session.read("rank-00000/rank-0.pt.trace.json.gz"))
            assert per_step(events, "aten::linear") == [2] * 4
            assert named(events, operation)


@pytest.mark.slow
def test_gloo_threads_that_lose_their_cores_to_the_ranks(tmp_path, poisoned):
    def capture_often(rank):
        for _ in range(25):
            captured = take(rank.pid, tmp_path / str(rank.pid), steps=1)
        return per_step(captured.events, "aten::linear")

    with LiveJob(tmp_path, "--delay-s", 0, ranks=4, env=poisoned) as job:
        with ThreadPoolExecutor(4) as pool:
            ranks = psutil.Process(job.pid).children()
            assert list(pool.map(capture_often, ranks)) == [[2]] * 4
        job.assert_unharmed()


@pytest.fixture(scope="module")
def far(tmp_path_factory, poisoned):
    """Rank 0 nearly always has a collective and a receive in flight, each for 20 steps."""
    with LiveJob(tmp_path_factory.mktemp("far"), "--variant", "late-far", env=poisoned) as job:
        yield job
        job.wait_for_steps(24)
        job.assert_unharmed()


def arm_at(link, place, **plan):
    """Open the window when the job is `place` steps into its cycle of 24."""
    link.arm(CapturePlan(first_step=(link.status().step // 24 + 2) * 24 + place, **plan))


def test_a_collective_that_outlasts_the_wait_costs_the_trace_and_not_the_job(far):
    with agents.connect(agents.rank_pids(far)[0]) as link:
        arm_at(link, 0, steps=2)
        progress, files, _ = agents.finish(link)

    assert "a gloo operation was still in flight" in progress.failures["torch"]
    assert files == {}
    far.wait_for_steps(24)


def test_a_collective_from_before_the_trace_does_not_cost_it(far):
    with agents.connect(agents.rank_pids(far)[0]) as link:
        arm_at(link, 6, steps=2)
        progress, files, _ = agents.finish(link)

    assert progress.failures == {}
    assert agents.event_names(files["trace"]).count("aten::linear") == 4


def test_the_jobs_own_profiler_may_start_with_a_collective_in_flight(far):
    far.execute("""
        def each_step():
            if torch.autograd._profiler_enabled() and len(trainer.unanswered) % 24 == 3:
                trainer.scope["each_step"] = lambda: None
                (trainer.out / "profile-0").touch()
    """)
    with agents.connect(agents.rank_pids(far)[0]) as link:
        arm_at(link, 0, steps=20)
        _, _, record = agents.finish(link)

    assert record.ended_early == "the job started its own profiler"
    far.wait_for_steps(24)
    assert "aten::addmm" in agents.event_names((far.out / "own-0.json").read_text())


def test_functional_receives_may_be_left_in_flight(far):
    if not far.execute("result = hasattr(torch.ops._c10d_functional, 'irecv')"):
        pytest.skip("this torch has no functional sends")
    for rank in far.ranks:
        far.execute("calls, name = torch.ops._c10d_functional, dist.group.WORLD.group_name", rank)
    with agents.connect(agents.rank_pids(far)[0]) as link:
        far.execute("""
            def each_step():
                if torch.autograd._profiler_enabled() and "pending" not in trainer.scope:
                    trainer.scope["pending"] = calls.irecv(torch.zeros(1), 1, 7, name)
        """)
        arm_at(link, 6, steps=2)
        assert "trace" in agents.finish(link)[1]

    far.execute("sent = calls.isend(torch.ones(1), 0, 7, name)", 1)
    assert far.execute("result = calls.wait_tensor(pending).item()") == 1
