"""Results attached to runs in a real MLflow, on SQLite."""

import json
from pathlib import Path

import mlflow
import pytest

import orch
from tests.support.processes import orch as run_orch
from tests.support.results import SLOW, STORED
from tests.support.service import LightJob


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    # This also sets the variable, for the commands that the tests run.
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("train", str(folder / "files")))
    return mlflow.MlflowClient()


@pytest.fixture
def run_id(tracker):
    """A run that another process would be logging to."""
    return tracker.create_run(tracker.get_experiment_by_name("train").experiment_id).info.run_id


def artifact(tracker, run_id, key):
    return Path(tracker.download_artifacts(run_id, f"orch/{key}")).read_bytes()


def test_every_result_goes_to_the_active_run(tracker, made):
    with mlflow.start_run() as active:
        for kind in ("summary", "history", "comparison", "memory"):
            orch.attach(made[kind], "mlflow")
        assert mlflow.active_run() is active

    run_id, summary = active.info.run_id, made["summary"]
    data = tracker.get_run(run_id).data
    assert data.tags["orch/profile/verdict"] == summary.findings[0].title
    assert data.tags["orch/history/location"] == "train.py:50 in upload"
    assert data.tags["orch/comparison/gate"] == made["comparison"].gate
    assert data.metrics["orch/profile/gpu_busy_pct"] == summary.gpu_busy_pct
    assert (
        json.loads(artifact(tracker, run_id, "profile/result.json"))["step_ms"] == summary.step_ms
    )
    assert b"<table>" in artifact(tracker, run_id, "memory/report.html")


def test_a_later_verdict_replaces_the_cause(tracker, run_id, made):
    for result in made["summary"], orch.Summary():
        orch.attach(result, f"mlflow:{run_id}")

    assert tracker.get_run(run_id).data.tags["orch/profile/cause"] == ""


def test_show_attaches_the_stored_report_and_leaves_the_run_running(tracker, run_id):
    run_orch("show", STORED, "--attach", "mlflow", env={"MLFLOW_RUN_ID": run_id})

    assert artifact(tracker, run_id, "profile/report.html") == (STORED / "report.html").read_bytes()
    assert tracker.get_run(run_id).info.status == "RUNNING"


def test_analyze_and_compare_attach_their_reports(tracker, run_id, tmp_path):
    flags = "--attach", f"mlflow:{run_id}"

    done = run_orch("analyze", SLOW, "--report", "kept.html", "--json", *flags)
    run_orch("compare", STORED, STORED, "--max-regression", "0%", *flags, status=5)

    assert json.loads(done.stdout)["findings"]
    assert artifact(tracker, run_id, "profile/report.html") == (tmp_path / "kept.html").read_bytes()
    assert b"<script" in artifact(tracker, run_id, "comparison/report.html")
    assert tracker.get_run(run_id).data.tags["orch/comparison/gate"] == "undecided"


def test_profile_attaches_a_live_jobs_session(tracker, run_id):
    with LightJob() as job, orch.Client() as client:
        job.seen_by(client)
        flags = "--samplers", "system", "--duration", "1s", "--attach", f"mlflow:{run_id}"
        run_orch("profile", "--job", job.name, *flags)

        assert tracker.get_run(run_id).data.tags["orch/profile/session"] == client.session().id


def test_a_missing_run_is_explained(tracker):
    assert "MLFLOW_RUN_ID" in run_orch("show", STORED, "--attach", "mlflow", status=2).stderr
    with pytest.raises(orch.OrchError, match=r"Cannot attach to the mlflow run: .*not found"):
        orch.attach(orch.Summary(), "mlflow:0123")
