"""What orch costs a job, and how quickly it starts. Exits 1 on a missed target.

Run it whole, or name parts: python -m benchmarks.bench_overhead idle samplers pause budget help
"""

import compileall
import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import pynvml

from benchmarks.figures import Figure, report
from orch_agent.link.protocol import CapturePlan
from orch_analysis.wording import counted
from orch_workers.capture.recording import OutsideSamplers, make_site
from orch_workers.discovery import find_processes
from orch_workers.spec import SessionSpec
from tests.support import agents
from tests.support.nvml import build_library
from tests.support.processes import wait_for

HERE = Path(__file__).resolve().parent
TIMED_JOB = [sys.executable, HERE / "overhead" / "timed_job.py", "10000"]
RUNS, PAIRS = 3, 25


class TimedJob:
    """A job that never sleeps, and times its own steps."""

    def __init__(self, log: Path) -> None:
        self._log = log
        with log.open("w") as out:
            self._process = subprocess.Popen(
                TIMED_JOB, stdout=out, stderr=subprocess.DEVNULL, env=os.environ | {"ORCH_JOB": "t"}
            )
        self.pid = self._process.pid
        wait_for(lambda: len(self.steps_s()) > 50, "the job's first steps")

    def steps_s(self, since_s: float = 0) -> list[float]:
        ends_s = map(float, self._log.read_text().split("\n")[:-1])
        return [end - start for start, end in pairwise(ends_s) if start >= since_s]

    def mean_step_s(self, seconds: float) -> float:
        since_s = time.monotonic()
        time.sleep(seconds)
        return mean(self.steps_s(since_s))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def printed(*command: str | Path) -> list[float]:
    done = subprocess.run(command, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def idle(scratch: Path) -> Iterator[Figure]:
    runs = [printed(sys.executable, HERE / "overhead" / "idle_job.py") for _ in range(RUNS)]
    yield Figure("Idle agent, ms added to import torch", median(run[0] for run in runs), 20)
    yield Figure("Idle agent, us added to a step", median(run[1] for run in runs), 2)


def samplers(scratch: Path) -> Iterator[Figure]:
    pynvml.nvmlLib = ctypes.CDLL(str(build_library(scratch) / "libnvidia-ml.so.1"))
    yield Figure("Outside samplers, % added to a step", slowdown_pct(scratch, jobs=1), 2)
    cores = len(os.sched_getaffinity(0))
    if cores <= 4:
        yield Figure("  with a busy rank on every core", slowdown_pct(scratch, jobs=cores), 2)
        yield Figure("  the same at --rate 20", slowdown_pct(scratch, cores, rate_hz=20), None)


def slowdown_pct(scratch: Path, jobs: int, rate_hz: int | None = None) -> float:
    """The median over pairs of a second without the samplers and a second with them."""
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(contextlib.closing(TimedJob(scratch / f"{n}.log")))
            for n in range(jobs)
        ]
        pids = [job.pid for job in running]
        ranks = dict(enumerate(find_processes("node", pids, None)))
        ratios = []
        for _ in range(PAIRS):
            without_s = running[0].mean_step_s(1)
            spool = Path(tempfile.mkdtemp(dir=scratch))
            spec = SessionSpec(pids=pids, rate_hz=rate_hz)
            outside = OutsideSamplers(make_site("node", spool, spec, ranks))
            outside.start()
            ratios.append(running[0].mean_step_s(1) / without_s)
            assert [result.status for result in outside.stop()[0].values()] == ["ok"] * 3
    return 100 * (median(ratios) - 1)


def pause(scratch: Path) -> Iterator[Figure]:
    ours, plain = [], []
    for _ in range(RUNS):
        plain += printed(*TIMED_JOB, "plain")
        with contextlib.closing(TimedJob(scratch / "pause.log")) as job:
            usual_s, since_s = median(job.steps_s()), time.monotonic()
            _, files, _ = agents.capture(job.pid, steps=20, max_pause_s=60)
            time.sleep(1)
            ours.append(max(job.steps_s(since_s)) - usual_s)
        assert len(agents.event_names(files["trace"])) >= 200_000
    times = f"{median(ours):.2f} s against {median(plain):.2f} s"
    yield Figure(
        "Longest pause over plain stop and export", median(ours) / median(plain), 0.1, times
    )
    for parts in (1, 10):
        longest_s, total_s = sorted(printed(*TIMED_JOB, "parts", str(parts)) for _ in range(RUNS))[
            1
        ]
        what = f"  torch's cheapest calls alone, in {counted(parts, 'capture')}"
        yield Figure(what, longest_s / median(plain), None, f"{total_s:.2f} s of pauses in all")
    with contextlib.closing(TimedJob(scratch / "pause.log")) as job:
        usual_s, since_s, asked_s = median(job.steps_s()), time.monotonic(), median(plain) / 10
        _, files, _ = agents.capture(job.pid, steps=20, max_pause_s=asked_s)
        time.sleep(1)
        share = (max(job.steps_s(since_s)) - usual_s) / median(plain)
    kept = f"it keeps {len(agents.event_names(files['trace'])):,} events"
    yield Figure(f"  with --max-pause {asked_s:.2f}s", share, None, kept)


def budget(scratch: Path) -> Iterator[Figure]:
    """Windows that only --max-pause ends, with the options that make a stop slowest too."""
    shares = []
    with contextlib.closing(TimedJob(scratch / "budget.log")) as job:
        for options in ({}, {"shapes": True, "memory": True}, {"flops": True}, {"stacks": True}):
            usual_s, since_s = median(job.steps_s()), time.monotonic()
            _, _, record = agents.capture(job.pid, max_events=10**8, **options)
            time.sleep(1)
            assert "--max-pause" in (record.ended_early or "")
            shares.append((max(job.steps_s(since_s)) - usual_s) / CapturePlan(0).max_pause_s)
    yield Figure(
        "Longest pause over --max-pause", max(shares), 1, str([round(s, 2) for s in shares])
    )


def help_time(scratch: Path) -> Iterator[Figure]:
    times_s = []
    for _ in range(9):
        began_s = time.monotonic()
        orch = Path(sys.executable).with_name("orch")
        subprocess.run([orch, "--help"], stdout=subprocess.DEVNULL, check=True)
        times_s.append(time.monotonic() - began_s)
    yield Figure("orch --help, in s", median(times_s), 0.3)


PARTS = {"idle": idle, "samplers": samplers, "pause": pause, "budget": budget, "help": help_time}

if __name__ == "__main__":
    # pip compiles what it installs, but not an editable install.
    for package in ("agent", "orchestrator"):
        compileall.compile_dir(HERE.parent / package, quiet=1)
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as folder:
        parts = [PARTS[name] for name in sys.argv[1:] or PARTS]
        sys.exit(report(figure for part in parts for figure in part(Path(folder))))
