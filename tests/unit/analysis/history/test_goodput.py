import random

import pytest
from pytest import approx

from orch_analysis.history.goodput import Attempt, goodput_of
from tests.support import simulated_run as sim

SECOND = 10**9


def launch(*, after_s=0, has_failed=True, steps=450):
    """It starts up for 10 s, and saves for 2 s after every 100 steps of 0.1 s."""
    run = sim.SimulatedRun(noise=0, extra=sim.every(100, sim.SAVE, 2000, [0]))
    run.now_ns += after_s * SECOND
    run._due = [(run.now_ns, False)] * 2
    started_ns = run.now_ns - 10 * SECOND
    past = run.advance(steps).past()
    return Attempt(
        started_ns=started_ns, ended_ns=run.now_ns, has_failed=has_failed, past=past, resumed=None
    )


def test_the_time_of_two_launches_adds_up():
    goodput = goodput_of([launch(), launch(after_s=83, has_failed=False)])

    lost = {one.name: one.s for one in goodput.lost}
    expected = {"startup": 20, "restarts": 20, "checkpoints": 16, "steps done again": 5}
    assert lost == approx(expected, rel=0.05)
    assert goodput.useful_s + sum(lost.values()) == approx(goodput.wall_s, abs=0.011)
    assert (goodput.useful_s, goodput.redone_steps) == (approx(85, rel=0.02), approx(50, abs=1))
    assert goodput.save_every_s == approx((2 * 2 * goodput.wall_s) ** 0.5, rel=0.02)


def test_with_no_checkpoint_the_steps_done_again_are_unknown():
    goodput = goodput_of([launch(steps=50), launch(after_s=30, steps=50)])

    assert (goodput.redone_steps, goodput.save_every_s) == (None, None)


@pytest.mark.parametrize("seed", range(4))
def test_steps_between_uneven_waits_stay_useful_when_the_waits_are_too_many_to_list(seed):
    rng = random.Random(seed)
    waits_ms = [min(150 * rng.paretovariate(1.2), 12_000) for _ in range(1500)]
    run = sim.SimulatedRun(
        step_ms=30, noise=0, extra=lambda step, _: [(sim.LOAD, waits_ms[step])] * (step % 3 == 0)
    )
    started_ns = run.now_ns
    past = run.advance(1400).past()
    only = Attempt(
        started_ns=started_ns, ended_ns=run.now_ns, has_failed=False, past=past, resumed=None
    )

    assert not past.run.lists_all_long_steps
    assert goodput_of([only]).useful_s == approx(1400 * 0.03, rel=0.1)
