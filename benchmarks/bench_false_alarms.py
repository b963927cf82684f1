"""How often a simulated healthy job gets a finding, with noise from real traces. Exits 1 past 1%.

Each job takes its parts' times from one real job. Every simulated rank gets the lasting offset of
one of that job's healthy ranks, and every step the deviation of one of their steps.
"""

import sys
from math import sqrt
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, report
from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.ledger.ledger import HOST_PHASES, Ledger, only
from orch_analysis.read.trace import read_trace
from orch_analysis.reduce.digest import KERNELS, Device, Lane, Part, RankDigest, Steps
from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.spans import Floats
from orch_analysis.verdict.session import diagnose

DATA = Path(__file__).parents[2] / "shared" / "data" / "verdicts"
# The ranks that have no fault, and the parts in which their job loses nothing.
SOURCES = {
    "nanogpt-8xh100": ([3, 4, 5, 6, 7], (*KERNELS, *HOST_PHASES)),
    "nanogpt-healthy": ([0], (*KERNELS, *HOST_PHASES)),
    "bytedance-last-stage": ([0, 1, 2, 3, 4, 5], KERNELS[:3]),
    "torchrec-no-stall": ([0, 1, 2, 3], KERNELS[:3]),
}
STEPS = (1, 2, 3, 4, 8, 25)
JOBS = {2: 1000, 64: 500, 1024: 200}
LIMIT_PCT = 1


def healthy_times_ms(folder: str) -> Floats:
    """By rank, step and part."""
    traces = map(read_trace, sorted((DATA / folder).iterdir()))
    ledger = Ledger.of(
        AlignedRanks([reduce_trace(trace, trace.metadata.rank or 0) for trace in traces])
    )
    ranks, parts = SOURCES[folder]
    return only(ledger.time[ranks], parts)


def simulate(real_ms: Floats, ranks: int, rng: np.random.Generator) -> list[RankDigest]:
    steps = int(rng.choice(STEPS))
    usual_ms = real_ms.mean(axis=1, keepdims=True)
    # What all ranks did in one step, such as warming up, stays common to all.
    common_ms = (real_ms - usual_ms).mean(axis=0) * (len(real_ms) > 1)
    own_ms = (real_ms - usual_ms - common_ms) * sqrt(len(real_ms) / max(len(real_ms) - 1, 1))
    times_ms = rng.choice(usual_ms, ranks) + rng.choice(common_ms, steps)
    times_ms += rng.choice(own_ms.reshape(-1, len(Part)), (ranks, steps))
    part_ns = (times_ms.clip(min=0) * 1e6).astype(np.int64)
    step_ns = part_ns.sum(axis=2).max(axis=0)
    part_ns[:, :, Part.COMMUNICATION] = step_ns - part_ns.sum(axis=2)
    end_ns, none = step_ns.cumsum(), np.zeros(0, dtype=np.int64)
    device = Device(
        lane=Lane(none, none, none), launch_ns=none, launched_ns=none, wait_ns=none, wait=none
    )
    digests = [
        RankDigest(
            rank=rank,
            steps=Steps(
                numbers=list(range(steps)), start_ns=end_ns - step_ns, end_ns=end_ns, part_ns=own
            ),
        )
        for rank, own in enumerate(part_ns)
    ]
    for digest in digests:
        digest.device = device
    return digests


def false_alarms(sources: list[Floats], ranks: int, jobs: int, seed: int = 0) -> int:
    rng = np.random.default_rng([seed, ranks])
    simulated = (simulate(sources[job % len(sources)], ranks, rng) for job in range(jobs))
    return sum(bool(diagnose(AlignedRanks(digests)).findings) for digests in simulated)


def main() -> int:
    if not DATA.exists():
        print("Skipped: the public traces are not in ../shared.")
        return 0
    sources, figures = list(map(healthy_times_ms, SOURCES)), []
    for ranks, jobs in JOBS.items():
        count = false_alarms(sources, ranks, jobs, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
        what = f"False alarms at {ranks:,} ranks, %"
        figures.append(Figure(what, 100 * count / jobs, LIMIT_PCT, f"{count} of {jobs}"))
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
