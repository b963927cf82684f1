"""What the history of a simulated run shows, read through the agent's own record."""

import math
import random

import pytest
from pytest import approx

from orch_analysis.verdict.alarms import alarms
from tests.support import simulated_run as sim
from tests.support.simulated_run import SimulatedRun, between, every, together

NEVER = 10**9


def findings(steps, **options):
    return SimulatedRun(**options).advance(steps).account().findings()


def facts(finding):
    return finding.cause, finding.ranks, finding.location


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("stack", "ranks", "expected"),
    [
        (sim.SAVE, [0], ("checkpoint", [0], "train.py:30 in dump")),
        (sim.EVALUATE, None, ("evaluation", [0, 1], "train.py:40 in evaluate")),
        (sim.EVALUATE_INLINE, None, ("evaluation", [0, 1], "train.py:17 in main")),
        (sim.COMPILE, [1], ("compilation", [1], "train.py:25 in gate")),
        (sim.UPLOAD, [1], ("python", [1], "train.py:50 in upload")),
    ],
)
def test_what_recurs_has_its_cause_ranks_line_period_and_price(stack, ranks, expected, on_gpu):
    [found] = findings(320, extra=every(50, stack, 1500, ranks), on_gpu=on_gpu)

    assert facts(found) == expected
    assert (found.every_steps, found.since_step) == (50, None)
    assert found.cost_ms == approx(30, rel=0.05)
    assert found.predicted_step_ms == approx(100, rel=0.03)


def test_a_checkpoint_that_falls_on_an_evaluation_is_priced_apart():
    extra = together(every(50, sim.EVALUATE, 2000), every(200, sim.SAVE, 2000, [0]))

    evaluation, checkpoint = findings(1050, extra=extra)

    assert (evaluation.cause, evaluation.every_steps) == ("evaluation", 50)
    assert (checkpoint.cause, checkpoint.every_steps, checkpoint.ranks) == ("checkpoint", 200, [0])
    assert (evaluation.cost_ms, checkpoint.cost_ms) == approx((40, 10), rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_strikes_too_short_for_a_sample_each_pool_their_samples(seed):
    [found] = findings(1500, step_ms=10, extra=every(25, sim.SLOW_LAYER, 60, [1]), seed=seed)

    assert (*facts(found), found.every_steps) == ("forward", [1], "train.py:26 in gate", 25)
    assert found.cost_ms == approx(2.4, rel=0.1)


def test_a_small_cost_is_in_the_accounting_and_no_finding():
    account = SimulatedRun(extra=every(1000, sim.SAVE, 1000, [0])).advance(3100).account()

    assert account.findings() == []
    shares = {share.name: share.ms for share in account.past.history().accounting}
    assert shares == approx({"usual step": 100, "checkpoint": 1}, rel=0.05)


def test_what_recurs_says_when_it_began_and_is_dropped_once_it_has_stopped():
    def extra(step, rank):
        return every(20, sim.UPLOAD, 600, [0])(step, rank) * (500 <= step < 900)

    run = SimulatedRun(extra=extra)

    assert [f.since_step for f in run.advance(800).account().findings()] == [500]
    assert run.advance(400).account().findings() == []


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (sim.LOAD, ("data_loading", [1], "train.py:5 in decode")),
        (sim.STOPPED, ("stall", [1], None)),
    ],
)
def test_a_stall_is_reported_until_it_no_longer_matters(stack, expected):
    run = SimulatedRun(ranks=4, extra=between(300, 301, stack, 12_000, [1]))

    [found] = run.advance(301).account().findings()

    assert (*facts(found), found.since_step, found.every_steps) == (*expected, 300, None)
    assert "12.0 s" in found.title
    assert found.predicted_step_ms is None
    later = run.advance(5000).account()
    assert later.findings() == []
    assert [(mark.kind, mark.step) for mark in later.past.history().marks] == [("stall", 300)]


def test_a_stall_on_a_rank_that_is_not_on_record_blames_no_other():
    run = SimulatedRun(extra=between(300, 301, sim.UPLOAD, 12_000, [1])).advance(330)

    [found] = sim.Account(sim.Past(sim.RunHistory({0: run.digests()[0]}, {}, 2))).findings()

    assert (found.ranks, found.location, found.confidence) == ([], None, "low")


