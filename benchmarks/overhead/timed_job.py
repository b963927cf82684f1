"""A loop of OPERATORS small operators a step, which prints when each step ends.

With `plain`, it instead traces 20 steps itself and prints how long stopping and exporting took.
"""

import sys
import tempfile
import time

import torch

weights = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([weights])
tensor = torch.ones(2)


def step():
    for _ in range(int(sys.argv[1])):
        tensor.add(tensor)
    optimizer.step()


if sys.argv[2:] == ["plain"]:
    with tempfile.TemporaryDirectory() as scratch:
        profile = torch.profiler.profile()
        profile.start()
        for _ in range(20):
            step()
        began_s = time.monotonic()
        profile.stop()
        profile.export_chrome_trace(f"{scratch}/trace.json")
        print(time.monotonic() - began_s)
else:
    while True:
        step()
        print(time.monotonic(), flush=True)
