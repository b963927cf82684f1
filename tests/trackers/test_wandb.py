"""Results attached to runs of the real W&B client, offline."""

import pytest
import wandb

import orch
from tests.support.processes import orch as run_orch
from tests.support.results import STORED


def test_a_result_goes_to_the_active_run_and_leaves_its_step_alone(made, tmp_path):
    summary = made["summary"]
    with wandb.init(dir=tmp_path) as run:
        run.log({"loss": 1})
        orch.attach(summary, "wandb")

        assert (wandb.run, run.step) == (run, 1)
        assert run.summary["orch/profile/verdict"] == summary.findings[0].title
        assert run.summary["orch/profile/step_ms"] == summary.step_ms
    (page,) = tmp_path.glob("wandb/offline-run-*/files/media/html/**/*.html")
    assert "log_gradients" in page.read_text()


def test_the_flag_writes_to_the_run_that_it_names(made, tmp_path):
    run_orch("show", STORED, "--attach", "wandb:abc123", cwd=tmp_path)

    (folder,) = tmp_path.glob("wandb/offline-run-*-abc123")
    (page,) = folder.glob("files/media/html/**/*.html")
    assert page.read_bytes() == (STORED / "report.html").read_bytes()
    assert made["session"].verdict.encode() in (folder / "run-abc123.wandb").read_bytes()


def test_attaching_to_another_run_leaves_the_active_one_active(made, tmp_path):
    with wandb.init(dir=tmp_path) as run:
        orch.attach(made["comparison"], "wandb:other")

        assert wandb.run is run and "orch/comparison/gate" not in dict(run.summary)


def test_no_run_is_made_where_none_is_named(made):
    with pytest.raises(orch.InputError, match="WANDB_RUN_ID"):
        orch.attach(made["summary"], "wandb")