def test_a_spell_of_slow_steps_that_is_over_is_a_stall():
    [found] = findings(600, extra=between(300, 320, sim.UPLOAD, 900, [0]))

    assert facts(found) == ("python", [0], "train.py:50 in upload")
    assert found.since_step == approx(300, abs=10)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("ms", "steps", "ranks"), [(100, 325, None), (20, 500, [1]), (10, 3000, [0]), (30, 900, None)]
)
def test_a_slowdown_has_its_step_ranks_and_line(ms, steps, ranks, seed, on_gpu):
    extra = between(300, NEVER, sim.SLOW_LAYER, ms, ranks)

    [found] = findings(steps, extra=extra, seed=seed, on_gpu=on_gpu)

    assert facts(found) == ("forward", ranks or [0, 1], "train.py:26 in gate")
    assert found.since_step == approx(300, abs=10)
    assert found.cost_ms == approx(ms, rel=0.15)


def test_a_gpu_that_slows_is_not_blamed_on_the_line_that_waits_for_it():
    [found] = findings(900, extra=between(300, NEVER, sim.ITEM, 30), on_gpu=True)

    assert (found.cause, found.location, found.confidence) == ("slowdown", None, "low")
    assert found.since_step == approx(300, abs=10)


def test_a_gradual_drift_is_one_finding():
    [found] = findings(3000, extra=lambda step, _: [(sim.UPLOAD, max(step - 1000, 0) / 50)])

    assert facts(found) == ("python", [0, 1], "train.py:50 in upload")
    assert found.since_step == approx(1000, abs=150)
    assert found.cost_ms == approx(40, rel=0.15)
    assert "grown" in found.title


def test_ranks_that_wait_for_a_core_are_not_blamed_on_a_line():
    def memory(step, rank):
        return {"core_wait_ns": 1 + rank * max(step - 300, 0) * 40e6}

    run = SimulatedRun(extra=between(300, NEVER, sim.FORWARD, 40, [1]), memory=memory)

    assert run.advance(400).account().findings() == []
    assert list(map(facts, run.advance(600).account().findings())) == [
        ("cpu_contention", [1], None)
    ]


@pytest.mark.parametrize("gauge", ["host_bytes", "loader_bytes", "gpu_bytes"])
def test_a_leak_has_its_ranks_rate_and_time_left(gauge):
    def memory(step, rank):
        return {gauge: 2e9 + rank * 2e6 * max(step - 200, 0)}

    account = SimulatedRun(memory=memory).advance(500).account()

    [found], [growth] = account.findings(), account.past.history().memory_growth
    assert (found.cause, found.ranks, found.cost_ms) == ("memory_growth", [1], None)
    assert found.since_step == approx(200, abs=10)
    assert growth.bytes_per_step == approx(2e6, rel=0.02)
    assert (growth.limit, growth.seconds_to_limit) == (
        ("gpu", approx(500, rel=0.03)) if gauge == "gpu_bytes" else ("node", approx(2500, rel=0.03))
    )


@pytest.mark.parametrize(("first", "expected"), [(0, None), (50, approx(50, abs=10))])
def test_a_leak_that_began_early_is_dated_unless_it_was_always_there(first, expected):
    def memory(step, _):
        return {"host_bytes": 2e9 + 2e6 * max(step - first, 0)}

    assert [found.since_step for found in findings(600, memory=memory)] == [expected]


def test_a_leak_is_found_after_a_far_larger_jump():
    def memory(step, _):
        return {"host_bytes": 2e9 + 2e6 * step + 9e9 * (step > 600)}

    assert [found.cause for found in findings(800, memory=memory)] == ["memory_growth"]


def test_ranks_on_one_node_use_up_its_memory_together():
    account = SimulatedRun(memory=lambda step, _: {"host_bytes": 2e9 + 2e6 * step}).advance(300)

    [growth] = account.past().history().memory_growth

    assert (growth.ranks, growth.seconds_to_limit) == ([0, 1], approx(1250, rel=0.03))


