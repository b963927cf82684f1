"""Waits that no kernel shows, causes that only a pattern of calls shows, and lines."""

import random

import pytest
from pytest import approx

from orch_analysis.merge import merge
from orch_analysis.reduce.rank import reduce_rank, reduce_trace
from orch_analysis.reduce.stacks import reduce_stacks
from tests.support import kineto
from tests.support.kineto import START_US, event
from tests.support.sampled import SITE, frames, scripted_rank
from tests.support.synthetic import DEVICE_MS, SyntheticJob, slow
from tests.support.synthetic_gloo import data_parallel, write_session

MAIN = "/app/train.py:9:main"
MODULE = f"{SITE}/torch/nn/modules/module.py:1:_call_impl"
MODEL = frames(MAIN, MODULE, "/app/net.py:4:forward")


def facts(summary):
    return [(finding.cause, finding.ranks, finding.location) for finding in summary.findings]


@pytest.mark.parametrize("synchronise", [False, True])
@pytest.mark.parametrize(
    "meeting", [None, "void c10d::symmetric_memory::barrier_kernel(unsigned int**)"]
)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"host_ms": {"data": slow(1, {2: 90})}}, "data_loading"),
        ({"device_ms": {"forward": slow(DEVICE_MS["forward"], {2: 40})}}, "forward"),
    ],
)
def test_ranks_that_wait_in_no_collective_are_not_named(meeting, synchronise, fault, cause):
    options = {"meeting": meeting, "synchronise": synchronise, "steps": 12}

    summary = SyntheticJob(**options, **fault).summary()

    assert facts(summary) == [(cause, [2], None)]
    assert summary.findings[0].predicted_step_ms == approx(
        SyntheticJob(**options).step_ms, rel=0.15
    )


def test_convolutions_that_time_their_algorithms_in_each_step():
    events, launches = [], iter(range(1, 999))
    for step in range(4):
        at = START_US + 100_000 * step
        events += [event(f"ProfilerStep#{step}", at, 100_000, "user_annotation")]
        events += [event("aten::cudnn_convolution", at + 10, 70_000)]
        for trial in range(10):
            began = at + 100 + 6000 * trial
            events += kineto.launch(f"algorithm_{trial}", began, began + 10, 2000, next(launches))
            events += [event("cudaEventSynchronize", began + 10, 2010, "cuda_runtime")]
        events += [event("aten::mm", at + 70_100, 50)]
        events += kineto.launch("gemm", at + 70_110, at + 70_130, 29_000, next(launches))
        events += [event("cudaStreamSynchronize", at + 70_200, 28_940, "cuda_runtime")]

    [found] = merge([reduce_trace(kineto.read(kineto.document(events, 0, 1)), 0)]).findings

    assert (found.cause, "cudnn.benchmark" in found.advice) == ("autotuning", True)
    assert found.predicted_step_ms == approx(30, rel=0.1)


def with_lines(folder, own_ms, rate_hz=None, rng=None, steps=8):
    """Return the summary of two ranks, each of which runs some functions outside the model."""
    program = data_parallel(2, lambda rank, step: {"python": sum(own_ms[rank].values())})
    digests = list(map(reduce_rank, write_session(folder, 2, program, steps)))
    longest_ms = max(sum(own.values()) for own in own_ms)
    for digest, own in zip(digests, own_ms, strict=True):
        spans = [(ms, frames(MAIN, *stack.split())) for stack, ms in own.items()]
        wait = frames(MAIN, f"{SITE}/torch/distributed/distributed_c10d.py:1:all_reduce")
        spans += [(40, MODEL), (1 + longest_ms - sum(own.values()), wait)]
        script = [spans] * steps
        if rate_hz:
            stacks, times_ms = [s for _, s in spans], [ms for ms, _ in spans]
            count = round(sum(times_ms) * rate_hz / 1000)
            script = [
                [(1000 // rate_hz, s) for s in rng.choices(stacks, times_ms, k=count)]
                for _ in script
            ]
        place = folder / f"stacks-{digest.rank}"
        digest.stacks = reduce_stacks(place, scripted_rank(place, script))
        digest.stacks.rate_hz = rate_hz or digest.stacks.rate_hz
    return merge(digests)


@pytest.mark.parametrize("extra_ms", [25, 100])
def test_a_line_on_one_rank_is_not_given_to_all_that_share_another(tmp_path, extra_ms):
    shared = {"/app/a.py:1:tokenise": 60}

    summary = with_lines(tmp_path, [shared, shared | {"/app/b.py:2:upload": extra_ms}])

    assert sorted(facts(summary)) == [
        ("python", [0, 1], "a.py:1 in tokenise"),
        ("python", [1], "b.py:2 in upload"),
    ]


@pytest.mark.parametrize("name", ["<genexpr>", "tokenise.<locals>.<genexpr>"])
def test_two_lines_in_one_phase_are_two_findings_each_with_its_own_advice(tmp_path, name):
    logs = "/app/b.py:2:report /usr/lib/python3.11/logging/__init__.py:9:info"
    own = {f"/app/a.py:1:tokenise /app/a.py:1:{name}": 60, logs: 35}

    first, second = with_lines(tmp_path, [own, own]).findings

    assert (first.location, second.location) == ("a.py:1 in tokenise", "b.py:2 in report")
    assert (first.cost_ms, second.cost_ms) == approx((60, 35), rel=0.05)
    assert ("logging" in first.advice, "logging" in second.advice) == (False, True)


def test_a_straggler_of_a_tenth_of_a_step_gets_its_line_in_nine_profiles_of_ten(tmp_path_factory):
    rng, named = random.Random(0), []
    for _ in range(30):
        folder = tmp_path_factory.mktemp("job")
        # Three seconds at the rate of a node with no core to spare.
        summary = with_lines(folder, [{}, {"/app/b.py:2:upload": 4.2}], 50, rng, steps=66)
        named.append(summary.findings[0].location)

    assert set(named) <= {"b.py:2 in upload", None}
    assert named.count(None) <= 3
