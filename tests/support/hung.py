"""Runs tests/support/hung_job.py as ranks with no launcher, which would end them all together."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("hung_job.py")


def wait_until(condition, timeout_s=90):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.02)


@dataclass
class HungJob:
    folder: Path
    ranks: list[subprocess.Popen]

    def order(self, word):
        """Returns once rank 1 has taken it."""
        (self.folder / "draft").write_text(word)
        (self.folder / "draft").rename(self.folder / "order")
        wait_until(lambda: not (self.folder / "order").exists())

    @contextmanager
    def fault(self, word):
        self.order(word)
        try:
            yield
        finally:
            (self.folder / "gate").open("w").close()


@contextmanager
def hung_job(folder, world_size, name=None):
    """The job has an agent if it has a name."""
    os.mkfifo(folder / "gate")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **({"ORCH_JOB": name} if name else {}),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, SCRIPT], cwd=folder, env=shared | {"RANK": str(n)}, process_group=0
        )
        for n in range(world_size)
    ]
    try:
        wait_until(lambda: len(list(folder.glob("trained-*"))) == world_size)
        yield HungJob(folder, ranks)
    finally:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
