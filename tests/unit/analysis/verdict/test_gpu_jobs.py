"""Verdicts on simulated GPU jobs. A predicted step time is held to the simulation of the fix."""

import json
import random

import pytest

from orch.present.verdict import no_finding
from orch_analysis.merge import merge
from orch_analysis.reduce.metrics import NodeDigest
from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.schema.metrics import GpuSummary, MetricStats, NodeSummary
from tests.support import kineto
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


def test_longer_batches_on_one_rank_are_not_a_slow_gpu():
    job = SyntheticJob(device_ms=slower_device([0], phases=["forward", "backward"]))
    assert verdict(job.summary()) == [("work_imbalance", [0])]


def test_transfers_that_a_slow_backward_hid_are_not_promised():
    slow_backward = slower_device([2], 2.5, ["backward"])
    summary = SyntheticJob(device_ms=slow_backward, transfer_ms=12).summary()
    assert verdict(summary) == [("backward", [2]), ("communication", [0, 1, 2, 3])]
    assert summary.findings[0].predicted_step_ms == pytest.approx(
        SyntheticJob(transfer_ms=12).step_ms, rel=0.05
    )


def test_slow_transfers_blame_no_rank():
    summary = SyntheticJob(transfer_ms=25).summary()
    assert verdict(summary) == [("communication", [0, 1, 2, 3])]
    # 4 MiB in about 25 ms, of which a ring of four moves one and a half times as much.
    assert "4.19 MB" in summary.findings[0].evidence[0]
    assert "bus bandwidth of 0.25" in summary.findings[0].evidence[0]


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_straggler_of_a_twentieth_of_a_step(ranks):
    summary = SyntheticJob(ranks, device_ms=slower_device([1], 1.055)).summary()
    assert verdict(summary) == [("slow_gpu", [1])]
    assert summary.findings[0].resource == "device"


@pytest.mark.parametrize("seed", range(4))
def test_random_lengths_blame_no_rank(seed):
    def uneven(ms):
        return lambda rank, step: ms * random.Random(f"{seed} {rank} {step}").uniform(0.5, 1.5)

    device_ms = {phase: uneven(DEVICE_MS[phase]) for phase in ("forward", "backward")}
    (finding,) = SyntheticJob(2, steps=20, device_ms=device_ms).summary().findings
    assert (finding.cause, finding.ranks) == ("work_imbalance", [0, 1])
    assert "take turns" in finding.title


def test_a_host_that_cannot_launch_fast_enough():
    job = SyntheticJob(host_ms={"forward": 40, "backward": 50})
    (finding,) = job.summary().findings
    assert (finding.cause, finding.resource) == ("host_bound", "host")
    assert finding.predicted_step_ms == pytest.approx(HEALTHY_MS, rel=0.05)


def test_a_faster_gpu_gains_only_what_its_host_allows():
    host_ms = {"forward": 20, "backward": 30}
    job = SyntheticJob(host_ms=host_ms, device_ms=slower_device([1], 2), steps=20)
    finding = next(f for f in job.summary().findings if f.cause == "slow_gpu")
    fixed = SyntheticJob(host_ms=host_ms, steps=20)
    assert finding.predicted_step_ms == pytest.approx(fixed.step_ms, rel=0.05)


def test_every_gpu_throttled():
    node = node_with({rank: {"sw_thermal_slowdown": 90} for rank in range(4)})
    for gpu in node.summary.gpus:
        gpu.metrics = {"sm_clock_mhz": MetricStats(mean=1200, min=1100, max=1600)}
    (finding,) = merge(SyntheticJob().digests(), [node]).findings
    assert (finding.cause, finding.ranks, finding.confidence) == (
        "gpu_throttle",
        [0, 1, 2, 3],
        "low",
    )
    assert finding.cost_ms == pytest.approx(sum(DEVICE_MS.values()) / 4, rel=0.1)


def test_a_lower_clock_tells_a_slow_gpu_from_longer_batches():
    node = node_with({rank: {} for rank in range(4)})
    for gpu, mhz in zip(node.summary.gpus, (1100, 1600, 1600, 1600), strict=True):
        gpu.metrics = {"sm_clock_mhz": MetricStats(mean=mhz, min=mhz, max=mhz)}
    job = SyntheticJob(device_ms=slower_device([0], phases=["forward", "backward"]))
    assert verdict(merge(job.digests(), [node])) == [("slow_gpu", [0])]


