"""One verdict from a window's traces and the history of the run before it."""

import pytest
from pytest import approx

from orch_analysis.merge import merge
from orch_analysis.reduce.rank import reduce_rank
from tests.support import simulated_run as sim
from tests.support.synthetic_gloo import data_parallel, write_session


@pytest.fixture
def summary_of(tmp_path, tmp_path_factory):
    def make(window=lambda rank, step: {}, *, extra=None, steps=600):
        digests = list(map(reduce_rank, write_session(tmp_path, 2, data_parallel(2, window))))
        healthy = write_session(
            tmp_path_factory.mktemp("healthy"), 2, data_parallel(2, lambda rank, step: {})
        )
        step_ms = merge(list(map(reduce_rank, healthy))).step_ms
        run = sim.SimulatedRun(step_ms=step_ms, extra=extra).advance(steps)
        for digest in digests:
            digest.history = run.digests()[digest.rank]
        return merge(digests)

    return make


def shares(summary):
    return {share.name: share.ms for share in summary.accounting}


def test_a_healthy_window_of_a_healthy_run_has_no_finding(summary_of):
    summary = summary_of()

    assert (summary.findings, summary.history.steps) == ([], 601)
    assert sum(shares(summary).values()) == approx(summary.step_ms, rel=0.01)


def test_what_recurs_outside_the_window_is_a_finding_and_part_of_a_mean_step(summary_of):
    summary = summary_of(extra=sim.every(50, sim.SAVE, 1000, [0]))

    [found] = summary.findings
    assert (found.cause, found.ranks, found.every_steps) == ("checkpoint", [0], 50)
    assert summary.checked is None
    assert shares(summary)["checkpoint"] == approx(20, rel=0.05)
    assert sum(shares(summary).values()) == approx(summary.step_ms + 20, rel=0.05)
    assert found.predicted_step_ms == approx(summary.unprofiled_step_ms - found.cost_ms, abs=0.02)


def test_a_small_recurring_cost_is_only_in_the_accounting(summary_of):
    summary = summary_of(extra=sim.every(1000, sim.SAVE, 600, [0]), steps=3100)

    assert summary.findings == []
    assert shares(summary)["checkpoint"] == approx(0.6, rel=0.1)


def test_the_history_dates_the_windows_finding_and_lends_it_a_line(summary_of):
    summary = summary_of(
        lambda rank, step: {"data": 30 * rank}, extra=sim.between(300, 999, sim.LOAD, 30, [1])
    )

    [found] = summary.findings
    assert (found.cause, found.ranks) == ("data_loading", [1])
    assert (found.since_step, found.location) == (approx(300, abs=10), "train.py:5 in decode")


def test_a_slowdown_on_every_rank_is_found_though_the_window_has_no_baseline(summary_of):
    summary = summary_of(
        lambda rank, step: {"forward": 40}, extra=sim.between(300, 999, sim.SLOW_LAYER, 40)
    )

    [found] = summary.findings
    assert (found.cause, found.ranks, found.location) == ("forward", [0, 1], "train.py:26 in gate")
    assert shares(summary)["forward"] == approx(40, rel=0.1)


@pytest.mark.parametrize("old_ms", [25, 40, 120])
def test_a_rise_on_top_of_an_older_loss_has_its_own_line_and_cost(summary_of, old_ms):
    old, new = (
        sim.between(0, 999, sim.NEW_EPOCH, old_ms, [1]),
        sim.between(300, 999, sim.LOAD, 40, [1]),
    )
    summary = summary_of(
        lambda rank, step: {"data": (old_ms + 40) * rank},
        extra=lambda step, rank: [*old(step, rank), *new(step, rank)],
    )

    older, rise = sorted(summary.findings, key=lambda finding: finding.since_step or 0)
    assert (older.since_step, older.cost_ms) == (None, approx(old_ms, rel=0.1))
    assert (rise.since_step, rise.cost_ms) == (approx(300, abs=10), approx(40, rel=0.1))
    assert rise.location == "train.py:5 in decode"
    assert shares(summary)["data_loading"] == approx(older.cost_ms + rise.cost_ms, abs=0.05)


def test_a_slowdown_that_ended_just_before_the_window_is_no_finding(summary_of):
    summary = summary_of(extra=sim.between(300, 999, sim.SLOW_LAYER, 40))

    assert summary.findings == []
    assert summary.unprofiled_step_ms == approx(summary.step_ms, rel=0.05)
