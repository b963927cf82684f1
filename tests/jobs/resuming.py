"""A job that starts slowly, fails at step 40 of its first launch, and resumes from step 25."""

import os
import time


def import_heavy_libraries():
    time.sleep(2)


import_heavy_libraries()

import torch  # noqa: E402


def build_index():
    time.sleep(3)


is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
build_index()
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(0 if is_first else 25, 60):
    if is_first and step == 40:
        raise RuntimeError("ECC error")
    time.sleep(0.05)
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