@pytest.mark.parametrize(
    ("kernel", "causes"),
    [("ampere_sgemm_128x64_nn", ["precision"]), ("sm90_xmma_gemm_f32f32_tf32f32_f32_tn", [])],
)
def test_fp32_matrix_work(kernel, causes):
    document = SyntheticJob(1).document(0).replace(b"backward_kernel", kernel.encode())
    assert [f.cause for f in merge([reduce_trace(kineto.read(document), 0)]).findings] == causes


def test_a_cuda_graphs_kernels_share_one_launch():
    job = SyntheticJob(device_ms=slower_device([1]), synchronise=True)
    digests = []
    for rank in range(job.ranks):
        events, graphed = json.loads(job.document(rank))["traceEvents"], []
        for event in events:
            if event["name"].startswith("ProfilerStep"):
                launch = len(graphed) + 10**6
                graphed += [
                    event,
                    kineto.event(
                        "cudaGraphLaunch", event["ts"] + 1, 9, "cuda_runtime", correlation=launch
                    ),
                ]
                for kernel in graphed:
                    if kernel["cat"] == "kernel" and kernel["args"]["correlation"] < 10**6:
                        kernel["args"] |= {"correlation": launch, "grid": [132, 1, 1]}
            elif event["cat"] == "kernel" or event["name"] == "cudaStreamSynchronize":
                graphed.append(event)
        digests.append(reduce_trace(kineto.read(kineto.document(graphed, rank, job.ranks)), rank))
    summary = merge(digests)
    assert verdict(summary) == [("slow_gpu", [1])]
    fixed_ms = SyntheticJob(synchronise=True).step_ms
    assert summary.findings[0].predicted_step_ms == pytest.approx(fixed_ms, rel=0.05)


@pytest.mark.parametrize(
    "kernel",
    [
        "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*)",
        "_ZN7deep_ep9internode7combineILb0EEEvPv",
        "void internode_ll::combine<false, 7168>(void*)",
    ],
)
def test_a_wait_in_deep_eps_kernels_is_no_work(kernel):
    job = SyntheticJob(device_ms=slower_device([1]))
    documents = [job.document(rank) for rank in range(4)]
    renamed = [d.replace(b"ncclDevKernel_AllReduce_Sum_f32", kernel.encode()) for d in documents]
    digests = [reduce_trace(kineto.read(d), rank) for rank, d in enumerate(renamed)]
    assert verdict(merge(digests)) == [("slow_gpu", [1])]


def test_a_step_with_more_collectives_than_a_digest_holds(monkeypatch):
    monkeypatch.setattr("orch_analysis.reduce.rank.MAX_COMMS", 2)
    (finding,) = SyntheticJob(device_ms=slower_device([1])).summary().findings
    assert finding.ranks == [1]
    assert finding.predicted_step_ms == pytest.approx(HEALTHY_MS, rel=0.05)


def test_a_failure_in_the_verdict_costs_only_the_verdict(monkeypatch):
    monkeypatch.setattr("orch_analysis.merge.diagnose", lambda *_: 1 / 0)
    summary = SyntheticJob().summary()
    assert summary.collectives and summary.ranks[0].phases
    assert "without its verdict: ZeroDivisionError" in summary.warnings[0]
    assert no_finding(summary) == "No verdict: the analysis failed."


def test_only_what_the_recording_could_show_is_said_to_be_checked():
    digests = SyntheticJob().digests()
    whole, part = (set(merge(some).checked.causes) for some in (digests, digests[:2]))
    assert whole - part == {"communication"}
    assert "host_bound" in part and not {"gc", "gpu_throttle"} & whole


def test_a_stall_on_every_rank_is_not_laid_to_the_busiest_operator():
    host_ms = {"forward": 100, "python": lambda rank, step: 900 if step == 4 else 0.2}
    stall = next(f for f in SyntheticJob(host_ms=host_ms).summary().findings if f.since_step)
    assert (stall.cause, stall.operator) == ("python", None)


def test_victims_alone_are_not_blamed():
    digests = SyntheticJob(host_ms={"data": slow(1, {3: 90})}, synchronise=True).digests()
    summary = merge(digests[:3])
    assert verdict(summary) == [("communication", [])]
    (finding,) = summary.findings
    assert (finding.confidence, finding.resource, finding.predicted_step_ms) == ("low", None, None)
    assert finding.cost_ms == pytest.approx(summary.ranks[0].phases.communication_ms, rel=0.02)
    assert sum(share.ms for share in summary.accounting) == pytest.approx(summary.step_ms, abs=0.1)
    assert any("Only 3 of 4 ranks" in warning for warning in summary.warnings)
