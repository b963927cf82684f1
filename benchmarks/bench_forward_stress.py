"""A thousand captures of a job with no optimizer. Fails if the job dies, leaks or changes a loss.

python -m benchmarks.bench_forward_stress [CAPTURES]
"""

import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.figures import Figure, report
from tests.support.captures import stress
from tests.support.live import LiveJob

CAPTURES = 1000
SETTLING_CAPTURES = 200
MAX_GROWTH = 1.1


def main(count: int) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        with LiveJob(out, "--variant", "inference", "--delay-s", 0.002, ranks=None) as job:
            process = psutil.Process(job.pid)
            stress(process.pid, out / "traces", SETTLING_CAPTURES)
            before = process.memory_info().rss
            read_back = stress(process.pid, out / "traces", count)
            growth = process.memory_info().rss / before
            job.assert_unharmed()
            steps = len(job.losses())
    detail = f"{read_back:,} read back, the rest abandoned; {steps:,} losses unchanged"
    return report([Figure(f"memory after {count:,} captures / before", growth, MAX_GROWTH, detail)])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else CAPTURES))
