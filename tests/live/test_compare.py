"""`orch compare` and `--against` on a live job, and the example that gates a change."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from tests.support.live import JOBS, EventfulJob
from tests.support.processes import free_port, orch, orch_json


@pytest.mark.slow
def test_a_change_in_one_run_by_sessions_and_by_stretches_of_its_history(tmp_path, client):
    with EventfulJob(tmp_path, env={"NCCL_ALGO": "Ring", "HF_TOKEN": "hf_secret"}) as job:
        job.wait_for_steps(150)
        base = client.profile(job.name, modules=True, flops=True, steps=30)
        step = job.begin("slow", 1)
        job.wait_for_steps(130)
        store = {"ORCH_STORE": str(Path(base.url).parents[2])}
        stretches = f"{job.name}@-{step}", f"{job.name}@{step + 5}-"
        by_history = orch_json("compare", *stretches, "--max-regression=20%", env=store, status=4)
        against = orch_json(
            "profile", "--job", job.name, "--modules", "--against", base.id, env=store
        )

    by_sessions = against["comparison"]
    for found in by_history, by_sessions:
        first = found["changes"][0]
        assert (found["result"], first["phase"], first["ranks"]) == ("regression", "forward", [1])
        assert first["location"].endswith(" in gate")
        assert first["delta_ms"] == approx(30, rel=0.35)
        assert not found["base"]["is_profiled"]
    assert "Net" in by_sessions["changes"][0]["module"]
    assert by_sessions["differences"] == []
    record = base.read("rank-00000/capture.json")
    assert (
        json.loads(record)["agent"]["setup"]["NCCL_ALGO"] == "Ring" and b"hf_secret" not in record
    )
    # The layer has 8 inputs and 8 outputs, and a batch 4 rows.
    assert {o.name: o.per_step for o in base.summary.flops.operators}[
        "aten::addmm"
    ] == 2 * 4 * 8 * 8
    assert "(Net)" in orch("show", base.id, "--modules", env=store).stdout


@pytest.mark.slow
def test_the_example_fails_a_slower_checkout(tmp_path):
    for side in ("base", "candidate"):
        shutil.copytree(JOBS, tmp_path / side)
    for rank in range(2):
        (tmp_path / "candidate" / f"slow-{rank}").touch()
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    gate = [sys.executable, JOBS.parents[1] / "examples/ci/gate.py", "base", "candidate"]

    done = subprocess.run(
        [*gate, sys.executable, *launch, "eventful.py", ".", "--slow-s=0.01"],
        cwd=tmp_path,
        env=os.environ | {"ORCH_STORE": str(tmp_path / "store")},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 4, done.stderr
    assert done.stdout.startswith("### Slower by") and "in gate" in done.stdout
    assert (tmp_path / "comparison.html").exists()
