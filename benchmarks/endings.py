"""Ends a random rank of a live job in a random way, and checks whom `orch history` then names."""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.figures import Figure, report
from tests.support.fates import meet_fate

WAYS = (
    *("raises", "raises_unprintable", "raises_in_clean_up", "exits_after_a_debugger", "blocks"),
    *("exits", "exits_early", "exits_at_once", "exits_in_a_library", "segfaults", "aborts"),
    *("is_killed", "is_terminated"),
)
LAYOUTS = ((2,), (3,), (1, 1), (2, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    generator, counts = random.Random(arguments.seed), Counter[str]()
    for number in range(arguments.runs):
        way, nodes = generator.choice(WAYS), generator.choice(LAYOUTS)
        rank, step = generator.randrange(sum(nodes)), generator.randrange(80)
        with tempfile.TemporaryDirectory(prefix="orch-") as out:
            history = meet_fate(Path(out), way, rank, step, nodes=nodes, timeout_s=5).history
        first = next((f for f in history.findings if f.cause in ("crash", "hang")), None)
        is_right = first is not None and first.ranks == [rank]
        counts["missed"] += not is_right
        counts["confident"] += bool(first and not is_right and first.confidence == "high")
        counts["finished"] += "It finished" in (history.ending or "")
        if not is_right:
            print(f"{number}: rank {rank} of {nodes} {way} at {step}. {history.ending}", flush=True)
    runs = f"of {arguments.runs}"
    return report(
        [
            Figure("Runs with no rank or a wrong one", counts["missed"], arguments.runs / 50, runs),
            Figure("A wrong rank, with high confidence", counts["confident"], 0),
            Figure("A failure that was called a finish", counts["finished"], 0),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
