"""Jobs that leave gloo operations in flight between steps. Touching freed memory is fatal."""

import subprocess
from pathlib import Path

import pytest

from tests.support.captures import named, per_step, trace_events
from tests.support.live import LiveJob

POISON = Path(__file__).parents[1] / "support" / "poison_free.c"


@pytest.mark.parametrize(
    ("variant", "operation"), [("late-reduce", "gloo:all_reduce"), ("late-receive", "gloo:recv")]
)
def test_a_trace_outlives_the_operations_that_began_under_it(tmp_path, client, variant, operation):
    library = tmp_path / "poison.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, POISON], check=True)
    with LiveJob(tmp_path, "--variant", variant, env={"LD_PRELOAD": str(library)}) as job:
        for _ in range(2):
            session = client.profile(job.name, steps=4, samplers="torch")
            job.assert_unharmed()
            events = trace_events(session.read("rank-00000/rank-0.pt.trace.json.gz"))
            assert per_step(events, "aten::linear") == [2] * 4
            assert named(events, operation)
            assert session.status == "complete"
