"""How the time and memory of `orch memory` grow with a snapshot's events, and with its ranks."""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, report
from benchmarks.traces.usage import measure
from tests.support import snapshots as made
from tests.support.processes import ORCH

DEPTH = [f"/job/model.py:{line}:forward" for line in range(25)]


def compare(what: str, small: Path, large: Path, growth: int) -> Iterator[Figure]:
    before, after = (measure([*ORCH, "memory", "--json", path]) for path in (small, large))
    times = f"{after.cpu_s:.1f} s against {before.cpu_s:.2f} s"
    sizes = f"{after.peak_mb:.0f} MB against {before.peak_mb:.0f} MB"
    yield Figure(f"CPU time, {what}", after.cpu_s / before.cpu_s, 1.2 * growth, times)
    yield Figure(f"Peak memory, {what}", after.peak_mb / before.peak_mb, 1.2 * growth, sizes)


def figures(scratch: Path) -> Iterator[Figure]:
    step = [(size, frames + made.stack(*DEPTH)) for size, frames in made.one_pass(made.MB, 97)]
    for count in 100_000, 1_000_000:
        events = made.steps(count // (2 * len(step)) + 1, step)
        snapshot = made.snapshot(made.model(made.MB, 200), events=events)
        (scratch / f"{count}.pickle").write_bytes(pickle.dumps(snapshot))
    paths = scratch / "100000.pickle", scratch / "1000000.pickle"
    yield from compare("1,000,000 events over 100,000", *paths, 10)
    data = pickle.dumps(made.snapshot(made.model(made.MB, 200) + step, events=[made.error()]))
    for ranks in 128, 1024:
        (scratch / str(ranks)).mkdir()
        for rank in range(ranks):
            (scratch / str(ranks) / f"rank{rank}.pickle").write_bytes(data)
    yield from compare("1,024 ranks over 128", scratch / "128", scratch / "1024", 8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="orch-") as folder:
        sys.exit(report(figures(Path(folder))))
