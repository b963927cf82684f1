"""Budgets hold in the middle of a step, and a step that makes no events costs none."""

import gzip

import pytest

from orch_analysis.read.trace import read_trace
from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.schema.records import STEP_CUT
from tests.support import agents
from tests.support.live import LiveJob

MAX_EVENTS = 60_000
# It calls no module and opens no range, so no hook of the agent's runs in it.
OPERATORS = """
    def operators(most):
        '''Returns how many ran under a profiler. Each is 5 events.'''
        total, count = torch.ones(1), 0
        while count < most and torch.autograd._profiler_enabled():
            total, count = total + 1, count + 1
        return count
    traced = []
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("budgets"), "--compile", ranks=None) as job:
        job.wait_for_steps(16)
        compiled = job.state()[1]
        job.execute(OPERATORS)
        yield job
        job.assert_unharmed()
        assert job.state()[1] == compiled > 0


@pytest.fixture
def job(running):
    yield running
    running.execute("each_step, traced = lambda: None, []")


def in_third_step_of_window(job, action):
    job.execute(f"""
        def each_step():
            traced.extend([0] * torch.autograd._profiler_enabled())
            if len(traced) == 1 + 3:
                {action}
    """)


def steps_in(trace, folder):
    (folder / "rank-0.json.gz").write_bytes(gzip.compress(trace, 1))
    steps = reduce_trace(read_trace(folder / "rank-0.json.gz"), 0).steps
    return steps.numbers if steps else []


def test_an_evaluation_in_a_compiled_job_is_not_traced_whole(job, tmp_path):
    in_third_step_of_window(job, "operators(10**6)")

    _, files, record = agents.capture(job.pid, steps=10, max_events=MAX_EVENTS)

    assert record.ended_early.startswith(STEP_CUT) and "--max-events" in record.ended_early
    assert len(agents.event_names(files["trace"])) < 2 * MAX_EVENTS
    assert steps_in(files["trace"], tmp_path) == [record.first_step, record.first_step + 1]
    assert record.end_step == record.first_step + 2


def test_a_step_over_the_budget_gets_a_trace_of_its_start(job, tmp_path):
    job.execute("""
        def each_step():
            traced.append(operators(10**6))
            time.sleep(0.001)
            for _ in range(50_000 - traced[-1]):
                torch.ones(1) + 1
    """)

    progress, files, record = agents.capture(job.pid, steps=3, max_events=MAX_EVENTS)

    trial, window = filter(None, job.execute("result = traced"))
    assert progress.failures == {}
    assert 5 * trial < 1.5 * MAX_EVENTS
    assert 0 < 5 * window <= len(agents.event_names(files["trace"])) < MAX_EVENTS
    assert "only its start was traced" in record.ended_early
    assert record.end_step == record.first_step + 1
    assert steps_in(files["trace"], tmp_path) == []


@pytest.mark.parametrize(
    "stall",
    [
        "time.sleep(1)",
        "[0 for _ in iter(lambda end=time.time() + 1: time.time() < end, False) if 0]",
        "sum(range(10**8))",
    ],
    ids=["asleep", "in Python", "holding the GIL"],
)
def test_a_long_step_with_few_events_is_kept(job, tmp_path, stall):
    in_third_step_of_window(job, stall)

    _, files, record = agents.capture(job.pid, steps=4, max_events=MAX_EVENTS)

    assert record.ended_early is None
    assert len(steps_in(files["trace"], tmp_path)) == 4


def test_a_loop_off_the_main_thread_is_cut_at_its_next_batch(tmp_path):
    with LiveJob(tmp_path, "--compile", "--on-thread", ranks=None) as job:
        job.execute("""
            traced = []
            def evaluate():
                for batch in DataLoader(range(10**6)):
                    if not torch.autograd._profiler_enabled():
                        break
        """)
        in_third_step_of_window(job, "evaluate()")

        _, files, record = agents.capture(job.pid, steps=10, max_events=MAX_EVENTS)

        assert "--max-events" in record.ended_early
        assert len(agents.event_names(files["trace"])) < 1.5 * MAX_EVENTS