@pytest.mark.parametrize(
    "size",
    [
        lambda step: 2e6 * min(step, 900),
        lambda step: 4e9 * -math.expm1(-step / 500),
        lambda step: 2e6 * (step % 350),
        lambda step: 5e8 * (step // 600),
    ],
    ids=["a cache that is full", "a cache that is filling", "freed each epoch", "one jump"],
)
def test_memory_that_levels_off_is_no_leak(size):
    assert findings(1000, memory=lambda step, _: {"host_bytes": 2e9 + size(step)}) == []


def test_orchs_own_captures_are_no_trouble():
    captures = [range(first, first + 40) for first in range(200, 1000, 100)]

    def is_own(step):
        return any(step in capture for capture in captures)

    found = findings(
        935,
        captures=captures,
        speed=lambda step: 2 if is_own(step) else 1,
        extra=lambda step, _: [(sim.UPDATE, 3000)] * (is_own(step) and step % 100 == 30),
        memory=lambda step, _: {"host_bytes": 2e9 + 1e8 * max((step - 110) // 100, 0)},
    )

    assert found == []


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_run_with_warm_up_epochs_and_hiccups_has_no_finding(seed):
    chance = random.Random(seed)
    hiccups = {chance.randrange(2000): chance.expovariate(1 / 80) for _ in range(30)}

    def extra(step, rank):
        hiccup = [(chance.choice([sim.LOAD, sim.FORWARD, sim.UPDATE]), hiccups.get(step, 0))]
        return (
            hiccup
            + [(sim.COMPILE, 5000)] * (step in (2, 30))
            + every(100, sim.NEW_EPOCH, 400)(step, rank)
        )

    run = SimulatedRun(
        seed=seed, noise=0.1, extra=extra, speed=lambda step: 1 + 2 * math.exp(-step / 20)
    )

    for _ in range(5):
        assert run.advance(chance.randrange(50, 400)).account().findings() == []


def test_lost_time_is_a_share_of_the_last_ten_minutes():
    run = SimulatedRun(extra=every(100, sim.SAVE, 2500, [0]))

    assert run.advance(9050).past().lost_pct() == approx(20, abs=1)


def test_the_record_stays_small_and_keeps_an_early_change():
    run = SimulatedRun(ranks=1, step_ms=10, extra=between(2000, NEVER, sim.UPLOAD, 3))

    [found] = run.advance(100_000).account().findings()

    assert (found.since_step, found.location) == (approx(2000, abs=30), "train.py:50 in upload")
    assert len(run.history(0).segments) < 300
    assert len(run.history(0).series["step"]) < 300


def test_a_slowdown_after_a_speed_up_is_measured_from_the_quicker_steps():
    def speed(step):
        return 1 if step < 300 else 0.77 if step < 550 else 1.2

    [found] = findings(900, speed=speed, noise=0.01, on_gpu=True)

    assert "56% slower" in found.title
    assert (found.cost_ms, found.since_step) == (approx(43, rel=0.05), approx(550, abs=5))


def test_a_slowdown_keeps_its_step_as_the_capture_that_it_set_off_grows_old():
    capture = range(4130, 4160)
    run = SimulatedRun(
        captures=[capture],
        speed=lambda step: 2 if step in capture else 1,
        extra=between(4000, NEVER, sim.UPLOAD, 30, [1]),
    )

    for steps in (4300, 2000, 6000):
        [found] = run.advance(steps).account().findings()
        assert found.since_step == approx(4000, abs=40)


@pytest.mark.parametrize(
    "below",
    [
        (sim.own("validate_batch", 3),),
        (sim.own("read", 3), (f"{sim.TORCH}/serialization.py", "load", 1500)),
        (sim.own("read", 3), (f"{sim.TORCH}/utils/checkpoint.py", "checkpoint", 500)),
    ],
)
def test_a_minutes_stall_is_an_alarm_whatever_its_frames_are_called(below):
    run = SimulatedRun(extra=between(200, 201, sim.at(18, *below), 60_000, [1])).advance(220)

    [alarm] = alarms(run.past())

    assert (alarm.kind, alarm.finding.cause, alarm.finding.ranks) == ("stall", "python", [1])


def test_stalls_on_one_line_are_one_finding():
    stalls = (between(step, step + 1, sim.UPLOAD, 9000, [0]) for step in (50, 90, 100))

    [found] = findings(600, extra=together(*stalls))

    assert (found.since_step, "27.0 s over 3 steps" in found.title) == (50, True)
