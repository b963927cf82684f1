"""Runs tests/support/hung_job.py as ranks with no launcher, which would end them all together."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import free_port, wait_for

SCRIPT = Path(__file__).with_name("hung_job.py")


@dataclass
class HungJob:
    folder: Path
    ranks: list[subprocess.Popen]

    def order(self, word):
        """Returns once rank 1 has taken it."""
        (self.folder / "draft").write_text(word)
        (self.folder / "draft").rename(self.folder / "order")
        wait_for(lambda: not (self.folder / "order").exists())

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
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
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
        wait_for(lambda: len(list(folder.glob("trained-*"))) == world_size)
        yield HungJob(folder, ranks)
    finally:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
