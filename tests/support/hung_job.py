"""A DDP job that hangs on request: rank 1 acts on the word in the file `order`.

It runs in the folder that holds that file. Each rank makes a file when it has trained.
A fault that waits on the pipe `gate` ends when the pipe is opened for writing.
"""

import ctypes
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def block():
    os.close(os.open("gate", os.O_RDONLY))


def hold_gil():
    os.close(ctypes.PyDLL(None).open(b"gate", os.O_RDONLY))


def fork_helper():
    """Like a loader worker, it keeps the rank's connections open after the rank has died."""
    if os.fork() == 0:
        Path("/proc/self/comm").write_text("pt_data_worker")
        time.sleep(600)
        os._exit(0)


def take_order():
    if dist.get_rank() != 1 or not Path("order").exists():
        return None
    return Path("order").rename("obeyed").read_text()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    metrics = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if rank == 1:
        fork_helper()
    pause_s = 0.02
    for step in range(10**6):
        order = take_order()
        if order == "block":
            block()
        if order == "gil":
            hold_gil()
        pause_s = {"slow": 3, "fast": 0.02}.get(order, pause_s)
        time.sleep(pause_s)
        loss = model(torch.ones(2, 8)).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if order != "skip":
            dist.all_reduce(loss.detach(), group=metrics)
        if step == 5:
            Path(f"trained-{rank}").touch()


if __name__ == "__main__":
    main()
