"""Live jobs with several roles, and servers."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from orch_analysis.schema.roles import IDLE
from tests.support.processes import ORCH, end_tree, wait_for
from tests.support.roles import rl_job, server

CASES = Path(__file__).parents[3] / "shared" / "data" / "cases"
slow = pytest.mark.slow


def facts(finding):
    return finding.cause, finding.role, finding.ranks, finding.location.rpartition(" ")[2]


def own_findings(summary):
    """A test machine's cores are shared, and a wait for one is no fault of the job's."""
    return [one for one in summary.findings if one.cause != "cpu_contention"]


def listed(client, name):
    return [job for job in client.jobs() if job.name == name]


@pytest.mark.parametrize(
    ("link", "shape", "start", "ranks", "words"),
    [
        ("socket", "one", "fork", [3], "rank 3 is slow"),
        pytest.param("group", "all", "fork", [2, 3, 4], "equally slow", marks=slow),
        pytest.param("queue", "turns", "spawn", [2, 3, 4], "long tail", marks=slow),
        pytest.param("pipe", "one", "spawn", [3], "rank 3 is slow", marks=slow),
    ],
)
def test_a_wait_is_followed_to_the_role_that_ends_it(
    tmp_path, client, link, shape, start, ranks, words
):
    with rl_job(tmp_path, link, shape, start) as job:
        (found,) = listed(client, job.name)
        # As on a node with cores to spare. Here the default would miss rests of 60 ms.
        session = client.profile(job.name, rate_hz=100)
        history = client.history(job.name)
        (tmp_path / "hang").touch()
        hang = wait_for(lambda: client.hang(job.name, patience_s=2).summary.findings, "the hang")

    assert [(one.name, one.ranks) for one in found.roles] == [
        ("trainer", [0, 1]),
        ("sample", [2, 3, 4]),
    ]
    summary, first = session.summary, own_findings(session.summary)[0]
    assert session.status == "complete"
    assert facts(first) == ("role_wait", "sample", ranks, "next_token")
    assert words in first.title
    # A batch is 0.7 s of sampling and 60 ms of updates. The other samplers take 0.1 s.
    assert summary.step_ms == pytest.approx(800, rel=0.25)
    assert first.cost_ms == pytest.approx(720, rel=0.25)
    assert summary.step_ms - first.predicted_step_ms == pytest.approx(650, rel=0.25)
    assert summary.roles[0].busy_pct < 25
    assert b"When sample worked" in session.read("report.html")
    assert {(one.cause, one.role) for one in own_findings(history)} <= {("role_wait", "sample")}
    assert facts(hang[0]) == ("hang", "sample", [3], "call_tool")


@slow
def test_a_slow_trainer_is_not_put_down_to_the_samplers(tmp_path, client):
    with rl_job(tmp_path, shape="learner") as job:
        first = own_findings(client.profile(job.name).summary)[0]

    assert facts(first) == ("python", "trainer", [0, 1], "score")


@slow
def test_two_launches_under_one_name_stay_apart(tmp_path, client):
    name = {"run": ["--job", "twin"]}
    with rl_job(tmp_path / "a", **name), rl_job(tmp_path / "b", **name):
        assert [job.ranks for job in listed(client, "twin")] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    "options", [["steps"], pytest.param([], marks=slow), pytest.param(["flooded"], marks=slow)]
)
def test_a_server_is_judged_by_its_busy_time(tmp_path, client, options):
    with server(tmp_path, "slow", *options) as job:
        summary = client.profile(job.name).summary
        (tmp_path / "idle").touch()
        idle = "No hang: the job is waiting for work."
        wait_for(lambda: idle in client.hang(job.name, patience_s=2).summary.warnings, "idling")
        (tmp_path / "idle").unlink()
        job.wait_for_steps(6)
        history, (running,) = client.history(job.name), listed(client, job.name)
        (tmp_path / "hang").touch()
        hang = wait_for(lambda: client.hang(job.name, patience_s=2).summary.findings, "the hang")

    assert facts(own_findings(summary)[0]) == ("python", None, [0], "render")
    assert own_findings(summary)[0].cost_ms / summary.step_ms == pytest.approx(0.7, abs=0.2)
    assert "decode" in [phase.name for phase in summary.roles[0].phases]
    assert own_findings(history) == []
    assert running.lost_pct is None and (running.step_ms or 0) < 500
    assert facts(hang[0]) == ("hang", None, [0], "render")


def test_a_loop_that_spins_between_requests_is_idle_then(tmp_path, client):
    with server(tmp_path, "slow", "spins") as job:
        busy = client.profile(job.name).summary
        (tmp_path / "idle").touch()
        wait_for(lambda: IDLE in client.profile(job.name, duration_s=2).summary.warnings, "idling")

    assert facts(own_findings(busy)[0]) == ("python", None, [0], "render")
    assert busy.roles[0].busy_pct < 70


@slow
def test_a_healthy_server_has_no_line_to_blame(tmp_path, client):
    with server(tmp_path) as job:
        summary = client.profile(job.name).summary

    assert own_findings(summary) == []


@contextlib.contextmanager
def case(client, name, *words):
    if not CASES.exists():
        pytest.skip("the shared cases are not here")
    command = [*ORCH, "run", "--job", name, "--", sys.executable, CASES / words[0], *words[1:]]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        yield lambda condition: wait_for(
            lambda: any(map(condition, listed(client, name))), "the job", 90
        )
    finally:
        end_tree(process)


@slow
@pytest.mark.parametrize("every", ["0", "4"])
@pytest.mark.parametrize("flags", [[], ["--one-world"]])
def test_the_shared_long_tail(client, monkeypatch, flags, every):
    monkeypatch.setenv("TAIL_EVERY", every)
    with case(client, "tail", "rl_long_tail.py", *flags) as until:
        until(lambda job: (job.step or 0) > 36)
        findings = own_findings(client.profile("tail").summary)

    assert facts(findings[0]) == ("role_wait", "rollout_worker", [3], "decode_one_token")
    assert ("long tail" in findings[0].title) == (every != "0")
    assert {one.role for one in findings} == {"rollout_worker"}


@slow
@pytest.mark.parametrize("traffic", [{}, {"BURST": "1000", "GAP": "0.05"}])
@pytest.mark.parametrize("flags", [[], ["--step"]])
def test_the_shared_server(client, monkeypatch, flags, traffic):
    for name, value in traffic.items():
        monkeypatch.setenv(name, value)
    with case(client, "server", "serve_slow_detokenize.py", *flags) as until:
        until(lambda job: job.roles and (job.step or 0) >= 15 * len(flags))
        summary = client.profile("server").summary

    assert facts(own_findings(summary)[0]) == ("python", None, [0], "detokenize")
    assert own_findings(summary)[0].cost_ms / summary.step_ms == pytest.approx(0.7, abs=0.15)
