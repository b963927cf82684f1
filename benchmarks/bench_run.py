"""What `orch run` costs beside a job, and what reading a large log does."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.figures import Figure, report
from benchmarks.traces.usage import measure
from tests.support.processes import ORCH, end_tree, wait_for

RANKS, WATCHED_S = 8, 60
# Real agents with no torch, so that eight fit on a small machine.
RANK = """
import os, sys, time, orch_agent
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
    orch_agent.step()
"""
LAUNCH = f"""
for rank in $(seq 0 {RANKS - 1}); do RANK=$rank WORLD_SIZE={RANKS} "$0" -c "$1" "$2" & done; wait
date +%s.%N > "$2.ended"
"""


def start(flag: Path) -> subprocess.Popen[bytes]:
    job = ["sh", "-c", LAUNCH, sys.executable, RANK, str(flag)]
    store = ["--store", str(flag.parent / "store")]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    return subprocess.Popen([*ORCH, "run", "--job", flag.name, *store, "--", *job], env=env)


def exit_delay_s(process: subprocess.Popen[bytes], flag: Path) -> float:
    flag.touch()
    process.wait()
    return time.time() - float(flag.with_suffix(".ended").read_text())


def beside_a_job(scratch: Path) -> Iterator[Figure]:
    process = start(flag := scratch / "long")
    try:
        wait_for(lambda: list(scratch.rglob("*.json.gz")), "the record")
        time.sleep(20)
        root = psutil.Process(process.pid)
        own = [p for p in (root, *root.children()) if "orch.launch" in " ".join(p.cmdline())]
        before_s = sum(sum(one.cpu_times()[:4]) for one in own)
        time.sleep(WATCHED_S)
        cpu_s = sum(sum(one.cpu_times()[:4]) for one in own) - before_s
        yield Figure(f"% of a core, beside {RANKS} ranks", 100 * cpu_s / WATCHED_S, 1)
        yield Figure("Its resident sets, in MB", sum(p.memory_info().rss for p in own) / 1e6, 100)
        delays_s = [exit_delay_s(process, flag)]
    finally:
        end_tree(process)
    for number in range(4):
        process = start(flag := scratch / f"short-{number}")
        time.sleep(3)
        delays_s.append(exit_delay_s(process, flag))
    yield Figure(
        "The longest delay of an exit, in s", max(delays_s), 1, f"median {median(delays_s):.2f}"
    )


def large_log(scratch: Path) -> Iterator[Figure]:
    lines = "".join(
        f"[rank{n % 8}]: step {n}, loss 2.{n:04}, 41,000 tokens/s\n" for n in range(9999)
    )
    block = lines + "node-1:88:120 [0] NCCL INFO Connected all rings\n"
    end = '[rank3]: Traceback (most recent call last):\n[rank3]:   File "a.py", line 1, in f\n'
    runs = []
    for size_bytes in (10**8, 10**9):
        with (scratch / "job.log").open("w") as log:
            log.writelines([*[block] * (size_bytes // len(block)), end, "[rank3]: KeyError: 7\n"])
        runs.append(measure([*ORCH, "hang", scratch / "job.log"]))
        assert b"Rank 3 raised KeyError" in runs[-1].output
    small, large = runs
    detail = f"{large.peak_mb:.0f} MB and {large.cpu_s:.1f} s"
    yield Figure("Memory for a log of 1 GB over 100 MB", large.peak_mb / small.peak_mb, 1.1, detail)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="orch-") as folder:
        sys.exit(report([*beside_a_job(Path(folder)), *large_log(Path(folder))]))
