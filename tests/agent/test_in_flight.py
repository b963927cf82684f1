"""gloo operations that end after their step has. In these jobs, touching freed memory is fatal."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.captures import named, per_step, take, trace_events
from tests.support.live import LiveJob

SOURCE = Path(__file__).parents[1] / "support" / "poison_free.c"


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    library = tmp_path_factory.mktemp("poison") / "poison.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, SOURCE], check=True)
    return {"LD_PRELOAD": str(library)}


def test_an_operation_that_never_ends_does_not_keep_a_profiler_on(tmp_path, client):
    with LiveJob(tmp_path, "--variant", "late-forever") as job:
        assert client.profile(job.name, steps=12, samplers="torch").status == "complete"
        job.assert_unharmed()


@pytest.mark.parametrize(
    ("variant", "operation"), [("late-reduce", "gloo:all_reduce"), ("late-receive", "gloo:recv")]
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


def test_gloo_threads_that_lose_their_cores_to_the_ranks(tmp_path, poisoned):
    def capture_often(rank):
        for _ in range(25):
            captured = take(rank.pid, tmp_path / str(rank.pid), steps=1)
        return per_step(captured.events, "aten::linear")

    with LiveJob(tmp_path, "--delay-s", 0, ranks=4, env=poisoned) as job:
        with ThreadPoolExecutor(4) as pool:
            ranks = psutil.Process(job.process.pid).children()
            assert list(pool.map(capture_often, ranks)) == [[2]] * 4
        job.assert_unharmed()
