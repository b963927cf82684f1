"""What a controller costs on 2,000 simulated nodes, and over 2,000 incidents. Exits 1 on a miss."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure, report
from benchmarks.released import released_env
from tests.support.simulated_cluster import World
from tests.support.watching import Receiver

POLLING_RELEASE, NODES, INCIDENTS, AT_ONCE = "1246e1d", 2000, 2000, 20


def on_nodes(count: int, env: dict[str, str] | None = None) -> dict[str, float]:
    script = Path(__file__).with_name("watched_nodes.py")
    return dict(json.loads(subprocess.check_output([sys.executable, script, str(count)], env=env)))


def scale() -> Iterator[Figure]:
    old, new, alone = (
        on_nodes(NODES, released_env(POLLING_RELEASE)),
        on_nodes(NODES + 20),
        on_nodes(20),
    )
    for what, key, unit in (
        ("CPU time", "watch_share", "cores"),
        ("Calls", "calls_per_s", "a second"),
    ):
        detail = f"{new[key]:.3g} {unit} against {old[key]:.3g}"
        yield Figure(f"{what} to watch, over {POLLING_RELEASE}'s", new[key] / old[key], 0.2, detail)
    yield Figure(
        "Calls to find a job, over with no other nodes",
        new["select_calls"] / alone["select_calls"],
        1,
    )
    times = ", ".join(f"{one['select_s'] * 1000:.1f}" for one in (new, alone, old))
    yield Figure("Its CPU time, likewise", new["select_s"] / alone["select_s"], 1.5, f"{times} ms")


def memory() -> Iterator[Figure]:
    os.environ["NO_PROXY"], sizes = "127.0.0.1", []
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as folder, Receiver() as receiver:
        world, told = World(folder, 2, receiver.url), 0
        for batch in range(INCIDENTS // AT_ONCE):
            # Each is started again, which closes its incident, and then fails in another way.
            jobs = [world.start(f"job-{n}", n, world.nodes()) for n in range(AT_ONCE)]
            world.advance(10)
            for job in jobs:
                job.crash(world.time_ns(), "".join(chr(65 + int(digit)) for digit in str(batch)))
            world.advance(10)
            told += len(receiver.calls)
            receiver.calls.clear()
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    early = sizes[len(sizes) // 4]
    detail = f"{sizes[-1]:.0f} MB against {early:.0f}, with {told:,} webhook calls"
    yield Figure(
        f"Memory after {INCIDENTS:,} incidents, over a quarter", sizes[-1] / early, 1.05, detail
    )


if __name__ == "__main__":
    sys.exit(report(figure for part in (scale, memory) for figure in part()))
