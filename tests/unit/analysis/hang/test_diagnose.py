"""Cases that live tests would take minutes or many ranks to reach."""

import pytest

from orch_analysis.hang.diagnose import diagnose, overrule
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import (
    Group,
    HangCheck,
    Operation,
    RankSnapshot,
    Recorder,
    ThreadSnapshot,
)
from orch_analysis.schema.summary import Summary
from tests.support.sampled import SITE, frames

SECOND = 10**9
MAIN = "/app/train.py:9:main"
C10D = f"{SITE}/torch/distributed/distributed_c10d.py"
REDUCING = frames(MAIN, f"{C10D}:1:all_reduce")
RECEIVING = frames(MAIN, f"{C10D}:2:recv")
BACKWARD = frames(MAIN, f"{SITE}/torch/autograd/graph.py:1:_engine_run_backward")
READING = frames(MAIN, "/app/data.py:52:read")
LOADING = frames(MAIN, f"{SITE}/torch/utils/data/dataloader.py:1:_get_data")


def rank(stack, *, wakes=False, spins=False, kernel_wait=None, gil=False, **fields):
    """How a rank looks at any second."""

    def look(number, second):
        thread = ThreadSnapshot(
            stack=stack,
            holds_gil=gil,
            wakeups=second * wakes,
            cpu_ns=1 + second * SECOND * spins,
            kernel_wait=kernel_wait,
        )
        return RankSnapshot(rank=number, time_ns=second * SECOND, thread=thread, **fields)

    return look


def recorded(stack, pending, since_s=0, **fields):
    recorder = Recorder(
        groups={"0": Group(description="default_pg", issued=4 + pending)},
        pending=[Operation(group="0", sequence=5, name="all_reduce")] * pending,
        latest=[],
        newest_ns=since_s * SECOND,
        longest_gap_ns=None,
    )
    return rank(stack, recorder=recorder, agent="answers", step=4, **fields)


def watch(ranks, seconds=20, world_size=None, patience_s=None):
    moments = (1000, 1000 + seconds)
    looks = [[look(n, second) for n, look in enumerate(ranks) if look] for second in moments]
    return diagnose(HangCheck(world_size=world_size, looks=looks, patience_s=patience_s))


@pytest.mark.parametrize(
    ("ranks", "culprits"),
    [
        pytest.param([rank(BACKWARD), rank(READING)], [1], id="DDP"),
        pytest.param([rank(REDUCING), rank(READING, wakes=True)], [1], id="a culprit that polls"),
        pytest.param([rank(RECEIVING), rank(REDUCING), rank(REDUCING)], [0], id="a deadlock"),
        pytest.param([rank(RECEIVING), rank(REDUCING)], [0, 1], id="an even deadlock"),
        pytest.param([rank(frames(MAIN), spins=True), rank(READING)], [1], id="a GPU's wait"),
        pytest.param(
            [rank(frames(MAIN), kernel_wait="futex_wait"), rank(READING)], [1], id="wait()"
        ),
        pytest.param([rank(READING)] * 2, [0, 1], id="all blocked"),
        pytest.param([rank(REDUCING), None, rank(REDUCING)], [1], id="a rank is gone"),
        pytest.param([rank(REDUCING), None, rank(READING)], [2], id="an unseen victim"),
        pytest.param([rank(REDUCING, wakes=True), rank(READING, wakes=True)], None, id="slow"),
        pytest.param([rank(READING, spins=True)] * 2, None, id="a long computation"),
    ],
)
def test_from_stacks_alone(ranks, culprits):
    summary, settled = watch(ranks, world_size=len(ranks))
    assert settled
    assert [finding.ranks for finding in summary.findings] == [culprits] * bool(culprits)


def test_a_rank_that_was_first_seen_just_before_the_stall_is_not_blamed():
    ranks = [recorded(RECEIVING, 0), recorded(REDUCING, 1), recorded(REDUCING, 1)]
    looks = [[look(n, second) for n, look in enumerate(ranks)] for second in (1000, 1020, 1040)]
    looks[0][2] = rank(READING, agent="answers", step=3)(2, 1000)
    for look in looks:
        look[1].recorder = look[2].recorder = None

    early, later = (diagnose(HangCheck(world_size=3, looks=looks[:count])) for count in (2, 3))

    assert (early.summary.findings, early.settled) == ([], False)
    assert [finding.ranks for finding in later.summary.findings] == [[0]]


