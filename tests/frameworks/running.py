"""Starts a job of this folder under each framework."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from orch.cluster.environment import ray_environment
from orch_workers.host.own import OWN_PROCESS_VARIABLE
from tests.support.live import JOB_PYTHON, LiveJob
from tests.support.processes import free_port

FRAMEWORKS = (
    *("trainer", "accelerate", "lightning", "deepspeed-zero2", "deepspeed-zero3"),
    *("fsdp2", "inductor", "ray_train"),
)


@contextlib.contextmanager
def running(out, framework, *, agent=True, healthy=False, script="job.py"):
    # DeepSpeed and Inductor look for `ninja` on the path.
    env = {"PATH": f"{Path(JOB_PYTHON).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    env |= {"HEALTHY": "1"} if healthy else {}
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        if framework == "ray_train":
            port = free_port()
            env |= ray_environment(Path(folder), token=secrets.token_hex())
            env |= {"RAY_GCS_SERVER_PORT": str(port), "RAY_ADDRESS": f"127.0.0.1:{port}"}
            del env[OWN_PROCESS_VARIABLE]
        script, ranks = Path(__file__).with_name(script), None if framework == "ray_train" else 2
        job = LiveJob(out, framework, folder, script=script, ranks=ranks, agent=agent, env=env)
        job.ranks = range(2)
        with job:
            yield job
