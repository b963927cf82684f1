"""A few of the fault benchmark's live jobs, with faults that a busy machine cannot hide."""

import pytest

from benchmarks.faults import history, scenario
from benchmarks.faults.history_score import HistoryResult
from benchmarks.faults.run import Runner
from benchmarks.faults.scenario import Fault, Scenario
from benchmarks.faults.score import Result
from orch_analysis.schema.findings import Finding


@pytest.fixture(scope="module")
def runner(client):
    with Runner(client) as shared:
        yield shared


@pytest.fixture
def result_of(runner, tmp_path):
    def profile(strategy, model, *faults):
        job = Scenario(
            label="test", seed=1, world_size=2, model=model, strategy=strategy, faults=list(faults)
        )
        runner.run(job, tmp_path / "run", measure=False)
        (result,) = Result.load(tmp_path / "run")
        # Whatever else this machine is running may really be contending for its cores.
        result.findings = [f for f in result.findings if f.cause != "cpu_contention"]
        return result

    return profile


@pytest.mark.slow
def test_two_faults_give_two_findings_with_their_lines(result_of):
    result = result_of(
        "ddp",
        "mlp",
        Fault(kind="data", ranks=[1], size=4),
        Fault(kind="backward", ranks=[0], size=2),
    )
    assert result.found == [("data_loading", [1]), ("backward", [0])]
    assert [f.location.split()[-1] for f in result.findings] == ["decode", "audit_gradient"]


@pytest.mark.slow
def test_garbage_collection_under_fsdp(result_of):
    result = result_of("fsdp", "cnn", Fault(kind="gc", ranks=[0], size=3, style="collect"))
    assert result.is_right and result.names_function


@pytest.mark.slow
def test_a_heavy_stage(result_of):
    assert result_of("sendrecv", "transformer", Fault(kind="stage", ranks=[1], size=3)).is_right


def test_a_healthy_job(result_of):
    assert result_of("ddp", "cnn").found == []


def test_a_full_run_covers_every_fault_model_and_strategy():
    jobs = scenario.faulty(0, 65)
    assert jobs == scenario.faulty(0, 65)
    assert {fault.kind for job in jobs for fault in job.faults} == set(scenario.TRUTH)
    assert len({job.model for job in jobs}) == len({job.world_size for job in jobs}) == 3
    assert len({job.strategy for job in jobs}) == 4


def test_the_history_set_covers_every_fault():
    jobs = history.faulty(0, 40)
    assert jobs == history.faulty(0, 40)
    assert {fault.kind for job in jobs for fault in job.faults} == set(history.TRUTH)
    assert {job.world_size for job in jobs} == {2, 3, 4}


@pytest.mark.parametrize(
    ("change", "mistakes"),
    [
        ({}, []),
        ({"since_step": 211}, ["step"]),
        ({"since_step": None}, ["step"]),
        ({"ranks": [0, 1], "location": None}, ["ranks", "function"]),
        ({"cause": "slowdown"}, ["cause"]),
    ],
)
def test_a_history_finding_must_be_right_in_every_part(change, mistakes):
    job = history.healthy(0, 1)[0]
    job.faults = [Fault(kind="forward", ranks=[1], size=0.5, since_step=200)]
    right = {"cause": "forward", "ranks": [1], "location": "a.py:1 in calibrate", "since_step": 190}

    result = HistoryResult("run", job, [Finding(cost_ms=20, **right | change)], None)

    assert (result.mistakes, result.is_right) == (mistakes, not mistakes)
