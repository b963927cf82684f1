"""Ranks that plain `srun` starts, which have only Slurm's variables, and the example scripts."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

import orch
from orch_storage.manifest import NodeOutcome
from orch_workers.worker import Worker
from tests.support.processes import end_tree, wait_for
from tests.unit.workers.capture.test_spool import spool_with_a_file

EXAMPLES = Path(__file__).parents[3] / "examples/slurm"
# Each runs its command on this machine. What a container would mount at /orch is left in MOUNTED.
STAND_INS = {
    "scontrol": "echo node1",
    "srun": """
        while [[ $1 == --* ]]; do
            case $1 in
                --overlap | *=*) shift ;;
                --container-mounts) export MOUNTED=${2%:/orch:ro}; shift 2 ;;
                *) shift 2 ;;
            esac
        done
        exec "$@"
    """,
    "apptainer": 'export MOUNTED=${4%:/orch:ro}; shift 5; exec "$@"',
    "orch": f'[[ $1 == up || $1 == down ]] || exec {sys.executable} -m orch "$@"',
}


@pytest.fixture
def srun():
    """Starts one step's tasks, with the variables that Slurm 22.05 gives them."""
    job_id, tasks = str(secrets.randbelow(10**7)), []

    def start(step, size):
        for rank in range(size):
            variables = {
                "SLURM_JOB_ID": job_id,
                "SLURM_JOB_NAME": f"name-{job_id}",
                "SLURM_STEP_ID": str(step),
                "SLURM_NTASKS": str(size),
                "SLURM_PROCID": str(rank),
                "SLURM_LOCALID": str(rank),
            }
            command = [sys.executable, "-m", "json.tool"]
            tasks.append(
                subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE)
            )
        return job_id

    yield start
    for task in tasks:
        end_tree(task)


def runs_of(job_id, ranks):
    def found():
        runs = [job for job in orch.Client().jobs() if job_id in job.aliases]
        return runs if sum(len(run.ranks) for run in runs) == ranks else None

    return wait_for(found, "the tasks")


def test_tasks_are_the_ranks_of_a_job_with_slurms_name_and_id(srun):
    job_id = srun(step=0, size=3)

    [run] = runs_of(job_id, ranks=3)

    assert (run.ranks, run.world_size) == ([0, 1, 2], 3)
    assert run.aliases == [f"name-{job_id}", job_id]


def test_two_steps_of_one_job_are_never_mixed(srun):
    srun(step=0, size=2)
    job_id = srun(step=1, size=2)

    assert [run.ranks for run in runs_of(job_id, ranks=4)] == [[0, 1], [0, 1]]


@pytest.fixture
def sbatch(tmp_path):
    """Runs an example with stand-ins for Slurm and for `orch up`, and returns the process."""

    def run(script, *arguments, **stand_ins):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, text in (STAND_INS | stand_ins).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        variables = {
            "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": "/own",
            "SLURM_SUBMIT_DIR": str(tmp_path),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NAME": "my train",
            "SLURM_JOB_NODELIST": "node1",
            "SLURM_JOB_NUM_NODES": "1",
            "SLURMD_NODENAME": "node1",
        }
        command = ["bash", EXAMPLES / script, *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


def test_the_state_folder_is_private_new_for_each_job_and_removed(sbatch):
    training = ("sh", "-c", 'stat --format "%a %n" "$ORCH_STATE_DIR"; exit 3')

    jobs = [sbatch("with-orch.sbatch", *training) for _ in range(2)]

    assert [job.returncode for job in jobs] == [3, 3], jobs
    modes, folders = zip(*(job.stdout.split() for job in jobs), strict=True)
    assert modes == ("700", "700")
    assert folders[0] != folders[1]
    assert not any(Path(folder).exists() for folder in folders)


def test_a_recording_that_the_store_did_not_take_outlives_the_job(sbatch, tmp_path):
    spool = spool_with_a_file(tmp_path)
    spool.seal(NodeOutcome(node="n", ranks=[], artifacts=spool.artifacts()))
    spool.close()
    training = 'mv "$1" "$ORCH_STATE_DIR" && echo "$ORCH_STATE_DIR"'

    job = sbatch("with-orch.sbatch", "sh", "-c", training, "_", tmp_path / "spool")

    assert job.returncode == 0 and not Path(job.stdout.strip()).exists(), job.stderr
    assert f"ORCH_STATE_DIR={tmp_path}/orch-7-unsent orch up" in job.stderr
    assert Worker("login", tmp_path / "orch-7-unsent" / "spool").unfinished().sessions == []
    assert list(tmp_path.glob("store/me/job/*/node-n/outcome.json"))


def test_the_settings_file_does_not_open_ray(sbatch, tmp_path):
    up = f'[[ $1 == up ]] && echo "$ORCH_TOKEN $ORCH_RAY_TOKEN" >{tmp_path}/tokens\n'
    training = "until [ -s $0/tokens ]; do sleep 0.05; done; cat $0/orch-7.env; env"

    job = sbatch("with-orch.sbatch", "sh", "-c", training, tmp_path, orch=up + STAND_INS["orch"])

    api_token, ray_token = (tmp_path / "tokens").read_text().split()
    assert api_token in job.stdout and ray_token not in job.stdout


def test_training_goes_on_without_orch_if_the_state_folder_cannot_be_made(sbatch):
    job = sbatch("with-orch.sbatch", "printenv", "PYTHONPATH", mkdir="exit 1")

    assert (job.returncode, job.stdout) == (0, "/own\n")
    assert "without orch" in job.stderr


@pytest.mark.parametrize("script", ["pyxis.sbatch", "apptainer.sbatch"])
def test_a_container_gets_the_agent_and_keeps_its_python_path(sbatch, tmp_path, script):
    training = 'test -d "$MOUNTED/orch_agent" && echo "$ORCH_JOB,$PYTHONPATH"'

    job = sbatch(script, "image", "sh", "-c", training)

    assert (job.returncode, job.stdout) == (0, "my train,/own:/orch\n"), job.stderr
    assert not list(tmp_path.glob("orch-agent.*"))
