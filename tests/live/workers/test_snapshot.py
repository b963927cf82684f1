"""Live gloo jobs that hang, as seen through py-spy, /proc and the agent."""

import signal
import time

import pytest

from orch_analysis.hang.diagnose import diagnose
from orch_analysis.schema.hang import HangCheck
from orch_workers.capture import snapshot
from orch_workers.discovery import find_ranks
from tests.support.hung import hung_job


def find(job):
    pids = {rank.pid for rank in job.ranks}
    return {process.rank: process for process in find_ranks("node") if process.pid in pids}


def watch_job(job, patience_s=1, ranks=None):
    """Take snapshots until the diagnosis is settled, as a hang session does."""
    ranks = ranks or find(job)
    watch = HangCheck(
        world_size=len(job.ranks), looks=[snapshot.take_snapshots(ranks)], patience_s=patience_s
    )
    deadline_s = time.monotonic() + (patience_s or 30)
    while True:
        time.sleep(1)
        is_last = time.monotonic() >= deadline_s
        watch.looks.append(snapshot.take_snapshots(ranks))
        if (diagnosis := diagnose(watch)).settled or is_last:
            return diagnosis.summary


def only_finding(summary):
    assert [(f.cause, f.ranks) for f in summary.findings] == [("hang", [1])], summary
    return summary.findings[0]


@pytest.fixture(scope="module", params=["hung", None], ids=["agent", "no agent"])
def job(request, tmp_path_factory):
    """Every test leaves it running."""
    with hung_job(tmp_path_factory.mktemp("job"), 2, request.param) as running:
        yield running


def test_a_healthy_job_has_no_finding(job):
    summary = watch_job(job, patience_s=None)
    assert summary.findings == []
    assert summary.warnings[0].startswith("No hang")


def test_slow_steps_are_no_hang(job):
    job.order("slow")
    summary = watch_job(job, patience_s=None)
    job.order("fast")
    assert summary.findings == []
    assert summary.warnings[0].startswith("No hang")


def test_a_blocked_call(job):
    with job.fault("block"):
        summary = watch_job(job)
    assert only_finding(summary).location.endswith(" in block")
    assert sorted(group.ranks for group in summary.stack_groups) == [[0], [1]]


def test_a_held_gil(job):
    ranks = find(job)
    with job.fault("gil"):
        finding = only_finding(watch_job(job, ranks=ranks))
    assert finding.location.endswith(" in hold_gil")
    assert "holding the GIL" in finding.evidence[0]


def test_a_stopped_rank_needs_no_patience(job):
    job.ranks[1].send_signal(signal.SIGSTOP)
    try:
        finding = only_finding(watch_job(job, patience_s=600))
    finally:
        job.ranks[1].send_signal(signal.SIGCONT)
    assert "stopped" in finding.evidence[0]


def test_the_agent_gives_stacks_where_py_spy_cannot(job, monkeypatch):
    monkeypatch.setattr(snapshot.pyspy, "executable", lambda: "/bin/false")
    with job.fault("block"):
        summary = watch_job(job)
    if find(job)[1].has_agent:
        assert only_finding(summary).location.endswith(" in block")
    else:
        assert summary.findings == []
        assert {rank.status for rank in summary.ranks} == {"failed"}


def test_a_skipped_collective_and_then_a_dead_rank(tmp_path):
    with hung_job(tmp_path, 2, "skips") as job:
        job.order("skip")
        finding = only_finding(watch_job(job))
        assert finding.title.startswith("Deadlock: rank 1 did not enter all_reduce")
        before = find(job)
        job.ranks[1].kill()
        job.ranks[1].wait()
        for ranks in before, find(job):
            summary = watch_job(job, ranks=ranks)
            only_finding(summary)
            assert [rank.status for rank in summary.ranks] == ["ok", "missing"]
