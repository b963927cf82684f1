"""What a 5% gate says of the same code, and of a planted 10%. Exits 1 on a missed target.

Each job runs five times as it is and twice with the fault, and each run is profiled once. That
gives ten pairs of the same code and ten with the fault, with one run on each side.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from pathlib import Path

from msgspec.structs import replace

import orch
from benchmarks.faults.history import PHASES
from benchmarks.faults.run import Runner
from benchmarks.faults.scenario import MODELS, PACED, TRUTH, Course, Fault, Scenario
from benchmarks.figures import Figure, report

HEALTHY_RUNS, FAULTY_RUNS, LIMIT_PCT, PLANTED = 5, 2, 5, 0.1
PACED_STEPS, BUSY_STEPS = 70, 150


def job(options: argparse.Namespace, index: int) -> tuple[Scenario, Fault]:
    rng = random.Random(f"{options.seed} compare {index} {options.busy}")
    healthy = Scenario(
        label="healthy",
        seed=index,
        world_size=2 if options.busy else rng.choice((2, 3, 4)),
        model=rng.choice(MODELS) if options.busy else PACED,
        strategy=rng.choice(("ddp", "ddp", "fsdp")),
        course=Course(steps=BUSY_STEPS if options.busy else PACED_STEPS),
    )
    ranks = rng.choice(([rng.randrange(healthy.world_size)], list(range(healthy.world_size))))
    style = "spin" if options.busy else "sleep"
    return healthy, Fault(kind=PHASES[index % len(PHASES)], ranks=ranks, size=PLANTED, style=style)


def comparisons(
    options: argparse.Namespace, client: orch.Client, root: Path, index: int
) -> list[tuple[Fault | None, orch.Comparison]]:
    healthy, fault = job(options, index)
    runs = [healthy] * HEALTHY_RUNS + [replace(healthy, faults=[fault])] * FAULTY_RUNS
    folders = [root / f"{options.seed}-{index}-{number}" for number in range(len(runs))]
    if missing := [
        n for n, folder in enumerate(folders) if not (folder / "summaries.json").exists()
    ]:
        random.Random(index).shuffle(missing)
        with Runner(client) as runner:
            for number in missing:
                shutil.rmtree(folders[number], ignore_errors=True)
                runner.run(runs[number], folders[number])
    urls = [json.loads((f / "summaries.json").read_text())[0]["session"]["url"] for f in folders]
    same, slower = urls[:HEALTHY_RUNS], urls[HEALTHY_RUNS:]
    pairs = [(None, p) for p in combinations(same, 2)] + [(fault, p) for p in product(same, slower)]
    return [(truth, orch.compare(*pair, max_regression_pct=LIMIT_PCT)) for truth, pair in pairs]


def figures(
    found: list[tuple[Fault | None, orch.Comparison]], has_targets: bool
) -> Iterator[Figure]:
    def results(some: list[orch.Comparison]) -> str:
        return ", ".join(f"{n} {gate}" for gate, n in Counter(c.gate for c in some).most_common())

    same = [one for fault, one in found if fault is None]
    failed = sum(one.exceeds_limit for one in same)
    limit = 0.05 * len(same) if has_targets else None
    yield Figure(f"Of {len(same)} with the same code, failed", failed, limit, results(same))
    planted = [(f" in {TRUTH[fault.kind][1]}", one) for fault, one in found if fault]
    # Noise may leave the gate undecided, but on no job may it let a regression through.
    passed = sum(one.gate == "passed" for _, one in planted)
    gates = results([one for _, one in planted])
    yield Figure(f"Of {len(planted)} with 10% planted, passed", passed, 0.05 * len(planted), gates)
    caught = [(line, one.changes[0].location) for line, one in planted if one.exceeds_limit]
    right = sum((named or "").endswith(line) for line, named in caught)
    unnamed = sum(named is None for _, named in caught)
    detail = (
        f"{len(caught)} failed: {right} with the line, {unnamed} with none, "
        f"{len(caught) - right - unnamed} with another"
    )
    limit = 0.1 * len(planted) if has_targets else None
    yield Figure(
        f"Of {len(planted)} with 10% planted, not named", len(planted) - right, limit, detail
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="jobs that compute, and do not sleep")
    parser.add_argument("--parallel", type=int, default=1, help="how many jobs at once")
    parser.add_argument(
        "--keep", type=Path, help="keep sessions here; runs already there are reused"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="orch-compare-") as scratch:
        root = (options.keep or Path(scratch)).resolve()
        with (
            orch.Client(store=root / "store") as client,
            ThreadPoolExecutor(options.parallel) as pool,
        ):
            each = pool.map(lambda n: comparisons(options, client, root, n), range(options.jobs))
            found = [one for some in each for one in some]
    return report(figures(found, has_targets=not options.busy))


if __name__ == "__main__":
    sys.exit(main())
