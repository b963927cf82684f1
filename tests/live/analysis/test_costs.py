"""The operations that orch counts in a real trace, beside torch's own count."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import orch

LAYERS = {
    "strided": (lambda: nn.Conv2d(4, 8, 3, stride=2, padding=1), (2, 4, 17, 20)),
    "dilated": (lambda: nn.Conv1d(4, 8, 5, dilation=3), (2, 4, 50)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 8, 4, stride=2), (2, 4, 9, 9)),
    "volume": (lambda: nn.Conv3d(2, 4, 3), (1, 2, 6, 7, 8)),
    "linear": (lambda: nn.Linear(16, 24), (3, 5, 16)),
}


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_operations_are_counted_once(tmp_path, name, checkpoints):
    make, shape = LAYERS[name]
    model, data = (
        nn.Sequential(make(), nn.GELU()),
        torch.randn(shape, requires_grad=name != "strided"),
    )
    with FlopCounterMode(display=False) as counter:
        model(data).sum().backward()

    with torch.profiler.profile(record_shapes=True) as profiler:
        for step in range(2):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                output = (
                    checkpoint(model, data, use_reentrant=False) if checkpoints else model(data)
                )
                output.sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    assert orch.analyze(tmp_path).flops.per_step == counter.get_total_flops()
