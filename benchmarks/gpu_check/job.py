"""The GPU check's jobs. Usage: job.py OUT WORKLOAD DEVICE

A workload's fault is on while the file OUT/faulty exists. The host runs ahead of the GPU, and waits
for it every few steps. Rank 0 then appends the time, the step and the fault's state to OUT/steps.
The jobs know nothing of orch. On the CPU the same code runs at a much smaller size.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

OUT, DEVICE = Path(sys.argv[1]), torch.device(sys.argv[3])
ON_GPU = DEVICE.type == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float32
WIDE = 4096 if ON_GPU else 128

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SYNC_EVERY = 4

Step = Callable[[bool], torch.Tensor]


def layers(width: int, depth: int, dtype: torch.dtype = HALF) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(DEVICE, dtype)


def rows(count: int = 4 * WIDE, width: int = WIDE, dtype: torch.dtype = HALF) -> torch.Tensor:
    return torch.randn(count, width, device=DEVICE, dtype=dtype)


def training(model: nn.Module, forward: Callable[[bool], torch.Tensor], lr: float = 1e-4) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)

    def step(faulty: bool) -> torch.Tensor:
        loss = forward(faulty).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def eager(wrap: Callable[[nn.Module], Any] = lambda model: model) -> Step:
    """Many small kernels, which is where CUPTI's lasting cost would show."""
    model, batch = layers(128, 40), rows(32, 128)
    run = wrap(model)
    return training(model, lambda _: run(batch))


def reduce_overhead() -> Step:
    """Inductor replays each pass as a CUDA graph."""
    return eager(lambda model: torch.compile(model, mode="reduce-overhead") if ON_GPU else model)


def transformer(
    wrap: Callable[[nn.Module], Any] = lambda model: model, depth: int = 8, parts: int = 1
) -> Step:
    """A healthy model, whose GPU sets the pace."""
    width, length = (1024, 1024) if ON_GPU else (32, 8)
    blocks = (
        nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(depth)
    )
    model = nn.Sequential(*blocks).to(DEVICE)
    run, batch = wrap(model), torch.randn(16 if ON_GPU else 2, length, width, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(_: bool) -> torch.Tensor:
        for part in batch.chunk(min(parts, len(batch))):
            with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
                loss = run(part).float().square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def large() -> Step:
    """A deep model in four micro-batches, with about 90,000 events in a step."""
    return transformer(depth=48 if ON_GPU else 4, parts=4)


def graph() -> Step:
    """The whole step, with the optimizer, as one CUDA graph. The CPU has none, and runs eagerly."""
    step = eager()
    if not ON_GPU:
        return step
    side, whole = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(False)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(whole):
        loss = step(False)

    def replay(_: bool) -> torch.Tensor:
        whole.replay()
        return loss

    return replay


def data_parallel() -> Step:
    """The fault makes rank 1 late."""
    step = transformer(nn.parallel.DistributedDataParallel, depth=2)

    def read_from_slow_disk(faulty: bool) -> torch.Tensor:
        if faulty and RANK == 1:
            time.sleep(0.1)
        return step(faulty)

    return read_from_slow_disk


def leaking() -> Step:
    """The fault makes rank 1 keep a tensor from each step, until its GPU is full."""
    step, kept = transformer(nn.parallel.DistributedDataParallel, depth=1), []

    def keep_logits(faulty: bool) -> torch.Tensor:
        if faulty and RANK == 1:
            kept.append(torch.empty(1 << 28 if ON_GPU else 8, dtype=torch.uint8, device=DEVICE))
            time.sleep(0.02)
        if len(kept) > 40 and not ON_GPU:
            raise torch.OutOfMemoryError("A dry run has no GPU to fill.")
        return step(faulty)

    return keep_logits


def sharded() -> Step:
    from torch.distributed.fsdp import fully_shard

    def shard(model: nn.Module) -> nn.Module:
        for module in (*model.children(), model):
            fully_shard(module)
        return model

    return transformer(shard, depth=2)


def long_step() -> Step:
    """Too many events for the budget that the check gives it."""
    model, batch = layers(128, 40), rows(32, 128)

    def accumulate(_: bool) -> torch.Tensor:
        for _part in range(60):
            model(batch).mean().backward()
        return model(batch)

    return training(model, accumulate)


def slow_backward() -> Step:
    """On a GPU, the hook runs on autograd's thread."""
    model, batch = layers(128, 4), rows(32, 128)

    def clip_slowly(gradient: torch.Tensor) -> None:
        time.sleep(0.04)

    def forward(_: bool) -> torch.Tensor:
        output = model(batch)
        output.register_hook(clip_slowly)
        return output

    return training(model, forward)


def host_bound() -> Step:
    """The fix runs the same rows as one batch."""
    model, batch = layers(WIDE // 4, 8), rows(width=WIDE // 4)
    return training(
        model, lambda faulty: torch.cat([*map(model, batch.chunk(32 if faulty else 1))])
    )


def synchronization() -> Step:
    """Each `item()` lets the GPU run dry while the host prepares the next layer."""
    model, batch = layers(WIDE // 2, 48), rows(width=WIDE // 2)

    def forward(faulty: bool) -> torch.Tensor:
        values = batch
        for layer in model.children():
            values = layer(values)
            if faulty:
                values[0, 0].item()
            sum(range(10_000))
        return values

    return training(model, forward)


def allocator() -> Step:
    model, batch = layers(WIDE, 8), rows()

    def forward(faulty: bool) -> torch.Tensor:
        if faulty:
            torch.cuda.empty_cache()
        return model(batch)

    return training(model, forward)


def memory_copy() -> Step:
    model, pageable = layers(WIDE, 8), rows().cpu()
    pinned = pageable.pin_memory() if ON_GPU else pageable
    return training(
        model, lambda faulty: model((pageable if faulty else pinned).to(DEVICE, non_blocking=True))
    )


def precision() -> Step:
    model, batch = layers(WIDE, 4, torch.float32), rows(WIDE, dtype=torch.float32)

    def forward(faulty: bool) -> torch.Tensor:
        torch.set_float32_matmul_precision("highest" if faulty else "high")
        return model(batch)

    return training(model, forward)


def compilation() -> Step:
    """The compiled function is given a new constant in every step."""
    model, batch, constants = layers(WIDE, 4), rows(), itertools.count()
    run = torch.compile(lambda name: model(batch) * len(name), backend="aot_eager")
    for limit in ("cache_size_limit", "accumulated_cache_size_limit"):
        setattr(torch._dynamo.config, limit, 10**6)
    return training(model, lambda faulty: run(str(next(constants)) if faulty else ""))


def join_group() -> Any:
    """Join the other ranks, and return a group for agreeing on the fault."""
    # With a host id each, NCCL lets ranks share one GPU, over loopback.
    os.environ.update(NCCL_HOSTID=f"host-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if ON_GPU:
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    return dist.new_group(backend="gloo")


def main() -> None:
    side = join_group() if RANKS > 1 else None
    torch.manual_seed(0)
    step = globals()[sys.argv[2]]()
    with (OUT / "steps" if RANK == 0 else Path(os.devnull)).open("w", buffering=1) as log:
        for steps in itertools.count(SYNC_EVERY, SYNC_EVERY):
            faulty = torch.tensor([(OUT / "faulty").exists()], dtype=torch.uint8)
            if side:
                dist.all_reduce(faulty, dist.ReduceOp.MAX, side)
            for _ in range(SYNC_EVERY):
                loss = step(bool(faulty))
            assert loss.isfinite().item()
            print(time.monotonic(), steps, int(faulty), file=log)


if __name__ == "__main__":
    main()
