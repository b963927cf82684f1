"""Steps stay aligned, and the job unharmed, whatever its optimizer does."""

import gzip
import json
import re

import pytest

from tests.support.live import LiveJob


def count(session, rank, name):
    trace = session.read(f"rank-{rank:05d}/rank-{rank}.pt.trace.json.gz")
    return len(re.findall(f'"name": "{name}"', gzip.decompress(trace).decode()))


@pytest.mark.parametrize(
    ("variant", "ranks"), [("zero", 2), ("in-backward", 2), ("subclass", None)]
)
def test_one_step_is_one_iteration(tmp_path, client, variant, ranks):
    with LiveJob(tmp_path, f"--variant={variant}", ranks=ranks) as job:
        session = client.profile(job.name, steps=6)
        job.assert_unharmed()

    assert session.status == "complete"
    for rank in session.summary.ranks:
        assert rank.steps == session.summary.ranks[0].steps
        assert len(rank.steps) == count(session, rank.rank, "aten::mse_loss") == 6


def test_steps_stay_aligned_when_one_ranks_grad_scaler_skips(tmp_path, client):
    with LiveJob(tmp_path, "--variant=scaler") as job:
        for _ in range(2):
            job.trigger("overflow", 1)
        job.wait_for_steps(2)
        after_skips = client.profile(job.name, steps=5)

        with client.start(job.name) as across_a_skip:
            job.wait_for_steps(4)
            job.trigger("overflow", 0)
            job.wait_for_steps(6)

    first, second = after_skips.summary.ranks
    assert first.steps == second.steps
    assert len(first.steps) == 5
    assert sequences(after_skips, 0, first.steps) == sequences(after_skips, 1, first.steps)

    first, second = across_a_skip.summary.ranks
    assert first.steps == second.steps
    assert first.steps == list(range(first.steps[0], first.steps[-1] + 1))


def sequences(session, rank, steps):
    record = json.loads(session.read(f"rank-{rank:05d}/capture.json"))
    return [b["sequences"] for b in record["agent"]["boundaries"] if b["step"] in steps]
