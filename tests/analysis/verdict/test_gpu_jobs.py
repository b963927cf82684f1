"""Verdicts on simulated GPU jobs. A predicted step time is held to the simulation of the fix."""

import pytest

from orch_analysis.metrics import GpuSummary, NodeDigest, NodeSummary
from orch_analysis.session import merge
from tests.support.synthetic import DEVICE_MS, SyntheticJob, slow

HEALTHY_MS = SyntheticJob().step_ms


def verdict(summary):
    return [(finding.cause, finding.ranks) for finding in summary.findings]


def slower_device(ranks, factor=1.4, phases=DEVICE_MS):
    return {p: slow(DEVICE_MS[p], dict.fromkeys(ranks, DEVICE_MS[p] * factor)) for p in phases}


def node_with(throttled):
    gpus = [
        GpuSummary(
            uuid=f"GPU-{rank}",
            name=None,
            ranks=[rank],
            metrics={},
            energy_wh=None,
            throttled_pct=reasons,
            unavailable={},
        )
        for rank, reasons in throttled.items()
    ]
    summary = NodeSummary(
        node="node-0", cpu_count=64, duration_s=1, metrics={}, gpus=gpus, busiest=[]
    )
    return NodeDigest(summary=summary, start_ns=0, end_ns=1, system=None, gpus={})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("synchronise", [False, True])
def test_a_noisy_healthy_job_gets_no_finding(seed, synchronise):
    job = SyntheticJob(ranks=16, noise=0.06, seed=seed, synchronise=synchronise)
    assert verdict(job.summary()) == []


@pytest.mark.parametrize("phase", ["data", "python", "forward", "backward", "optimizer"])
def test_a_slow_host_is_blamed_in_its_own_phase(phase):
    summary = SyntheticJob(host_ms={phase: slow(2, {2: 90})}, synchronise=True).summary()
    assert verdict(summary) == [({"data": "data_loading"}.get(phase, phase), [2])]
    fixed = SyntheticJob(host_ms={phase: 2}, synchronise=True)
    assert summary.findings[0].predicted_step_ms == pytest.approx(fixed.step_ms, rel=0.1)


def test_a_slow_loader_that_the_device_hides_is_no_finding():
    assert verdict(SyntheticJob(host_ms={"data": slow(1, {2: 25})}, steps=20).summary()) == []


def test_only_the_exposed_part_of_a_slow_loader_is_promised():
    job = SyntheticJob(host_ms={"data": slow(1, {2: 70})}, steps=20)
    (finding,) = job.summary().findings
    assert (finding.cause, finding.ranks) == ("data_loading", [2])
    assert finding.cost_ms == pytest.approx(job.step_ms - HEALTHY_MS, rel=0.1)


def test_a_slow_gpu_under_a_host_that_runs_ahead():
    summary = SyntheticJob(device_ms=slower_device([1])).summary()
    assert verdict(summary) == [("slow_gpu", [1])]
    assert summary.findings[0].predicted_step_ms == pytest.approx(HEALTHY_MS, rel=0.05)
    assert summary.findings[0].location is None


def test_slow_kernels_name_the_operator_that_launched_them():
    (finding,) = SyntheticJob(device_ms=slower_device([3], 2, ["forward"])).summary().findings
    assert (finding.cause, finding.ranks, finding.location) == ("forward", [3], None)
    assert "launched by aten::mm" in finding.evidence[-1]


def test_throttling_explains_a_slow_gpu():
    digests = SyntheticJob(device_ms=slower_device([1])).digests()
    summary = merge(digests, [node_with({0: {}, 1: {"hw_thermal_slowdown": 90}, 2: {}, 3: {}})])
    assert verdict(summary) == [("gpu_throttle", [1])]
    assert "hw_thermal_slowdown" in summary.findings[0].evidence[1]


def test_a_power_cap_on_every_gpu_explains_nothing():
    capped = [node_with({rank: {"sw_power_cap": 90} for rank in range(4)})]
    assert verdict(merge(SyntheticJob().digests(), capped)) == []
    digests = SyntheticJob(device_ms=slower_device([1])).digests()
    assert verdict(merge(digests, capped)) == [("slow_gpu", [1])]


def test_one_node_is_named_whatever_its_clock_says():
    node = range(8, 16)
    host_ms = {"data": slow(1, dict.fromkeys(node, 30))}
    job = SyntheticJob(24, host_ms=host_ms, skew_us=dict.fromkeys(node, -3e6), synchronise=True)
    summary = job.summary()
    assert verdict(summary) == [("data_loading", list(node))]
    assert "all of node node-1" in summary.findings[0].title


def test_a_wait_through_another_group_is_traced_to_its_cause():
    job = SyntheticJob(8, tensor_parallel=2, device_ms=slower_device([5], 3, ["forward"]))
    summary = job.summary()
    assert verdict(summary) == [("forward", [5])]
    fixed_ms = SyntheticJob(8, tensor_parallel=2).step_ms
    assert summary.findings[0].predicted_step_ms == pytest.approx(fixed_ms, rel=0.05)


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_different_rank_in_each_step(ranks):
    def uneven(ms):
        return lambda rank, step: ms * (1.6 if rank == step * 7 % ranks else 1)

    device_ms = {phase: uneven(DEVICE_MS[phase]) for phase in ("forward", "backward")}
    summary = SyntheticJob(ranks, device_ms=device_ms).summary()
    assert verdict(summary) == [("work_imbalance", list(range(ranks)))]
    assert summary.findings[0].predicted_step_ms == pytest.approx(HEALTHY_MS, rel=0.07)


def test_longer_batches_on_one_rank_are_not_a_slow_gpu():
    job = SyntheticJob(device_ms=slower_device([0], phases=["forward", "backward"]))
    assert verdict(job.summary()) == [("work_imbalance", [0])]


def test_transfers_that_a_slow_backward_hid_are_not_promised():
    slow_backward = slower_device([2], 2.5, ["backward"])
    first = SyntheticJob(device_ms=slow_backward, transfer_ms=12).summary().findings[0]
    assert (first.cause, first.ranks) == ("backward", [2])
    assert first.predicted_step_ms == pytest.approx(SyntheticJob(transfer_ms=12).step_ms, rel=0.05)


def test_slow_transfers_blame_no_rank():
    assert verdict(SyntheticJob(transfer_ms=25).summary()) == [("communication", [0, 1, 2, 3])]


def test_victims_alone_are_not_blamed():
    digests = SyntheticJob(host_ms={"data": slow(1, {3: 90})}, synchronise=True).digests()
    summary = merge(digests[:3])
    assert verdict(summary) == []
    assert any("Only 3 of 4 ranks" in warning for warning in summary.warnings)
