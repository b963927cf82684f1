"""How soon, how seldom wrongly and how cheaply `orch up --watch` reports. Exits 1 on a miss.

`latency` times a live job with 100 ms steps, from the start of a fault to the webhook's call.
`healthy` watches a live job that saves and evaluates, and compares its losses.
`held` keeps a live job slow for ten minutes.
`roles` watches a server with idle spells and an RL job with uneven rollouts, and then hangs each.
`replay` runs the controller's detector on simulated healthy jobs. A look for a hang counts as an
incident, since a simulated job has no stacks that could clear it.
`scale` reads the controller's CPU time while it watches light ranks on four nodes. It needs root.
"""

import argparse
import contextlib
import math
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.figures import Figure, report
from orch_agent.history.record import Stack
from tests.support import simulated_run as sim
from tests.support.live import EventfulJob
from tests.support.processes import wait_for
from tests.support.roles import rl_job, server
from tests.support.service import LightJob
from tests.support.simulated_watch import SimulatedWatch
from tests.support.spread import spread_cluster
from tests.support.watching import watching

JOB_HOURS, HELD_S = 4, 600
NODES, SIZES, WATCHED_S = 4, (64, 256), 90


def latency(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    with watching(folder) as service:
        for event, kind, line, limit_s in (
            ("slow", "slowdown", "gate", 45),
            ("hang", "hang", "wait_for_lock", 60),
        ):
            with service.watch(EventfulJob(folder / event, "--step-s=0.1", "--slow-s=0.02")) as job:
                job.wait_for_steps(300)
                job.begin(event, 1)
                began_s = time.monotonic()
                service.announced(job)
                taken_s = time.monotonic() - began_s
                found = service.only(job, kind).findings[0]
            is_right = found.ranks == [1] and found.location.endswith(f" in {line}")
            value = taken_s if is_right else math.inf
            yield Figure(f"Seconds to explain a {kind}", value, limit_s, found.title)


def healthy(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    flags = "--step-s=0.1", "--save-every=500", "--evaluate-every=300", "--pause-s=4"
    with watching(folder) as service, service.watch(EventfulJob(folder / "job", *flags)) as job:
        time.sleep(60 * options.minutes)
        job.assert_losses_unchanged()
        assert f'orch_watched{{job="{job.name}"' in service.metrics()
        incidents = service.client.incidents(job.name)
        titles = [finding.title for one in incidents for finding in one.findings[:1]]
        detail = f"{len(job.losses()):,} losses unchanged. {' '.join(titles)}"
        yield Figure(f"Incidents in {options.minutes:g} healthy minutes", len(incidents), 0, detail)


def held(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    job = EventfulJob(folder / "job", "--step-s=0.1", "--slow-s=0.05")
    with watching(folder) as service, service.watch(job):
        job.wait_for_steps(300)
        step, seen = job.begin("slow", 1), set()
        service.announced(job)
        for _ in range(HELD_S // 5):
            time.sleep(5)
            incidents = service.client.incidents(job.name)
            seen |= {(one.kind, one.since_step, one.closed) for one in incidents}
    yield Figure("States of a held slowdown's incidents", len(seen), 1, f"{seen}, from step {step}")


def roles(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    with watching(folder) as service, contextlib.ExitStack() as stack:
        jobs = {
            "server": server(folder / "server", "spells"),
            "server that marks steps": server(folder / "steps", "spells", "steps"),
            "RL job": rl_job(folder / "rl", shape="uneven"),
        }
        for job in jobs.values():
            stack.enter_context(service.watch(job))
        time.sleep(60 * options.minutes)
        for name, job in jobs.items():
            found = service.client.incidents(job.name)
            titles = " ".join(finding.title for one in found for finding in one.findings[:1])
            yield Figure(f"Incidents of the healthy {name}", len(found), 0, titles)
            service.receiver.calls.clear()
            (job.out / "hang").touch()
            incident = service.announced(job, 300)["incident"]
            finding = incident["findings"][0]
            is_right = incident["kind"] == "hang" and finding["location"].endswith(
                ("render", "call_tool")
            )
            yield Figure(
                "  Its hang was missed",
                not is_right,
                0,
                f"{finding['title']} {finding['location']}",
            )


def healthy_run(seed: str) -> sim.SimulatedRun:
    """Return a job that warms up, saves, evaluates, begins epochs, collects and fills a cache."""
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return low * (high / low) ** rng.random()

    step_ms = between(100, 8000)

    def every(low_s: float, high_s: float) -> int:
        return max(round(between(low_s, high_s) * 1000 / step_ms), 20)

    routines = [
        (every(300, 7200), sim.SAVE, between(2000, 120_000), rng.choice(([0], [1], [0, 1]))),
        (
            every(300, 7200),
            rng.choice((sim.EVALUATE, sim.EVALUATE_INLINE)),
            between(5000, 300_000),
            [0, 1],
        ),
        (every(300, 7200), sim.NEW_EPOCH, between(500, 10_000), [0, 1]),
    ]
    warm_up_ms, cache_bytes, cache_steps = (
        between(2000, 100_000),
        between(1e8, 5e9),
        every(60, 3600),
    )
    wander, waves = rng.uniform(0, 0.03), [every(60, 7200) for _ in range(3)]
    of_step: dict[int, list[tuple[Stack, float, list[int]]]] = {}

    def extra(step: int, rank: int) -> list[tuple[Stack, float]]:
        if step not in of_step:
            due = [
                (stack, ms, ranks) for period, stack, ms, ranks in routines if step % period == 0
            ]
            due += [(sim.COMPILE, warm_up_ms, [0, 1])] * (step < 3)
            # A host has a hiccup about every ten minutes.
            if rng.random() < step_ms / 600_000:
                due.append((sim.LOAD, between(50, 1000), [rng.randrange(2)]))
            of_step.clear()
            of_step[step] = [(stack, ms * rng.lognormvariate(0, 0.2), r) for stack, ms, r in due]
        return [(stack, ms) for stack, ms, ranks in of_step[step] if rank in ranks]

    return sim.SimulatedRun(
        step_ms=step_ms,
        noise=between(0.01, 0.15),
        seed=seed,
        on_gpu=rng.random() < 0.75,
        extra=extra,
        speed=lambda step: 1 + wander * sum(math.sin(math.tau * step / n) for n in waves) / 3,
        memory=lambda step, _: {"host_bytes": 2e9 + cache_bytes * min(step / cache_steps, 1)},
    )


def replay_one(seed: str) -> tuple[list[str], int]:
    """Return a job's incidents, and how many times a rank's history was read."""
    watch = SimulatedWatch(healthy_run(seed))
    while watch.monotonic_s() < JOB_HOURS * 3600:
        watch.run.advance(10)
    titles = [f"{seed}: {one.first_finding.title}" for one in watch.incidents]
    return titles + [f"{seed}: a hang, after {s:.0f} s" for s in watch.hang_checks_s], watch.reads


def replay(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    seeds = [f"{options.seed}-{n}" for n in range(math.ceil(options.hours / JOB_HOURS))]
    with ProcessPoolExecutor(options.parallel) as pool:
        found, reads = zip(*pool.map(replay_one, seeds), strict=True)
    titles, hours = [title for some in found for title in some], len(seeds) * JOB_HOURS
    detail = "\n".join([f"{sum(reads) / hours:.0f} histories read an hour", *titles])
    yield Figure(f"Incidents in {hours:,} simulated job-hours", len(titles), hours / 1000, detail)


def scale(options: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    shares = []
    with spread_cluster(folder, NODES) as cluster:
        client, [controller] = cluster.head.client(), cluster.head.processes("controller_main")
        for size in SIZES:
            with LightJob(size, 0.25, [host.prefix for host in cluster.hosts]) as job:
                job.seen_by(client)
                client.watch(job.name)
                wait_for(lambda: (client.history(job.name).step_ms or 0) < 260)
                before_s = sum(controller.cpu_times()[:2])
                time.sleep(WATCHED_S)
                shares.append(100 * (sum(controller.cpu_times()[:2]) - before_s) / WATCHED_S)
                detail = f"{len(client.incidents(job.name))} incidents"
                client.watch(job.name, off=True)
            yield Figure(f"Controller's % of a core, {size} ranks", shares[-1], 5, detail)
    yield Figure(
        f"That, {SIZES[1]} ranks over {SIZES[0]}", shares[1] / shares[0], SIZES[1] / SIZES[0]
    )


PARTS = {
    "latency": latency,
    "healthy": healthy,
    "held": held,
    "roles": roles,
    "replay": replay,
    "scale": scale,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--minutes", type=float, default=30, help="for `healthy` and `roles`")
    parser.add_argument("--hours", type=float, default=1000, help="for `replay`")
    parser.add_argument("--seed", type=int, default=2, help="for `replay`")
    parser.add_argument("--parallel", type=int, help="for `replay`. By default, every core.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch:
        names = [options.only] if options.only else PARTS
        return report(f for name in names for f in PARTS[name](options, Path(scratch, name)))


if __name__ == "__main__":
    sys.exit(main())
