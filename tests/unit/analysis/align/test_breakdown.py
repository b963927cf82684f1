"""The tree of modules and the FLOP/s of a GPU trace."""

import pytest
from pytest import approx

from orch_analysis.merge import merge
from orch_analysis.reduce.rank import reduce_trace
from tests.support import kineto
from tests.support.kineto import START_US, event, launch

NODE = "autograd::engine::evaluate_function: MmBackward0"


def summary(gpu="NVIDIA H100 80GB HBM3", dtype="c10::BFloat16", kernel="gemm"):
    """Two steps of 10 ms over four layers. Layer 2's backward kernel takes 2 ms, and others 0.2."""
    events = []
    for step in range(2):
        at = START_US + 10_000 * step
        events.append(event(f"ProfilerStep#{step}", at, 10_000, "user_annotation"))
        events.append(event("nn.Module: Net", at + 100, 2000, "user_annotation"))
        for layer in range(4):
            start, number = at + 200 + 400 * layer, 10 * step + layer
            facts = {"Sequence_number": number, "Input_Dims": [[1]], "flops": 10**10}
            events += [
                event(f"nn.Module: layers.{layer} (Block)", start, 300, "user_annotation"),
                # As under autocast.
                event("aten::mm", start + 10, 100, **facts, Input_type=["float"]),
                event("aten::mm", start + 20, 80, **facts, Input_type=[dtype]),
                *launch(kernel, start + 30, start + 50, 100, 100 + number),
            ]
            start = at + 3000 + 500 * (3 - layer) + 2000 * (layer < 2)
            events += [
                event(NODE, start, 400, tid=101, Sequence_number=number),
                event("aten::attention", start + 10, 100, tid=101),
                event(
                    "cudaLaunchKernel",
                    start + 20,
                    5,
                    "cuda_runtime",
                    tid=101,
                    correlation=number + 1,
                ),
                event(
                    "flash",
                    start + 50,
                    2000 if layer == 2 else 200,
                    "kernel",
                    0,
                    7,
                    correlation=number + 1,
                ),
            ]
    data = kineto.document(events, world_size=1, deviceProperties=[{"name": gpu}])
    return merge([reduce_trace(kineto.read(data), 0)])


def test_layers_are_folded_but_for_one_that_differs():
    rows = [
        (
            m.depth,
            m.name,
            m.count,
            m.forward_ms,
            m.backward_ms,
            m.device_forward_ms,
            m.device_backward_ms,
        )
        for m in summary().modules
    ]

    assert rows[:3] == [
        (0, "Net", 1, 2.0, 1.6, 0.4, 2.6),
        (1, "layers.[0-1, 3] (Block)", 3, 0.9, 1.2, 0.3, 0.6),
        (1, "layers.2 (Block)", 1, 0.3, 0.4, 0.1, 2.0),
    ]
    assert rows[3][:2] == (0, "(outside any module)")


def test_flops_count_each_product_once_and_name_what_has_no_count():
    flops = summary().flops

    assert (flops.per_step, flops.per_second) == (4e10, approx(4e12, rel=0.02))
    assert [(o.name, o.ms, o.per_second, o.peak_pct) for o in flops.operators] == [
        ("aten::attention", 2.6, None, None),
        ("aten::mm", 0.4, 1e14, 10.1),
    ]
    assert flops.peak_pct is None


@pytest.mark.parametrize(
    ("options", "peak_pct"),
    [
        ({"dtype": "float", "kernel": "sm90_xmma_gemm_f32f32_tf32f32_f32"}, 20.2),
        ({"dtype": "float"}, None),
        ({"gpu": "NVIDIA RTX A1000"}, None),
    ],
)
def test_a_share_of_the_peak_needs_the_gpu_and_the_precision(options, peak_pct):
    assert summary(**options).flops.operators[1].peak_pct == peak_pct
