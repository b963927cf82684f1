"""Starts one scenario's job, profiles it, and keeps what both have to say in a folder."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

import orch
from benchmarks.faults.scenario import Scenario

ROOT = Path(__file__).parents[2]
DEADLINE_S = 180

Ranks = Sequence[subprocess.Popen[bytes]]


def run(client: "orch.Client", scenario: Scenario, folder: Path, *, measure: bool = True) -> None:
    """`folder` gets `scenario.json`, `summary.json` and, for a faulty job, `measured.json`."""
    folder.mkdir(parents=True)
    (folder / "scenario.json").write_bytes(msgspec.json.encode(scenario))
    name = f"job-{os.getpid()}-{scenario.seed}"
    with _job(name, scenario.world_size, folder) as ranks:
        _await(folder / "ready", ranks)
        summary = client.profile(name).summary
        if measure and scenario.faults:
            (folder / "measure").touch()
            _await(folder / "measured.json", ranks)
    (folder / "summary.json").write_bytes(msgspec.json.encode(summary))


@contextmanager
def _job(name: str, world_size: int, folder: Path) -> Iterator[Ranks]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "ORCH_JOB": name,
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "benchmarks.faults.job", str(folder)]
    with (folder / "job.log").open("wb") as log:
        ranks = [
            subprocess.Popen(
                command,
                cwd=ROOT,
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
                process_group=0,
            )
            for rank in range(world_size)
        ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            if rank.poll() is None:
                # The group holds the rank's loader workers and hogs too.
                os.killpg(rank.pid, 9)
            rank.wait()


def _await(path: Path, ranks: Ranks) -> None:
    deadline = time.monotonic() + DEADLINE_S
    while not path.exists():
        if any(rank.poll() for rank in ranks) or time.monotonic() > deadline:
            log = path.with_name("job.log").read_text(errors="replace")
            raise RuntimeError(f"The job never wrote {path.name}:\n{log[-3000:]}")
        time.sleep(0.05)
