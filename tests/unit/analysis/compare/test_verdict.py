"""Comparisons of simulated GPU jobs, and of stretches of simulated histories."""

from functools import partial
from io import BytesIO

import pytest
from pytest import approx

from orch_analysis.compare.runs import ComparedRun
from orch_analysis.compare.verdict import compare
from orch_analysis.errors import InputError
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.verdict.stretch import require_stretch
from tests.support import simulated_run as sim
from tests.support.synthetic import SyntheticJob, slow


def traced(**options):
    job = SyntheticJob(**{"steps": 12} | options)
    traces = {rank: partial(BytesIO, job.document(rank)) for rank in range(job.ranks)}
    return [ComparedRun("traces", job.digests(), traces)]


def history(steps=None, **options):
    run = RunHistory(sim.SimulatedRun(on_gpu=True, **options).advance(1200).digests(), {}, 2)
    return [
        ComparedRun("history", stretch=require_stretch(run, steps or Past(run).steady_steps, 2))
    ]


def compared(base, candidate, limit_pct=5):
    found = compare(base, candidate, limit_pct)[0]
    difference_ms = found.candidate.step_ms - found.base.step_ms
    assert sum(change.delta_ms for change in found.changes) == approx(difference_ms, abs=0.002)
    return found


def test_the_same_job_is_the_same():
    found = compared(traced(), traced(seed=1))

    assert (found.result, found.gate, found.advice) == ("same", "passed", None)
    assert compared(traced(), traced(seed=1), None).gate is None
    assert all(count.base == count.candidate for count in found.counts)


def test_a_slower_kernel_on_one_rank_is_named_and_not_the_waiting_that_it_causes():
    found = compared(traced(), traced(device_ms={"backward": slow(24, {2: 36})}))

    first = found.changes[0]
    assert (found.result, found.gate, found.exceeds_limit) == ("regression", "failed", True)
    assert (first.phase, first.resource, first.ranks) == ("backward", "device", [2])
    assert (first.kernel, first.delta_ms) == ("backward_kernel", approx(12, rel=0.1))


def test_a_regression_that_may_be_within_the_limit_leaves_the_gate_undecided():
    found = compared(traced(), traced(device_ms={"forward": 14.5}))

    assert (found.result, found.gate, found.exceeds_limit) == ("regression", "undecided", False)
    assert "runs a side" in found.advice
    assert found.interval_pct[0] < 5 < found.interval_pct[1]


def test_slower_transfers_name_the_collective_and_another_size_is_listed():
    found = compared(traced(transfer_ms=9), traced(ranks=2))

    assert found.result == "improvement"
    assert (found.changes[0].collective, found.changes[0].resource) == ("all_reduce", "network")
    assert [(d.name, d.base, d.candidate) for d in found.differences] == [("world size", "4", "2")]


def test_more_collectives_show_in_the_counts():
    counts = {
        c.name: (c.base, c.candidate) for c in compared(traced(), traced(tensor_parallel=2)).counts
    }

    assert counts["all_reduce calls"] == (4, 8)
    assert counts["all_reduce bytes"] == (4 << 22, 8 << 22)


def test_noisy_steps_are_inconclusive_and_say_what_would_settle_it():
    sides = traced(steps=4, noise=0.3), traced(steps=4, noise=0.3, seed=1)
    found = compared(*sides)

    assert (found.result, found.gate) == ("inconclusive", "undecided")
    assert "times as many steps" in compared(*sides, None).advice
    # The change is close to the limit, which takes more to settle than whether there is one.
    assert "Longer runs would not" in found.advice


def test_two_stretches_of_one_run_name_the_line():
    extra = sim.between(600, 9999, sim.SLOW_LAYER, 15, [1])

    found = compared(history(range(600), extra=extra), history(extra=extra))

    assert found.change_pct == approx(15, abs=1.5)
    assert (found.changes[0].location, found.changes[0].ranks) == ("train.py:26 in gate", [1])


def test_a_new_checkpoint_counts_and_a_stall_or_a_capture_does_not():
    saving = history(extra=sim.every(200, sim.SAVE, 4000, [0]))
    stalled = history(extra=sim.between(500, 501, sim.UPLOAD, 30_000, [0]))
    profiled = history(captures=[range(1100, 1200)], speed=lambda step: 1 + (1100 <= step < 1200))

    found = compared(stalled, saving)

    assert (found.change_pct, found.changes[0].phase) == (approx(20, abs=1.5), "checkpoint")
    assert compared(stalled, profiled).result == "same"


def test_profiled_steps_cannot_prove_a_regression_against_unprofiled_ones():
    found = compared(history(step_ms=20), traced())

    assert (found.result, found.gate) == ("inconclusive", "undecided")


def test_a_profiled_base_cannot_pass_the_gate_and_a_profiled_candidate_can():
    found = compared(traced(), history(step_ms=20))

    assert (found.gate, found.advice) == ("undecided", "Give sessions, or traces, on both sides.")
    assert compared(history(step_ms=100), traced()).gate == "passed"


def session(speed, steps=95, **options):
    run = sim.SimulatedRun(step_ms=250, noise=0.01, speed=speed, **options).advance(steps)
    digests = SyntheticJob(ranks=2).digests()
    for digest, recorded in zip(digests, run.digests().values(), strict=True):
        digest.history = recorded
    return [ComparedRun("run", digests)]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("brief", [range(89, 96), range(70, 78), range(40, 50)], ids=str)
@pytest.mark.parametrize("factor", [0.7, 1.08, 1.4])
def test_a_brief_change_of_speed_costs_a_run_none_of_its_steps(on_gpu, brief, factor):
    base = session(lambda step: factor if step in brief else 1, on_gpu=on_gpu)

    found = compared(base, session(lambda step: 1.5, on_gpu=on_gpu))

    assert found.base.steps >= 84 and found.gate == "failed"


def test_a_run_that_ends_in_a_brief_change_says_so():
    found = compared(session(None), session(lambda step: 1.4 if step >= 88 else 1, on_gpu=True))

    assert "too brief to count" in found.warnings[0]


@pytest.mark.parametrize(
    "speed",
    [lambda step: 1.2 if step >= 300 else 1, lambda step: 1.2 if step >= 40 else 3],
    ids=["a lasting change", "a long warm-up"],
)
def test_a_run_is_judged_by_the_speed_at_which_it_has_settled(speed):
    found = compared(session(None, on_gpu=True), session(speed, 400, on_gpu=True))

    assert (found.change_pct, found.warnings) == (approx(20, abs=1), [])


def test_steps_that_the_run_lacks_are_refused():
    with pytest.raises(InputError, match="The run has 1,201"):
        history(range(5000, 6000))
