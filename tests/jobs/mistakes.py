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


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [b"%4000d" % number for number in range(80_000)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return float(len(self.rows[index]))


def copy_on_write():
    model = Paced(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for batch in torch.utils.data.DataLoader(Rows(), 32, shuffle=True, num_workers=2):
        yield learn(optimizer, model(batch.float()))


def skipped_updates():
    (model, optimizer), scaler = shared(nn.Linear(8, 1)), torch.amp.GradScaler("cpu", 2)
    for step in range(10**9):
        scaler.scale(model(torch.ones(4, 8) * (1e30 if step == 20 else 1)).pow(2).mean()).backward()
        scaler.step(optimizer)
        yield scaler.update()


def load_fused_ops():
    from torch.utils.file_baton import FileBaton

    FileBaton(str(OUT / "log")).wait()


def stale_lock():
    shared(nn.Linear(8, 1))
    yield from range(20)
    load_fused_ops()


def validate(model):
    with torch.no_grad():
        model(torch.ones(4, 8))


def validation_on_rank_0():
    model, optimizer = shared(nn.BatchNorm1d(8))
    for _ in range(30):
        yield learn(optimizer, model(torch.ones(4, 8)))
    if RANK == "0":
        validate(model)
    torch.distributed.barrier()


class Unshareable:
    """Fails on its way out of a worker, where and as a tensor does that finds /dev/shm full."""

    def __reduce__(self):
        raise RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)")


def full_shm():
    rows = [*range(30), Unshareable()]
    for _ in torch.utils.data.DataLoader(rows, num_workers=1, collate_fn=list):
        yield orch_agent.step()


with (OUT / f"losses-{RANK}").open("w", buffering=1) as log:
    for _ in globals()[MISTAKE]():
        print(0, file=log)
