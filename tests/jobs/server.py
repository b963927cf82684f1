"""A model behind a queue of requests.

Usage: server.py OUT [slow] [steps] [flooded] [spells] [spins]

No request comes while OUT holds a file named idle, and one hangs once it holds one named hang.
"""

import contextlib
import queue
import random
import sys
import threading
import time
from pathlib import Path

import torch

OUT, OPTIONS = Path(sys.argv[1]), sys.argv[2:]
BEGAN_S = time.monotonic()
requests = queue.Queue(20)


def ask():
    while True:
        is_lull = "spells" in OPTIONS and (time.monotonic() - BEGAN_S) % 200 > 90
        if not ((OUT / "idle").exists() or is_lull):
            requests.put(1)
        time.sleep(0.01 if "flooded" in OPTIONS else random.uniform(0.1, 0.4))


def decode(model):
    time.sleep(0.008)
    return model(torch.ones(4))


def render():
    until = time.monotonic() + (0.02 if "slow" in OPTIONS else 0.0005)
    while time.monotonic() < until:
        pass
    if (OUT / "hang").exists():
        threading.Event().wait()


def take():
    if "spins" not in OPTIONS:
        return requests.get()
    while True:
        with contextlib.suppress(queue.Empty):
            return requests.get_nowait()
        tidy_up()


def tidy_up():
    for _ in range(20):
        pass


def serve(model):
    with (OUT / "losses-0").open("a", buffering=1) as answers:
        while take():
            for _ in range(4):
                decode(model)
                render()
            print(0, file=answers)
            if "steps" in OPTIONS:
                import orch_agent

                orch_agent.step()


threading.Thread(target=ask, daemon=True).start()
with torch.no_grad():
    serve(torch.nn.Linear(4, 4))
