"""A small job with one ordinary mistake, which its second argument names."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import orch_agent

OUT, MISTAKE, RANK = Path(sys.argv[1]), sys.argv[2], os.environ.get("RANK", "0")


class Paced(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, rows):
        time.sleep(0.012)
        return self.layers(rows)


def shared(*layers):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Paced(*layers))
    return model, torch.optim.SGD(model.parameters(), 1e-3)


def learn(optimizer, output):
    output.pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def regularise(generator):
    fakes = generator(torch.randn(2, 8))
    time.sleep(0.4)
    return fakes


def lazy_penalty():
    (generator, of_generator), (judge, of_judge) = shared(nn.Linear(8, 8)), shared(nn.Linear(8, 1))
    while True:
        for _ in range(4):
            learn(of_judge, judge(generator(torch.randn(2, 8)).detach().requires_grad_()))
            learn(of_generator, generator(torch.randn(2, 8)))
            yield
        learn(of_generator, regularise(generator))


def one_micro_batch(model):
    model(torch.randn(1, 2000)).sum().backward()


def reduces_each_micro_batch():
    model, optimizer = shared(nn.Linear(2000, 2000))
    while True:
        for _ in range(4):
            one_micro_batch(model)
        yield optimizer.step()


def anomaly_mode():
    model = Paced(*(nn.Linear(4, 4) for _ in range(150)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.autograd.set_detect_anomaly(True)
    while True:
        yield learn(optimizer, model(torch.randn(2, 4)))


class Crops(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield self.crop()

    def crop(self):
        done_s = time.thread_time() + 0.06
        while time.thread_time() < done_s:
            pass
        return torch.ones(8)


def one_core():
    os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
    model, optimizer = shared(nn.Linear(8, 1))
    for rows in torch.utils.data.DataLoader(Crops(), num_workers=3):
        yield learn(optimizer, model(rows))


def count_words():
    while True:
        sum(range(10_000))


def busy_thread():
    model, optimizer = shared(*(nn.Linear(8, 8) for _ in range(4)))
    if RANK == "1":
        threading.Thread(target=count_words, name="counter", daemon=True).start()
    while True:
        yield learn(optimizer, model(torch.randn(2, 8)))


def rest():
    time.sleep(1.2)


def quick_steps():
    for busy_s in (2, 0.7, 1.9, 1.1, 1.5):
        done_s = time.monotonic() + busy_s
        while time.monotonic() < done_s:
            sum(range(3000))
            orch_agent.step()
        rest()
    while True:
        sum(range(3000))
        yield orch_agent.step()


with (OUT / f"losses-{RANK}").open("w", buffering=1) as log:
    for _ in globals()[MISTAKE]():
        print(0, file=log)
