"""train.py with named ranges, and with a stand-in GPU that the event `gpu` puts in and takes out.

The stand-in appends to OUT/gpu-calls each call that would have reached CUDA or NVTX.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
import train

import orch_agent


def augment():
    return sum(range(100))


def copied(batch):
    return batch.clone()


def stand_in_gpu(log):
    def note(text):
        with log.open("a") as file:
            print(text, file=file)

    def enable(config, activities):
        note(f"enable {config.state.name} shapes={config.shapes}")
        enabled.append(config)

    def enter_range(name):
        note(f"range {name}")
        return enter(name)

    def disable():
        note("disable")
        enabled.clear()

    enabled = []
    enter = torch.autograd._record_function_with_args_enter
    replacements = {
        "cuda.is_initialized": lambda: True,
        "cuda.is_current_stream_capturing": lambda: False,
        "cuda.device": lambda index: contextlib.nullcontext(),
        "cuda.current_device": lambda: 0,
        "cuda.memory_reserved": lambda index: 0,
        "cuda.synchronize": lambda: None,
        "cuda.profiler.start": lambda: note("cudaProfilerStart"),
        "cuda.profiler.stop": lambda: note("cudaProfilerStop"),
        "autograd.profiler.ProfilerConfig": lambda state, shapes, *_: argparse.Namespace(
            state=state, shapes=shapes
        ),
        "autograd.profiler._enable_profiler": enable,
        "autograd.profiler._disable_profiler": disable,
        "autograd._profiler_enabled": lambda: bool(enabled),
        "autograd._record_function_with_args_enter": enter_range,
    }
    patches = contextlib.ExitStack()
    for name, replacement in replacements.items():
        patches.enter_context(mock.patch(f"torch.{name}", replacement))
    return patches


class Marked(train.Trainer):
    gpu = None

    def step(self, batch):
        if self.asked("gpu"):
            self.gpu = self.gpu.close() if self.gpu else stand_in_gpu(self.out / "gpu-calls")
        with orch_agent.named_range("prepare"):
            batch = copied(batch)
            with orch_agent.named_range("../augment it"):
                augment()
        return super().step(batch)


if __name__ == "__main__":
    train.Trainer = Marked
    options = {"variant": "plain", "compile": False, "workers": 0, "slow_rank": None}
    train.train(argparse.Namespace(out=Path(sys.argv[1]), delay_s=0.02, **options))
