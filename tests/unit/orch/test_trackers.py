"""Targets that cannot work. `make test-trackers` tries the trackers themselves."""

import sys

import pytest

import orch
from tests.support.processes import orch as run_orch


@pytest.mark.parametrize("target", ["", "tensorboard", "mlflow:", "MLflow"])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(orch.InputError, match="Attach to mlflow, wandb"):
        orch.attach(orch.Summary(), target)


def test_a_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)

    with pytest.raises(orch.InputError, match=r"orch-profiler\[wandb\]"):
        orch.attach(orch.Summary(), "wandb:abc")


def test_a_wrong_target_is_refused_before_a_job_is_looked_for():
    done = run_orch("profile", "--job", "no-such-job", "--attach", "tensorboard", status=2)

    assert "Attach to mlflow" in done.stderr
