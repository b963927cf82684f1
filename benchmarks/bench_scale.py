"""Sessions over up to 256 light ranks on 4 Ray nodes. Exits 1 on a missed target. Needs root.

The ranks are real agents calling `step()`, with no torch. The nodes are namespaces.
"""

import operator
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure, report
from tests.support.hosts import can_make_hosts
from tests.support.service import LightJob, Up
from tests.support.spread import Spread, spread_cluster

NODES = 4
SIZES = (32, 128, 256)
STEPS, STEP_S = 5, 0.25
LISTINGS = 200


class Cost(NamedTuple):
    cpu_s: float
    tasks_s: float
    """The part of it that merge tasks took, with the start of their processes."""
    wall_s: float


def tasks_cpu_s(head: Up) -> float:
    # A worker ends soon after its task, and its time then passes to its parent.
    ended_s = sum(sum(raylet.cpu_times()[2:4]) for raylet in head.processes("raylet/raylet"))
    return ended_s + sum(sum(worker.cpu_times()[:2]) for worker in head.processes("ray::IDLE"))


def controller_cpu_s(head: Up) -> float:
    """The controller, and the Ray workers beside it, which run its merge job."""
    own_s = sum(sum(part.cpu_times()[:2]) for part in head.processes("controller_main"))
    return own_s + tasks_cpu_s(head)


def one_session(cluster: Spread, job: LightJob) -> Cost:
    def so_far() -> Cost:
        return Cost(controller_cpu_s(cluster.head), tasks_cpu_s(cluster.head), time.monotonic())

    before = so_far()
    session = cluster.head.client().profile(job.name, steps=STEPS, samplers="cprofile,system")
    cost = Cost(*map(operator.sub, so_far(), before))
    ranks = session.summary.ranks
    windows = {tuple(rank.steps) for rank in ranks}
    if session.status != "complete" or len(ranks) != job.size:
        sys.exit(f"MISSED: {job.size} ranks gave a {session.status} session. {session.reason}")
    if [len(window) for window in windows] != [STEPS]:
        sys.exit(f"MISSED: {job.size} ranks did not record the same {STEPS} steps: {windows}")
    return cost


def measure(cluster: Spread, size: int) -> Cost:
    with LightJob(size, STEP_S, [host.prefix for host in cluster.hosts]) as job:
        job.seen_by(cluster.head.client())
        return one_session(cluster, job)


def call_ms(cluster: Spread) -> float:
    """Return the controller's CPU time for a call to a node, with a share of the request for it."""
    client, before_s = cluster.head.client(), controller_cpu_s(cluster.head)
    for _ in range(LISTINGS):
        client.jobs()
    return 1000 * (controller_cpu_s(cluster.head) - before_s) / LISTINGS / NODES


def figures(cluster: Spread) -> Iterator[Figure]:
    # The first session pays for imports, which would flatter the growth.
    measure(cluster, NODES)
    yield Figure("Controller's CPU ms for a call to a node", call_ms(cluster), None)
    cpu_s = []
    for size in SIZES:
        cost = measure(cluster, size)
        cpu_s.append(cost.cpu_s)
        detail = f"{cost.tasks_s:.2f} of it in tasks; the session took {cost.wall_s:.1f} s"
        yield Figure(f"Controller's CPU seconds, {size} ranks", cost.cpu_s, None, detail)
    what = f"Controller's time, {SIZES[-1]} ranks over {SIZES[0]}"
    yield Figure(what, cpu_s[-1] / cpu_s[0], SIZES[-1] / SIZES[0])


def main() -> int:
    if not can_make_hosts():
        print("Skipped: the scale benchmark needs root and iproute2.")
        return 0
    with (
        tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch,
        spread_cluster(Path(scratch), NODES) as cluster,
    ):
        return report(figures(cluster))


if __name__ == "__main__":
    sys.exit(main())
