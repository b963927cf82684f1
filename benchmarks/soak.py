"""Captures both ranks of one DDP job again and again: python -m benchmarks.soak [CAPTURES]

It drives the agents as a worker does, without Ray, which never touches the job.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from benchmarks.figures import Figure, report
from tests.support import agents
from tests.support.live import LiveJob


def soak(captures: int, folder: str) -> Iterator[Figure]:
    with LiveJob(folder, "--delay-s=0.002") as job, ThreadPoolExecutor() as pool:
        pids = agents.rank_pids(job).values()
        rss_mb, failures = [], 0
        for _ in range(captures):
            done = pool.map(lambda pid: agents.capture(pid, steps=3), pids)
            failures += not all("trace" in files for _, files, _ in done)
            rss_mb.append(max(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6)
        job.assert_unharmed()
    yield Figure(f"Captures that gave no trace, of {captures}", failures, 0)
    settled = captures // 10
    early, late = median(rss_mb[settled : settled + 10]), median(rss_mb[-10:])
    sizes = f"{early:.1f} MB to {late:.1f} MB"
    yield Figure(f"RSS growth after the first {settled}, in %", 100 * (late / early - 1), 1, sizes)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(prefix="orch-soak-") as scratch:
        sys.exit(report(soak(int(sys.argv[1]) if sys.argv[1:] else 1000, scratch)))
