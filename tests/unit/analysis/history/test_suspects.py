"""Which ranks a few stack samples blame."""

import random

import pytest

from orch_analysis.history.suspects import suspects
from orch_analysis.schema.stacks import Frame, Place
from orch_analysis.stacks.line import Samples

LAYERS = Place("forward", Frame("forward", "net.py", 10), may_wait=False)
FAULT = Place("forward", Frame("route", "net.py", 20), may_wait=False)
WAIT = Place("backward", Frame("train", "train.py", 30), may_wait=True)

USUAL_MS = {LAYERS: 30, WAIT: 4}
WAITING_MS = {LAYERS: 30, WAIT: 34}
SLOW_MS = {LAYERS: 30, FAULT: 30, WAIT: 4}


def drawn(rng, times_ms, count):
    places = rng.choices(list(times_ms), list(times_ms.values()), k=count)
    return Samples.of(places, sum(times_ms.values()))


@pytest.mark.parametrize("world_size, culprits", [(2, [1]), (2, [0, 1]), (4, [2]), (4, [0, 3])])
def test_only_the_ranks_that_run_the_slow_line_are_blamed(world_size, culprits):
    rng = random.Random(0)
    for _ in range(1000):
        ranks = {
            rank: (
                drawn(rng, SLOW_MS if rank in culprits else WAITING_MS, 80),
                drawn(rng, USUAL_MS, 50),
            )
            for rank in range(world_size)
        }

        (found,) = suspects(ranks, lost_ms=30)

        assert (found.ranks, found.line.frame) == (culprits, FAULT.frame)