def test_a_chain_through_a_receive_that_the_recorder_omits():
    ranks = [recorded(REDUCING, 1), recorded(RECEIVING, 0), recorded(READING, 0)]
    (finding,) = watch(ranks).summary.findings
    assert (finding.ranks, finding.location) == ([2], "data.py:52 in read")


def test_a_stuck_loader_worker_gives_the_line():
    stack = frames("/x/worker.py:1:_worker_loop", "/app/data.py:7:fetch")
    worker = ThreadSnapshot(stack=stack, wakeups=3)
    summary = watch([rank(LOADING, wakes=True, loaders=[worker])]).summary
    (finding,), (group,) = summary.findings, summary.stack_groups
    assert finding.location == group.loader_stack[0] == "data.py:7 in fetch"


@pytest.mark.parametrize(
    ("step_s", "stalled_s", "patience_s", "hung"),
    [(1, 5, None, False), (1, 11, None, True), (60, 90, None, False), (60, 90, 30, True)],
)
def test_patience_follows_the_jobs_pace(step_s, stalled_s, patience_s, hung):
    known = {"since_s": 1001 - stalled_s, "longest_step_ns": step_s * SECOND}
    ranks = [recorded(REDUCING, 1, **known), recorded(READING, 0, **known)]
    summary, settled = watch(ranks, seconds=1, patience_s=patience_s)
    assert bool(summary.findings) == settled == hung
    assert hung or "held up by rank 1" in summary.warnings[0]


def test_a_large_job_gives_a_short_answer():
    ranks = [recorded(READING, 0) if n == 700 else recorded(REDUCING, 1) for n in range(1024)]
    summary = watch(ranks).summary
    assert summary.findings[0].ranks == [700]
    assert len(" ".join(summary.findings[0].evidence)) < 400
    assert [len(group.ranks) for group in summary.stack_groups] == [1, 1023]


@pytest.mark.parametrize("stack", [REDUCING, frames(MAIN)], ids=["in a collective", "in item()"])
def test_a_waiting_rank_that_holds_the_gil_is_no_culprit(stack):
    victim = rank(stack, gil=True, spins=True, agent="silent")
    ranks = [victim, victim, victim, recorded(REDUCING, 1), recorded(READING, 0)]
    assert watch(ranks).summary.findings[0].ranks == [4]


def test_a_rank_that_works_while_it_holds_the_gil_is_one():
    ranks = [recorded(REDUCING, 1), rank(READING, gil=True, spins=True, agent="silent")]
    (finding,) = watch(ranks).summary.findings
    assert finding.ranks == [1]
    assert "holding the GIL" in finding.evidence[0]


def on_gpu(pending=(), latest=()):
    groups = {"0": Group(description="default_pg", issued=5)}
    recorder = Recorder(
        groups=groups, pending=[*pending], latest=[*latest], newest_ns=1, longest_gap_ns=None
    )
    return rank(frames(MAIN), spins=True, recorder=recorder, agent="answers", step=4)


def test_a_gpu_that_has_not_begun_what_every_host_issued():
    begun, queued = (
        Operation(group="0", sequence=5, name="all_reduce", has_started=has)
        for has in (True, False)
    )

    [known] = watch([on_gpu([begun]), on_gpu([queued]), on_gpu([begun])]).summary.findings
    [unknown] = watch([on_gpu([queued])] * 3).summary.findings

    assert (known.ranks, "stuck in an earlier kernel" in known.evidence[0]) == ([1], True)
    assert (unknown.confidence, "nothing on record tells" in unknown.advice) == ("low", True)


@pytest.mark.parametrize(("second", "is_hung"), [("recv", True), ("send", False)])
def test_batched_receives_that_nccl2_records_as_finished(second, is_hung):
    def batch(name, peer):
        return on_gpu(latest=[Operation(group="0", sequence=5, name=name, p2p=True, peer=peer)])

    assert bool(watch([batch("recv", 1), batch(second, 0)]).summary.findings) == is_hung


@pytest.mark.parametrize(
    ("file", "causes"), [(f"{SITE}/torch/serialization.py", ["gc"]), ("/app/io.py", ["hang", "gc"])]
)
def test_a_checkpoint_after_the_window_leaves_a_profiles_verdict(file, causes):
    ranks = [rank(REDUCING), rank(frames(MAIN, f"{file}:1:{'save' if SITE in file else 'read'}"))]
    looks = [[look(n, second) for n, look in enumerate(ranks)] for second in (0, 20)]
    summary = Summary(step_ms=10, findings=[Finding(cause="gc", cost_ms=1, ranks=[0])])

    overrule(summary, HangCheck(world_size=2, looks=looks))

    assert [finding.cause for finding in summary.findings] == causes
