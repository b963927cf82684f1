"""Trains in steps of 100 ms, and prints the CPU time that the idle agent takes, in us a step.

Usage: history_job.py STEPS. It prints the history thread's time, the optimizer hook's without
`take_reading`, that function's, and the depth of the training thread's stack.
"""

import inspect
import os
import sys
import time
from collections import Counter

os.environ |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "ORCH_JOB": "history-cost"}
os.environ.pop("ORCH_HISTORY", None)

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

import orch_agent
from orch_agent import threads
from orch_agent.probes.registry import Probes

STEP_S, WARM_UP_STEPS = 0.1, 20
# Each level of modules is three frames, and each block gives the samples another stack.
LEVELS, BLOCKS = 19, 4
spent_ns = Counter()


class Block(nn.Linear):
    depth = 0

    def forward(self, x):
        Block.depth = Block.depth or len(inspect.stack(0))
        time.sleep(0.9 * STEP_S / BLOCKS)
        return super().forward(x)


def nested(module, levels):
    return nested(nn.Sequential(module), levels - 1) if levels else module


def timed(name, function):
    def call(*args):
        began_ns = time.thread_time_ns()
        function(*args)
        spent_ns[name] += time.thread_time_ns() - began_ns

    return call


def history_thread_ns():
    (thread,) = threads.named("orch-history")
    return threads.times_ns(thread)[0]


def train(steps):
    for _ in range(steps):
        end_s = time.monotonic() + STEP_S
        optimizer.zero_grad()
        model(next(batches)).sum().backward()
        time.sleep(max(end_s - time.monotonic(), 0))
        optimizer.step()


orch_agent._autoload()
assert hooks
hooks.update({key: timed("hook", hook) for key, hook in hooks.items()})
Probes._take_reading = timed("reading", Probes._take_reading)

steps = int(sys.argv[1])
rows = torch.zeros(steps + WARM_UP_STEPS, 8)
batches = iter(torch.utils.data.DataLoader(rows, num_workers=2, multiprocessing_context="fork"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = nn.Sequential(*(nested(Block(8, 8), LEVELS - n) for n in range(BLOCKS)))
optimizer = torch.optim.SGD(model.parameters(), lr=0)

train(WARM_UP_STEPS)
spent_ns.clear()
before_ns = history_thread_ns()
train(steps)
times_ns = (
    history_thread_ns() - before_ns,
    spent_ns["hook"] - spent_ns["reading"],
    spent_ns["reading"],
)
assert all(times_ns)
print(*(time_ns / steps / 1000 for time_ns in times_ns), Block.depth)
