"""A job on the stand-in GPU, at the pace of one that was recorded on an H100.

The recording gives each step's length on the GPU, the host's own time, the steps after which the
host waits, and the allocator's counters. It takes train.py's events.
"""

import argparse
import csv
import itertools
import os
import sys
import time
from pathlib import Path

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--recording", default="mlp-runs-ahead")
parser.add_argument("--kernels", type=int, default=52, help="in a step")
parser.add_argument("--sync-every", type=int, help="0 for never; by default, as recorded")
parser.add_argument("--graph", action="store_true", help="replay the whole step")
parser.add_argument("--late", action="store_true", help="load the agent after CUDA has started")
parser.add_argument("--host-bound", action="store_true")
parser.add_argument("--allocates", action="store_true")
parser.add_argument("--slow-rank", type=int)
parser.add_argument("--slow-s", type=float, default=0.08)
args = parser.parse_args()
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

# From such a folder, orch takes the stand-in's frames for a library's, as it does torch's.
library = args.out / f"library-{RANK}" / "site-packages"
library.mkdir(parents=True)
(library / "stand_in").symlink_to(Path(__file__).with_name("stand_in"))
sys.path.insert(0, str(library))

import train  # noqa: E402
from stand_in import cuda as stand_in  # noqa: E402

cuda = stand_in.install(args.out, RANK, RANKS)
cuda.is_initialized = args.late
__import__("orch_agent.auto")
cuda.is_initialized = True


class Recording:
    def __init__(self, name):
        path = Path(__file__).parents[1] / "recordings" / name / "device-steps-0.csv"
        rows = [{k: float(v) for k, v in row.items()} for row in csv.DictReader(path.open())]
        # After the warm-up, and before the first capture.
        pairs = list(itertools.pairwise(rows[8:28]))
        self.gpu_s = [b["device_s"] - a["device_s"] for a, b in pairs]
        waits = [i for i, (_, b) in enumerate(pairs) if b["device_s"] - b["host_s"] < 0.002]
        self.sync_every = waits[1] - waits[0]
        quickest_s = min(b["host_s"] - a["host_s"] for a, b in pairs)
        # A host that waits in every step shows no time of its own.
        self.host_s = quickest_s if self.sync_every > 1 else quickest_s / 2
        columns = {"allocated": "allocated", "peak": "peak_allocated", "reserved": "reserved"}
        self.memory = {key: int(rows[-1][column]) for key, column in columns.items()}


class Pace:
    """A test may change these."""

    recording = Recording(args.recording)
    kernels, host_s, gpu_s = args.kernels, recording.host_s, None
    if args.host_bound:
        host_s, gpu_s = 0.02, 0.0005
    sync_every = recording.sync_every if args.sync_every is None else args.sync_every
    slow_s = args.slow_s * (args.slow_rank == RANK)
    lengths_s = itertools.cycle(recording.gpu_s)
    kernel_ns = 0


def run(name, share):
    """Launch a share of the step's kernels, and take the host's time for them."""
    for _ in range(max(round(Pace.kernels * share), 1)):
        due_ns = time.monotonic_ns() + round(Pace.host_s * 1e9 / Pace.kernels)
        cuda.operator(name, Pace.kernel_ns)
        cuda.gpu.spinner.wait(due_ns - time.monotonic_ns())


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        run("aten::mm", 0.3 / Model.LAYERS)
        context.saved = args.allocates and cuda.allocator.allocate(2 << 30)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        run("aten::mm", 0.6 / Model.LAYERS)
        return gradient


class Block(torch.nn.Module):
    def forward(self, values):
        return Layer.apply(values)


class Model(torch.nn.Sequential):
    LAYERS = 4


class Optimizer(torch.optim.Optimizer):
    def step(self):
        run("aten::_fused_adamw_", 0.1)


def read_from_slow_disk():
    time.sleep(Pace.slow_s)


def keep_logits():
    Memory.kept.append(cuda.allocator.allocate(Memory.leak_bytes))


class Memory:
    """With --allocates, the step's tensors take blocks, and a test may make it keep some."""

    leak_bytes, kept = 0, []


class OnGpu(train.Trainer):
    def __init__(self):
        super().__init__(argparse.Namespace(out=args.out, variant="inference", compile=False))
        self.model = Model(*(Block() for _ in range(Model.LAYERS)))
        self.optimizer = Optimizer([stand_in.Parameter(torch.zeros(1))], {})
        self.batch, self.graph = torch.ones(1, requires_grad=True), None
        self.scope |= {"cuda": cuda, "calls": cuda.calls, "Pace": Pace}
        self.scope["Memory"] = Memory
        if args.allocates:
            (weight,) = self.optimizer.param_groups[0]["params"]
            Memory.kept.append(block := cuda.allocator.allocate(4 << 30))
            weight.data_ptr = block.data_ptr
            self.optimizer.state[weight]["moments"] = cuda.allocator.allocate(8 << 30)
        else:
            cuda.memory[stand_in.INDEX].update(Pace.recording.memory)

    def compute(self):
        Pace.kernel_ns = round((Pace.gpu_s or next(Pace.lengths_s)) * 1e9 / Pace.kernels)
        self.model(self.batch).sum().backward()
        if RANKS > 1:
            cuda.all_reduce(500_000)
        self.optimizer.step()

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        self.compute()
        self.graph.capture_end()

    def train(self, losses):
        for number in itertools.count(1):
            cuda.note("step")
            self.events()
            if Pace.slow_s:
                read_from_slow_disk()
            if Memory.leak_bytes:
                keep_logits()
            self.graph.replay() if self.graph else self.compute()
            if Pace.sync_every and number % Pace.sync_every == 0:
                cuda.item()
            print(0, file=losses)


if __name__ == "__main__":
    if RANKS > 1:
        train.join_group()
        dist.barrier()
    trainer = OnGpu()
    if args.graph:
        trainer.capture()
    trainer.train((args.out / f"losses-{RANK}").open("w", buffering=1))
