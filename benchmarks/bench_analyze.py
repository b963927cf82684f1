"""`orch analyze` beside HTA 0.5.0 and the release, and how it scales. Exits 1 on a missed target.

Run it whole, or name parts: python -m benchmarks.bench_analyze hta small size merge digest timeline
"""

import compileall
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.figures import Figure, report
from benchmarks.released import RELEASE, released_env
from benchmarks.traces.synthetic import write_trace
from benchmarks.traces.usage import Usage, measure
from orch_analysis.read.trace import read_trace
from orch_analysis.reduce.digest import encode_digest
from orch_analysis.reduce.rank import reduce_trace
from tests.support import kineto

HERE = Path(__file__).resolve().parent
ORCH = Path(sys.executable).with_name("orch")
HTA_HOME = HERE.parent / ".tools" / "hta"
REAL_TRACE = HERE.parents[1] / "shared/data/traces/large-54mb/df_index_resolver.json.gz"
RANKS = 8
RUNS = 3


def median_run(*command: str | Path, runs: int = RUNS, env: dict[str, str] | None = None) -> Usage:
    return sorted(measure(command, env) for _ in range(runs))[runs // 2]


def floor(stage: str, folder: Path) -> Usage:
    command = sys.executable, HERE / "traces" / "floor_job.py", stage, folder
    return median_run(*command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})


def hta_python() -> Path:
    python = HTA_HOME / "bin" / "python"
    if not list(HTA_HOME.glob("lib/*/site-packages/hta")):
        subprocess.run([sys.executable, "-m", "venv", HTA_HOME], check=True)
        packages = ["HolisticTraceAnalysis==0.5.0", "pandas<3"]  # It fails on pandas 3.
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def beside_hta(scratch: Path) -> Iterator[Figure]:
    synthetic, real = scratch / "synthetic", scratch / "real"
    synthetic.mkdir()
    size = sum(write_trace(synthetic / f"{r}.json.gz", r, RANKS, 25e6) for r in range(RANKS))
    yield from compare(f"{size / 1e6:.0f} MB synthetic", synthetic)
    if not REAL_TRACE.exists():
        print(f"Skipping the real trace: {REAL_TRACE} is absent.")
        return
    real.mkdir()
    text = gzip.decompress(REAL_TRACE.read_bytes())
    for rank in range(RANKS):
        info = b'"rank": %d, "world_size": %d' % (rank, RANKS)
        copy = re.sub(rb'"rank": \d+,\s*"world_size": \d+', info, text, count=1)
        (real / f"{rank}.json.gz").write_bytes(gzip.compress(copy, compresslevel=6))
    size = len(text) * RANKS
    del text, copy
    yield from compare(f"{size / 1e6:.0f} MB real", real)


def compare(label: str, folder: Path) -> Iterator[Figure]:
    ours = median_run(ORCH, "analyze", "--json", folder)
    theirs = median_run(hta_python(), HERE / "traces" / "hta_job.py", folder, runs=1)
    assert all(rank["gpu"] for rank in json.loads(ours.output)["ranks"])
    assert len(json.loads(theirs.output.splitlines()[-1])) == RANKS
    times = f"{ours.cpu_s:.2f} s ({ours.wall_s:.2f} s wall) against {theirs.cpu_s:.1f} s"
    yield Figure(f"CPU time over HTA's, {label}", ours.cpu_s / theirs.cpu_s, 0.05, times)
    sizes = f"{ours.peak_mb:.0f} MB against {theirs.peak_mb:.0f} MB"
    yield Figure(f"Peak memory over HTA's, {label}", ours.peak_mb / theirs.peak_mb, 0.15, sizes)
    least = floor("decode", folder)
    yield Figure(
        "  CPU time only to decode the JSON",
        least.cpu_s / theirs.cpu_s,
        None,
        f"{least.cpu_s:.2f} s",
    )
    core = str(min(os.sched_getaffinity(0)))
    alone = median_run("taskset", "--cpu-list", core, ORCH, "analyze", "--json", folder)
    detail = f"{alone.peak_mb:.0f} MB, {alone.cpu_s:.2f} s ({alone.wall_s:.2f} s wall)"
    yield Figure("  Peak memory on one core", alone.peak_mb / theirs.peak_mb, None, detail)


