"""Prints what the idle agent adds to `import torch`, in ms, and to a step, in us."""

import os
import time
import timeit

os.environ |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "ORCH_JOB": "idle"}

import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks


class DoesNothing(torch.optim.Optimizer):
    def step(self):
        pass


# The same two things that torch's entry point does, apart from torch's own far noisier import.
began_s = time.perf_counter()
__import__("orch_agent")._autoload()
import_ms = (time.perf_counter() - began_s) * 1000

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
optimizer = DoesNothing([torch.zeros(1)], {})
ours = dict(hooks)
assert ours
step_us = {True: [], False: []}
for is_on in (True, False) * 40:
    hooks.clear()
    hooks.update(ours if is_on else {})
    step_us[is_on].append(timeit.timeit(optimizer.step, number=1000) * 1000)
print(import_ms, min(step_us[True]) - min(step_us[False]))
