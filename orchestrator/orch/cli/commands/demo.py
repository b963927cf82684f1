"""`orch demo`, and the job that it profiles."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import orch
from orch.cli.output import JsonFlag, VerboseFlag, finish_with_summary, note
from orch.cli.values import StoreFlag
from orch.errors import OrchError, require_linux

_SCRIPT = Path(__file__).parents[1] / "demo" / "train.py"
_START_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 15
_STEPS_TO_SETTLE = 20


def demo(store: StoreFlag = None, verbose: VerboseFlag = False, as_json: JsonFlag = False) -> None:
    """Start a small 2-rank job with a slow rank, profile it, and end it. Needs torch."""
    from orch.cli.follow import follow

    require_linux("`orch demo`")
    note("Starting a 2-rank job in which one rank has a slow dataset.")
    with orch.Client(store=store) as client, _demo_job(client) as job:
        session = client.submit(job.name, run=job.run)
        follow(session)
        finish_with_summary(session.summary, as_json, verbose=verbose)


@contextlib.contextmanager
def _demo_job(client: "orch.Client") -> Iterator["orch.Job"]:
    """Start the job, yield it once it is making steps, and end it after the block."""
    from orch.launch.agent import job_environment

    if find_spec("torch") is None:
        raise OrchError("The demo needs torch: pip install torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [str(_SCRIPT), str(os.getpid())]
    others = {job.run for job in client.jobs()}
    environment = job_environment("demo") | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile() as log:
        launcher = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            job = _wait_for_steps(client, launcher, others)
            if job is None:
                log.seek(0)
                raise OrchError(f"The demo job did not start:\n{log.read().decode()[-2000:]}")
            yield job
        finally:
            launcher.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(_EXIT_TIMEOUT_S)
            launcher.kill()


def _wait_for_steps(
    client: "orch.Client", launcher: subprocess.Popen[bytes], others: set[str]
) -> "orch.Job | None":
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while launcher.poll() is None and time.monotonic() < deadline_s:
        for job in client.jobs():
            if job.name == "demo" and job.run not in others and (job.step or 0) > _STEPS_TO_SETTLE:
                return job
        time.sleep(0.3)
    return None
