"""Live jobs that look hung and are not, or that hang in a way that is easily misread."""

import contextlib

import pytest

from tests.support.live import LiveJob


@contextlib.contextmanager
def job_with(folder, mistake, ranks):
    with LiveJob(folder, mistake, script="mistakes.py", ranks=ranks) as job:
        yield job


def hang_of(client, job):
    """Asks until the job, which has yet to reach its mistake, is found to hang."""
    for _ in range(10):
        if findings := client.hang(job.name, patience_s=2).summary.findings:
            return findings[0]
    pytest.fail("no hang was found")


def facts(finding):
    return finding.cause, finding.ranks, (finding.location or "").rpartition(" ")[2]


def test_a_loop_whose_updates_are_all_skipped_is_no_hang(tmp_path, client):
    with job_with(tmp_path, "skipped_updates", 2) as job:
        job.wait_for_steps(150)
        answers = client.hang(job.name).summary, client.history(job.name)

    for answer in answers:
        assert facts(answer.findings[0]) == ("skipped_updates", [0, 1], "")
        assert answer.findings[0].since_step == pytest.approx(20, abs=1)


def test_a_stale_lock_before_the_first_step(tmp_path, client):
    with job_with(tmp_path, "stale_lock", 2) as job:
        finding = hang_of(client, job)

    assert facts(finding) == ("hang", [0, 1], "load_fused_ops")
    assert "lock file" in finding.advice


def test_validation_on_one_rank_through_ddp(tmp_path, client):
    with job_with(tmp_path, "validation_on_rank_0", 2) as job:
        assert facts(hang_of(client, job)) == ("hang", [0], "validate")


def test_a_worker_that_could_not_hand_its_batch_over(tmp_path, client):
    with job_with(tmp_path, "full_shm", None) as job:
        finding = hang_of(client, job)

    assert "/dev/shm has" in finding.evidence[0]
    assert "--shm-size" in finding.advice


def test_an_exception_that_clean_up_hides(tmp_path, client):
    with LiveJob(tmp_path, "raises_in_clean_up", 1, 30, script="fated.py") as job:
        finding = hang_of(client, job)

    assert facts(finding) == ("hang", [1], "raises")
    assert "KeyError: label" in finding.evidence[0]
