"""Verdicts on simulated gloo jobs, whose right answers are exact."""

import pytest

from orch_analysis.merge import merge
from tests.support.synthetic_gloo import data_parallel, digests, pipeline

HEALTHY_MS = 41.5


def summary_of(ranks, extra):
    return merge(digests(ranks, data_parallel(ranks, extra), steps=12))


def verdict(summary):
    return [(finding.cause, finding.ranks) for finding in summary.findings]


def test_healthy():
    summary = summary_of(4, lambda rank, step: {})
    assert (summary.step_ms, summary.findings) == (HEALTHY_MS, [])
    assert (summary.checked.steps, summary.checked.duration_s) == (12, 0.498)


def test_the_smallest_loss_that_would_have_shown_does():
    least_ms = summary_of(4, lambda rank, step: {}).checked.rank_loss_ms
    summary = summary_of(4, lambda rank, step: {"backward": 1.01 * least_ms * (rank == 1)})
    assert verdict(summary) == [("backward", [1])]


@pytest.mark.parametrize("backward_ms", [5, 20, 200])
@pytest.mark.parametrize(("phase", "cause"), [("data", "data_loading"), ("compile", "compilation")])
def test_the_smallest_shared_loss_that_would_have_shown_does(phase, cause, backward_ms):
    def losing(lost_ms):
        step = [(phase, lost_ms)] * bool(lost_ms) + [("forward", 5), ("backward", backward_ms)]
        step += [("all_reduce", range(2)), ("optimizer", 1)]
        return merge(digests(2, lambda *_: step, steps=12))

    # The loss itself lengthens the step of which it must be a share.
    assert verdict(losing(1.15 * losing(0).checked.shared_loss_ms)) == [(cause, [0, 1])]


@pytest.mark.parametrize("culprits", [[0], [1, 3], [0, 1, 2]])
@pytest.mark.parametrize("phase", ["python", "forward", "backward", "optimizer"])
def test_any_minority_or_majority_is_found(phase, culprits):
    summary = summary_of(4, lambda rank, step: {phase: 9 * (rank in culprits)})
    assert verdict(summary) == [(phase, culprits)]
    assert summary.findings[0].cost_ms == pytest.approx(9, abs=0.1)
    assert summary.findings[0].predicted_step_ms == pytest.approx(HEALTHY_MS, abs=0.8)


@pytest.mark.parametrize("other", ["backward", "optimizer"])
def test_ranks_that_are_slow_in_different_phases_are_two_findings(other):
    # Rank 1 is a little slow in both passes, so their sum is the largest lead.
    extra = {0: {other: 20}, 1: {"forward": 40, "backward": 1}}
    summary = summary_of(4, lambda rank, step: extra.get(rank, {}))
    assert verdict(summary) == [("forward", [1]), (other, [0])]


def test_a_pass_that_is_slow_in_turns_is_no_part_of_a_ranks_fault():
    summary = summary_of(
        2, lambda rank, step: {"forward": 8 * ((rank + step) % 2), "backward": 14 * rank}
    )
    assert verdict(summary) == [("backward", [1]), ("forward", [0, 1])]
    assert "take turns" in summary.findings[1].title


def test_a_late_rank_that_computes_alone_does_not_make_its_peers_slow():
    sharing = {"forward": 5, "backward": 10}
    summary = summary_of(3, lambda rank, step: sharing if rank else {"python": 40})
    assert verdict(summary) == [("python", [0])]


def test_input_bound_with_no_straggler():
    assert verdict(summary_of(3, lambda rank, step: {"data": 9})) == [("data_loading", [0, 1, 2])]


def test_loaders_that_stall_in_turn_are_all_slow():
    summary = summary_of(2, lambda rank, step: {"data": 30 * ((rank + step) % 2)})
    assert verdict(summary) == [("data_loading", [0, 1])]


def test_a_fault_in_every_third_step():
    summary = summary_of(4, lambda rank, step: {"python": 30 * (rank == 2 and step % 3 == 0)})
    assert verdict(summary) == [("python", [2])]
    assert summary.findings[0].cost_ms == pytest.approx(10, abs=0.1)
    assert summary.findings[0].every_steps == 3


def test_a_fault_that_begins_in_the_window():
    summary = summary_of(4, lambda rank, step: {"python": 30 * (rank == 2 and step >= 4)})
    assert (verdict(summary), summary.findings[0].since_step) == ([("python", [2])], 4)


