"""What the history of a run costs a rank, in time and in memory. Exits 1 on a missed target.

`cost` runs a real torch process with 100 ms steps, stacks about 60 frames deep and two loader
workers. It counts the CPU time of the agent's history thread, from the kernel's schedstat, and the
training thread's CPU time in the optimizer hook, which includes `take_reading` and the timers
around both. It does not count waits for the GIL, or the callbacks that time garbage collections.

`size` feeds the agent's record ten million simulated steps. It counts every object that the
record can reach, at its largest of a hundred checks, and then looks for an early slowdown.
"""

import argparse
import gc
import math
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, report
from orch_agent.history.record import SAMPLE_GAP_NS, Record, Stack
from tests.support import simulated_run as sim

JOB = Path(__file__).resolve().parent / "overhead" / "history_job.py"
STEP_NS, NOISE = 100_000_000, 0.03
STACKS, DEPTH, FUNCTIONS = 3000, 60, 2000
LONG_EVERY, LONG_NS = 1000, 1_000_000_000
SLOW_SINCE, SLOW_NS = 2000, 30_000_000
SLOW_LOCATION = "train.py:50 in upload"
SIZE_CHECKS = 100


def cost(options: argparse.Namespace) -> Iterator[Figure]:
    command = [sys.executable, JOB, str(options.live_steps)]
    *times_us, depth = map(float, subprocess.check_output(command).split())
    parts = "thread {:.0f} us, hook {:.0f} us, readings {:.0f} us".format(*times_us)
    percent = 100 * sum(times_us) * 1000 / STEP_NS
    yield Figure(
        "Always-on agent, % of a 100 ms step", percent, 0.1, f"{parts}; {depth:.0f} frames"
    )


def size(options: argparse.Namespace) -> Iterator[Figure]:
    run = sim.SimulatedRun(ranks=1)
    most_bytes = max(reachable_bytes(run.records[0]) for _ in simulate(run, options.steps))
    yield Figure(f"Record over {options.steps:,} steps, MB", most_bytes / 1e6, 5)
    findings = run.account().findings()
    found = next((finding for finding in findings if finding.location == SLOW_LOCATION), None)
    yield Figure(
        f"Slowdown at step {SLOW_SINCE:,}, steps off",
        abs(found.since_step - SLOW_SINCE) if found and found.since_step else math.inf,
        # The segment that it falls in ends up an eighth as long as the run before it.
        SLOW_SINCE / 8,
        "; ".join(f"since_step {f.since_step}, {f.cost_ms} ms at {f.location}" for f in findings),
    )


SERIES = """host_lead_ns cpu_ns core_wait_ns host_bytes loader_bytes gpu_bytes gpu_peak_bytes
    gpu_reserved_bytes gpu_allocations allocator_retries compilations""".split()  # noqa: SIM905


def deep_stacks(rng: random.Random) -> list[Stack]:
    """Return distinct stacks of a forward pass, which differ in all their inner frames."""
    frames = [(f"/job/models/part_{n % 100}.py", f"layer_{n}", 300 + n) for n in range(FUNCTIONS)]
    return [(*sim.FORWARD, *rng.sample(frames, DEPTH - len(sim.FORWARD))) for _ in range(STACKS)]


def simulate(run: sim.SimulatedRun, steps: int) -> Iterator[None]:
    """Feed the run's record, pausing for each check. `SimulatedRun.advance` is too slow."""
    rng, record = random.Random(0), run.records[0]
    stacks, uniform = deep_stacks(rng), rng.random
    now_ns = sample_ns = reading_ns = run.now_ns
    check_every = max(steps // SIZE_CHECKS, 1)
    for step in range(1, steps + 1):
        usual_end_ns = now_ns + round(STEP_NS * rng.lognormvariate(0, NOISE))
        slow_end_ns = usual_end_ns + SLOW_NS * (step >= SLOW_SINCE)
        end_ns = slow_end_ns + LONG_NS * (step % LONG_EVERY == 0)
        while sample_ns < end_ns:
            if sample_ns < usual_end_ns:
                stack = stacks[int(uniform() * STACKS)]
            else:
                stack = sim.UPLOAD if sample_ns < slow_end_ns else sim.SAVE
            # The agent makes new tuples for each sample, from the strings of the code objects.
            record.add_sample(sample_ns, [(file, name, line) for file, name, line in stack])
            sample_ns += round(SAMPLE_GAP_NS * (0.5 + uniform()))
        record.add_step(step, now_ns, end_ns)
        now_ns = end_ns
        if now_ns >= reading_ns:
            reading_ns = now_ns + 10**9
            values = {name: 10**10 + step + at for at, name in enumerate(SERIES)}
            record.add_reading({"step": step + 1, "time_ns": now_ns, **values})
        if step % check_every == 0 or step == steps:
            run.step, run.now_ns = step + 1, now_ns
            yield


def reachable_bytes(record: Record) -> int:
    """Return the size of the record and all that it holds, apart from classes and functions."""
    sizes: dict[int, int] = {}
    pending: list[object] = [vars(record)]
    while pending:
        one = pending.pop()
        if id(one) not in sizes and not callable(one):
            sizes[id(one)] = sys.getsizeof(one)
            pending += gc.get_referents(one)
    return sum(sizes.values())


PARTS = {"cost": cost, "size": size}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--live-steps", type=int, default=200, help="how many steps `cost` times")
    parser.add_argument("--steps", type=int, default=10**7, help="how many `size` simulates")
    options = parser.parse_args()
    parts = [PARTS[options.only]] if options.only else PARTS.values()
    return report(figure for part in parts for figure in part(options))


if __name__ == "__main__":
    sys.exit(main())
