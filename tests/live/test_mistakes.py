"""What one default profile says of live jobs with ordinary mistakes."""

import os
import sys

import pytest
from pytest import approx

from tests.support.live import LiveJob
from tests.support.processes import orch, orch_json


def job_with(folder, mistake, ranks):
    return LiveJob(folder, mistake, script="mistakes.py", ranks=ranks)


def facts(finding):
    return finding.cause, finding.ranks, (finding.location or "").rpartition(" ")[2]


@pytest.mark.slow
def test_a_gans_penalty_is_the_same_in_the_profile_and_in_the_history(tmp_path, client):
    with job_with(tmp_path, "lazy_penalty", 2) as job:
        job.wait_for_steps(40)
        history = client.history(job.name)
        summary = client.profile(job.name).summary

    for found in history.findings[0], summary.findings[0]:
        assert (*facts(found), found.every_steps) == ("python", [0, 1], "regularise", 4)
        assert found.cost_ms == approx(104, rel=0.15)
    assert [f for f in summary.findings[1:] if f.location and "regularise" in f.location] == []


@pytest.mark.slow
def test_gradients_that_are_reduced_after_each_micro_batch(tmp_path, client):
    with job_with(tmp_path, "reduces_each_micro_batch", 2) as job:
        findings = client.profile(job.name).summary.findings

    [found] = [finding for finding in findings if "no_sync" in finding.advice]
    assert facts(found) == ("communication", [0, 1], "one_micro_batch")
    assert "4 all-reduces, 3 are" in found.evidence[0]


@pytest.mark.slow
def test_anomaly_mode_that_was_left_on(tmp_path, client):
    with job_with(tmp_path, "anomaly_mode", 1) as job:
        job.wait_for_steps(30)
        summary = client.profile(job.name).summary

    found = summary.findings[0]
    assert (found.cause, "anomaly" in found.advice) == ("debug_setting", True)
    assert found.cost_ms > summary.unprofiled_step_ms / 4


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes a core to leave idle")
@pytest.mark.slow
def test_workers_that_are_pinned_to_one_core(tmp_path, client):
    with job_with(tmp_path, "one_core", 1) as job:
        findings = client.profile(job.name).summary.findings

    [found] = [finding for finding in findings if finding.cause == "data_loading"]
    assert facts(found) == ("data_loading", [0], "crop")
    assert "Widen the CPU affinity" in found.advice and "num_workers" not in found.advice


@pytest.mark.slow
def test_a_thread_that_holds_the_interpreter_lock_is_named(tmp_path, client):
    with job_with(tmp_path, "busy_thread", 2) as job:
        found = client.profile(job.name).summary.findings[0]

    assert (found.cause, found.ranks) == ("cpu_contention", [1])
    assert any("thread counter" in sentence for sentence in found.evidence)


def test_importing_the_compiler_is_no_compilation(tmp_path):
    script, store = tmp_path / "short.py", ("--store", str(tmp_path / "store"))
    script.write_text(
        "import time, torch\n"
        "weights = torch.ones(4, requires_grad=True)\n"
        "optimizer = torch.optim.Adam([weights])\n"
        "for _ in range(20):\n"
        "    (weights * weights).sum().backward(), optimizer.step(), time.sleep(0.02)\n"
    )

    orch("run", "--job", "short", "--profile", *store, "--", sys.executable, str(script))

    summary = orch_json("show", "latest", *store)
    assert summary["python_functions"]
    assert "compilation" not in [finding["cause"] for finding in summary["findings"]]


@pytest.mark.slow
def test_stalls_among_steps_of_50_us(tmp_path, client):
    with job_with(tmp_path, "quick_steps", None) as job:
        history = client.history(job.name)

    assert [mark.ms for mark in history.marks if mark.ms > 1000] == approx([1200] * 5, rel=0.1)
    assert facts(history.findings[0]) == ("python", [0], "rest")
    assert history.lost_pct == approx(45, abs=10)