def small_traces(scratch: Path) -> Iterator[Figure]:
    folders = {count: scratch / f"small-{count}" for count in (1000, 10_000)}
    for count, folder in folders.items():
        folder.mkdir()
        for rank in range(count):
            kineto.write(folder / f"rank{rank}.json", rank=rank, world_size=count)
    few, many = ([ORCH, "analyze", "--json", folder] for folder in folders.values())
    ours, old, large = median_run(*few), median_run(*few, env=released_env()), measure(many)
    assert [len(json.loads(run.output)["ranks"]) for run in (ours, large)] == list(folders)
    times = f"{ours.cpu_s:.2f} s against {old.cpu_s:.2f} s"
    yield Figure(
        f"CPU time over {RELEASE}'s, 1,000 small traces", ours.cpu_s / old.cpu_s, 1 / 3, times
    )
    one = median_run(ORCH, "analyze", "--json", folders[1000] / "rank0.json")
    detail = f"{one.cpu_s:.2f} s and {one.peak_mb:.0f} MB"
    yield Figure("  CPU time for only one of them", one.cpu_s / old.cpu_s, None, detail)
    least = floor("read", folders[1000])
    yield Figure(
        "  CPU time only to read them", least.cpu_s / old.cpu_s, None, f"{least.cpu_s:.2f} s"
    )
    times = f"{large.cpu_s:.1f} s ({large.wall_s:.1f} s wall) and {large.peak_mb:.0f} MB"
    yield Figure("CPU time, 10,000 small traces over 1,000", large.cpu_s / ours.cpu_s, 12, times)


def overlapping_slices(scratch: Path) -> Iterator[Figure]:
    """Every slice overlaps every other, and none lies inside another."""

    def command(count: int) -> list[str | Path]:
        slices = [kineto.event("aten::mm", kineto.START_US + at, count) for at in range(count)]
        kineto.write(path := scratch / f"overlapping-{count}.json", slices, world_size=1)
        return [ORCH, "timeline", "--json", path, "--output", scratch / "timeline.json.gz"]

    few, many = median_run(*command(20_000)), median_run(*command(200_000))
    assert json.loads(many.output)["slices"] == 200_000
    old = measure(command(20_000), released_env())
    times = f"{few.cpu_s:.2f} s against {old.cpu_s:.1f} s"
    yield Figure(f"Timeline of 20,000 slices over {RELEASE}'s", few.cpu_s / old.cpu_s, None, times)
    times = f"{many.cpu_s:.2f} s against {few.cpu_s:.2f} s"
    yield Figure("Timeline of 200,000 slices over 20,000", many.cpu_s / few.cpu_s, 12, times)


def trace_size(scratch: Path) -> Iterator[Figure]:
    runs = []
    for size_bytes in (200e6, 2000e6):
        write_trace(scratch / "one.json.gz", 0, 1, size_bytes)
        runs.append(median_run(ORCH, "analyze", "--json", scratch / "one.json.gz"))
    small, large = runs
    times = f"{large.cpu_s:.1f} s against {small.cpu_s:.2f} s"
    yield Figure("CPU time, 2 GB over 200 MB", large.cpu_s / small.cpu_s, 12, times)
    yield Figure("Peak memory for 2 GB, in MB", large.peak_mb, 1000)


def many_ranks(scratch: Path) -> Iterator[Figure]:
    runs = []
    for count in (102, 1024):
        folder = scratch / f"digests-{count}"
        write_digests(folder, count)
        each = [
            measure([sys.executable, HERE / "traces" / "merge_job.py", folder]) for _ in range(RUNS)
        ]
        runs.append(sorted((float(run.output), run.peak_mb) for run in each)[RUNS // 2])
    (few_s, _), (many_s, peak_mb) = runs
    times = f"{many_s:.2f} s against {few_s:.3f} s"
    yield Figure("CPU time to merge, 1,024 ranks over 102", many_s / few_s, 12, times)
    yield Figure("Peak memory to merge 1,024 ranks, in MB", peak_mb, 1000)


def write_digests(folder: Path, count: int) -> None:
    """Ten steps and 80 all-reduces a rank. Each rank has its own clock and its own jitter."""
    folder.mkdir()
    source = folder.with_suffix(".json.gz")
    write_trace(source, 0, count, 12e6)
    trace, rng = read_trace(source), np.random.default_rng(0)
    for rank in range(count):
        start_ns = trace.start_ns + rng.integers(10**9)
        duration_ns = trace.duration_ns + rng.integers(400, size=len(trace))
        digest = reduce_trace(replace(trace, start_ns=start_ns, duration_ns=duration_ns), rank)
        (folder / str(rank)).write_bytes(encode_digest(digest))


def digest_size(scratch: Path) -> Iterator[Figure]:
    write_trace(scratch / "digest.json.gz", 0, RANKS, 50e6)
    for label, path in (
        ("50 MB synthetic", scratch / "digest.json.gz"),
        ("54 MB real", REAL_TRACE),
    ):
        if path.exists():
            stored = encode_digest(reduce_trace(read_trace(path), 0))
            yield Figure(f"Digest of {label} trace, in KB", len(stored) / 1e3, 200)


PARTS: dict[str, Callable[[Path], Iterator[Figure]]] = {
    "hta": beside_hta,
    "small": small_traces,
    "size": trace_size,
    "merge": many_ranks,
    "digest": digest_size,
    "timeline": overlapping_slices,
}


def main(names: list[str]) -> int:
    # pip compiles what it installs, HTA included, but not an editable install.
    for package in ("analysis", "orchestrator", "storage"):
        compileall.compile_dir(HERE.parent / package, quiet=1)
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch:
        return report(figure for name in names or PARTS for figure in PARTS[name](Path(scratch)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
