"""What holds of the verdict on any simulated job. Each seed draws one."""

import random

import pytest
from pytest import approx

from orch.present.verdict import no_finding
from orch_analysis.merge import merge
from orch_analysis.reduce.rank import reduce_rank
from orch_analysis.verdict.alarms import alarms
from tests.support import simulated_run as sim
from tests.support.synthetic import DEVICE_MS, HOST_MS, SyntheticJob, slow
from tests.support.synthetic_gloo import data_parallel, write_session

SEEDS = pytest.mark.parametrize("seed", range(25))
NAMES = ("validate_batch", "evaluate", "save_checkpoint", "checkpoint", "log_metrics", "f")


def drawn_job(seed):
    """Return the digests of a GPU job with up to three faults, and with or without a history."""
    rng = random.Random(seed)
    ranks, tables = rng.choice([1, 2, 4]), {"host_ms": {}, "device_ms": {}}
    for _ in range(rng.randrange(4)):
        lane, usual = rng.choice([("host_ms", HOST_MS), ("device_ms", DEVICE_MS)])
        phase, struck = rng.choice(list(usual)), rng.sample(range(ranks), rng.randint(1, ranks))
        by_rank = dict.fromkeys(struck, usual[phase] + rng.uniform(5, 80))
        tables[lane][phase] = slow(usual[phase], by_rank, rng.choice([1, 1, 2, 5]))
    options = {"transfer_ms": rng.choice([1, 12]), "synchronise": rng.random() < 0.5}
    job = SyntheticJob(ranks, rng.choice([3, 4, 10]), seed=seed, **tables, **options)
    digests = job.digests()
    if rng.random() < 0.6:
        extra = sim.every(40, sim.SAVE, 900, [0]) if rng.random() < 0.5 else None
        run = sim.SimulatedRun(ranks=ranks, step_ms=job.step_ms, extra=extra, on_gpu=True)
        for rank, history in run.advance(200).digests().items():
            digests[rank].history = history
    return digests


@SEEDS
def test_the_accounting_adds_up(seed):
    summary = merge(drawn_job(seed))

    shares = {share.name: share.ms for share in summary.accounting}
    assert min(shares.values()) >= 0
    if summary.history is None:
        assert sum(shares.values()) == approx(summary.step_ms, abs=0.05)
    else:
        stalls = [f for f in summary.findings if f.predicted_step_ms is None and f.since_step]
        own_ms = sum(shares.values()) - shares["profiling"]
        assert own_ms >= summary.unprofiled_step_ms - 0.05
        assert stalls or own_ms == approx(summary.unprofiled_step_ms, abs=0.05)


@SEEDS
def test_no_prediction_is_shorter_than_the_gpus_work_and_the_largest_saving_is_first(seed):
    summary = merge(drawn_job(seed))

    priced = [finding for finding in summary.findings if finding.predicted_step_ms]
    for finding in priced:
        low_ms, high_ms = finding.predicted_range_ms
        assert low_ms <= finding.predicted_step_ms <= high_ms
        assert finding.predicted_step_ms >= 0.98 * sum(DEVICE_MS.values())
    predicted_ms = [finding.predicted_step_ms for finding in priced]
    assert predicted_ms == approx(sorted(predicted_ms), abs=0.11)


@SEEDS
def test_renaming_a_function_changes_no_cost_and_no_alarm(seed):
    rng = random.Random(seed)
    ms, ranks = rng.choice([40, 900, 6000, 60_000]), rng.choice([[0], None])
    below = rng.choice([(), (sim.MODULE, sim.own("forward", 20)), sim.SAVE[-1:], sim.LOAD[-2:]])
    period, length = rng.choice([0, 30, 100]), rng.choice([1, 999] if ms < 1000 else [1])

    def outcome(name):
        stack = sim.at(18, sim.own(name, 50), *below)
        once = sim.between(150, 150 + length, stack, ms, ranks)
        run = sim.SimulatedRun(
            seed=seed, extra=sim.every(period, stack, ms, ranks) if period else once
        )
        run.advance(330)
        found = [(f.ranks, f.cost_ms, f.predicted_step_ms) for f in run.account().findings()]
        return found, [(alarm.kind, alarm.finding.since_step) for alarm in alarms(run.past())]

    assert outcome(rng.choice(NAMES)) == outcome("other")


@SEEDS
def test_queueing_further_ahead_on_the_host_changes_nothing(seed):
    rng = random.Random(seed)
    step_ms, queue = rng.choice([17, 40, 90]), rng.choice([4, 5, 10, 20])
    faults = [None, sim.every(100, sim.SAVE, 4000, [0]), sim.between(300, 301, sim.LOAD, 9000, [1])]
    options = {"step_ms": step_ms, "extra": rng.choice(faults), "seed": seed, "on_gpu": True}

    timed, queued = (
        sim.SimulatedRun(queue=n, **options).advance(517).account() for n in (0, queue)
    )

    assert queued.step_ms == approx(timed.step_ms, rel=0.05)
    for one, other in zip(queued.findings(), timed.findings(), strict=True):
        assert (one.cause, one.ranks, one.location) == (other.cause, other.ranks, other.location)
        assert one.cost_ms == approx(other.cost_ms, rel=0.1)


@pytest.mark.parametrize("scale", [0.2, 1, 10])
def test_what_would_have_shown_on_a_host_does(tmp_path_factory, scale):
    def summary(extra):
        def program(rank, step):
            usual = data_parallel(2)(rank, step)
            return [
                (p, v if p == "all_reduce" else v * scale + extra(rank).get(p, 0)) for p, v in usual
            ]

        folders = write_session(tmp_path_factory.mktemp("s"), 2, program, cpu_ms=round(41 * scale))
        return merge(list(map(reduce_rank, folders)))

    checked = summary(lambda rank: {}).checked
    phases = {"compilation": "compile", "gc": "gc", "data_loading": "data", "python": "python"}

    for cause in checked.causes:
        found = summary(lambda rank, cause=cause: {phases[cause]: checked.shared_loss_ms}).findings
        assert [finding.cause for finding in found] == [cause]
    for phase in ("data", "python", "forward", "backward", "optimizer"):
        found = summary(lambda rank, phase=phase: {phase: checked.rank_loss_ms * rank}).findings
        assert [finding.ranks for finding in found] == [[1]]


def test_what_would_have_shown_on_a_gpu_does():
    healthy = SyntheticJob(synchronise=True)
    checked = healthy.summary().checked
    lost_ms = checked.shared_loss_ms
    planted = {
        "data_loading": {"host_ms": {"data": HOST_MS["data"] + lost_ms}},
        "host_bound": {"host_ms": DEVICE_MS | {"forward": DEVICE_MS["forward"] + lost_ms}},
        "communication": {"transfer_ms": 1 + lost_ms},
        **{
            cause: {"pause": (cause, lost_ms)}
            for cause in ("compilation", "allocator", "memory_copy")
        },
    }

    for cause in checked.causes:
        findings = (
            SyntheticJob(synchronise=cause != "host_bound", **planted[cause]).summary().findings
        )
        assert [finding.cause for finding in findings] == [cause]
    for phase, ms in DEVICE_MS.items():
        job = SyntheticJob(
            synchronise=True, device_ms={phase: slow(ms, {1: ms + checked.rank_loss_ms})}
        )
        assert [finding.ranks for finding in job.summary().findings] == [[1]]


def test_much_that_is_unexplained_is_said():
    summary = SyntheticJob(transfer_ms=20, meeting=None).summary()

    assert summary.findings == []
    assert "% of a step is unexplained" in no_finding(summary)
