"""Writes the trace of a GPU that runs a list of operators, each with one kernel, back to back."""

from itertools import count
from typing import NamedTuple

from orch_analysis.merge import merge
from orch_analysis.reduce.metrics import NodeDigest
from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.schema.metrics import GpuSummary, MetricStats, NodeSummary
from tests.support import kineto
from tests.support.kineto import START_US, event

H100 = "NVIDIA H100 80GB HBM3"
BF16, FLOAT, DOUBLE = "c10::BFloat16", "float", "double"
_RANGES = {
    "forward": ("orch::forward", "user_annotation"),
    "backward": ("autograd::engine::evaluate_function: MmBackward0", "cpu_op"),
    "optimizer": ("Optimizer.step#AdamW.step", "user_annotation"),
}


class Op(NamedTuple):
    name: str
    ms: float
    shapes: tuple = ()
    dtype: str = BF16
    kernel: str = "kernel"
    inside: str | None = None
    """An operator that calls it, and has a sequence number."""


def summary_of(gpu=H100, free_bytes=None, with_shapes=True, **phases):
    """`phases` gives the operators of `forward`, `backward` and `optimizer`."""
    events, launches, host, device = [], count(1), START_US, START_US
    for step in range(4):
        step_began = host
        for phase, operators in phases.items():
            began = host = host + 2
            for op in operators:
                shapes = {"Input_Dims": op.shapes, "Input_type": [op.dtype] * len(op.shapes)}
                if op.inside:
                    events.append(event(op.inside, host + 1, 12, Sequence_number=1))
                events.append(event(op.name, host + 2, 10, **(shapes if with_shapes else {})))
                device = max(device, host + 10)
                events += kineto.launch(op.kernel, host + 3, device, op.ms * 1e3, next(launches))
                host, device = host + 14, device + op.ms * 1e3
            events.append(event(_RANGES[phase][0], began, host - began, _RANGES[phase][1]))
        events.append(event("cudaStreamSynchronize", host + 1, device - host, "cuda_runtime"))
        host = device + 2
        events.append(
            event(f"ProfilerStep#{step}", step_began, host - step_began, "user_annotation")
        )
    data = kineto.document(events, world_size=1, deviceProperties=[{"name": gpu}])
    return merge([reduce_trace(kineto.read(data), 0)], [_node(free_bytes)] if free_bytes else [])


def _node(free_bytes):
    free = MetricStats(**dict.fromkeys(MetricStats.__struct_fields__, free_bytes))
    gpu = GpuSummary(
        uuid="GPU-0", name=None, ranks=[0], metrics={"memory_free_bytes": free}, energy_wh=None,
        throttled_pct={}, unavailable={},
    )  # fmt: skip
    node = NodeSummary(node="n", cpu_count=8, duration_s=1, metrics={}, gpus=[gpu], busiest=[])
    return NodeDigest(summary=node, start_ns=0, end_ns=1, system=None, gpus={})
