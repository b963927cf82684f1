"""A loop of OPERATORS small operators a step, which prints when each step ends.

With `plain`, it instead traces 20 steps itself and prints how long stopping and exporting took.
With `parts N`, it traces them in N captures, by torch's cheapest calls and with nothing else of
orch's, and prints the longest pause and the sum of all.
"""

import sys
import tempfile
import time

import torch

from orch_agent.profilers.kineto import KinetoSession

weights = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([weights])
tensor = torch.ones(2)


def step():
    for _ in range(int(sys.argv[1])):
        tensor.add(tensor)
    optimizer.step()


def timed_s(action, *args):
    began_s = time.monotonic()
    action(*args)
    return time.monotonic() - began_s


def capture_pauses_s(steps, path):
    session = KinetoSession(cuda=False)
    start_s = timed_s(session.start)
    for _ in range(steps):
        step()
    stop_s = timed_s(session.stop)
    return start_s, stop_s, timed_s(session.result.save, path), timed_s(session.free)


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
elif sys.argv[2:3] == ["parts"]:
    parts = int(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        capture_pauses_s(0, f"{scratch}/first.json")
        pauses_s = [
            s for n in range(parts) for s in capture_pauses_s(20 // parts, f"{scratch}/{n}")
        ]
    print(max(pauses_s), sum(pauses_s))
else:
    while True:
        step()
        print(time.monotonic(), flush=True)