@pytest.mark.parametrize("ranks", [[2], [0, 1, 2, 3]])
@pytest.mark.parametrize(("phase", "cause"), [("data", "data_loading"), ("save", "checkpoint")])
def test_one_long_stall(phase, cause, ranks):
    summary = summary_of(4, lambda rank, step: {phase: 8000 * (rank in ranks and step == 5)})
    (finding,) = summary.findings
    assert (finding.cause, finding.ranks, finding.since_step) == (cause, ranks, 5)
    assert finding.predicted_step_ms == pytest.approx(HEALTHY_MS, abs=0.5)


def test_forward_passes_with_no_backward_are_an_evaluation():
    def program(rank, step):
        return [("forward", 10)] * 80 * (step == 5) + data_parallel(2)(rank, step)

    assert verdict(merge(digests(2, program, steps=12))) == [("evaluation", [0, 1])]


def test_a_single_short_stall_is_noise():
    assert (
        verdict(summary_of(4, lambda rank, step: {"data": 300 * (rank == 2 and step == 5)})) == []
    )


def test_a_second_bottleneck_limits_the_saving():
    summary = summary_of(
        4, lambda rank, step: {"data": 40 * (rank == 1), "forward": 25 * (rank == 3)}
    )
    assert verdict(summary) == [("data_loading", [1]), ("forward", [3])]
    assert [round(f.cost_ms) for f in summary.findings] == [40, 25]
    assert [round(f.predicted_step_ms - HEALTHY_MS) for f in summary.findings] == [25, 40]


@pytest.mark.parametrize(("stages", "heavy"), [(2, 0), (3, 1), (4, 3)])
def test_a_heavy_stage(stages, heavy):
    full = {"microbatches": 4 * stages}
    balanced = merge(digests(stages, pipeline(stages, lambda rank: 1 + 1 / stages, **full), 4))
    assert verdict(balanced) == []
    summary = merge(digests(stages, pipeline(stages, lambda rank: 1 + (rank == heavy), **full), 4))
    assert verdict(summary) == [("stage_imbalance", [heavy])]
    assert summary.findings[0].predicted_step_ms == pytest.approx(balanced.step_ms, rel=0.05)


def test_a_pipeline_with_few_microbatches():
    (finding,) = merge(digests(4, pipeline(4, microbatches=2))).findings
    assert (finding.cause, finding.ranks) == ("pipeline_bubble", [0, 1, 2, 3])


def test_a_heavy_stage_that_stands_out_in_one_pass_only():
    def program(rank, step):
        longer = {"forward": 1.1, "backward": 1.35} if rank else {}
        work = pipeline(2)(rank, step)
        return [(what, value * longer.get(what, 1)) for what, value in work]

    assert verdict(merge(digests(2, program))) == [("stage_imbalance", [1])]


@pytest.mark.parametrize(("heavy", "cause"), [([2, 3], "stage_imbalance"), ([3], "work_imbalance")])
def test_a_stage_is_told_from_one_of_its_replicas(heavy, cause):
    program = pipeline(3, lambda rank: 1 + (rank in heavy), replicas=2, microbatches=12)
    summary = merge(digests(6, program, groups=[range(6), (0, 1), (2, 3), (4, 5)]))
    assert verdict(summary) == [(cause, heavy)]
    assert summary.warnings == []


def test_ranks_that_cannot_be_aligned_are_not_blamed():
    found = digests(2, data_parallel(2, lambda rank, step: {"data": 40 * rank}))
    found[1].steps.numbers = [number + 100 for number in found[1].steps.numbers]
    summary = merge(found)
    assert summary.findings == []
    assert "cannot be aligned" in summary.warnings[0]
    assert [rank.wait_ms for rank in summary.ranks] == [None, None]


@pytest.mark.parametrize("history_ms", [[], [HEALTHY_MS + 70] * 3])
def test_a_rank_seen_alone_is_blamed_only_if_it_is_not_waiting(history_ms):
    found = digests(2, data_parallel(2, lambda rank, step: {"data": 20 + 50 * rank}))
    for digest in found:
        digest.history_ms = history_ms
    victim, culprit = merge(found[:1]), merge(found[1:])
    assert verdict(victim) == []
    assert "may be waiting for one that is not" in victim.warnings[-1]
    assert verdict(culprit) == [("data_loading", [1])]


@pytest.mark.parametrize(("slow", "tiny"), [("forward", "backward"), ("backward", "forward")])
def test_jitter_in_a_tiny_pass_is_no_sign_of_more_work(slow, tiny):
    def program(rank, _):
        ms = {slow: 100 + 60 * rank, tiny: 0.8 + 0.8 * rank}
        passes = [(name, ms[name]) for name in ("forward", "backward")]
        return [*passes, ("all_reduce", range(2)), ("optimizer", 1)]

    assert verdict(merge(digests(2, program, steps=12))) == [(slow, [1])]
