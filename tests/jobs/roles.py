"""Two learners that wait for three samplers. Usage: roles.py OUT LINK SHAPE START PORT

LINK is pipe, queue, socket or group. SHAPE says who is slow: one sampler, each in turn, all, or a
learner. Sampler 1 hangs once OUT holds a file named hang.
"""

import multiprocessing
import os
import random
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

OUT, LINK, SHAPE, START, PORT = Path(sys.argv[1]), *sys.argv[2:6]
SAMPLERS, UPDATES, TOKEN_S = 3, 3, 0.01


def tokens(sampler, batch):
    if SHAPE == "uneven":
        return min(int(8 * random.paretovariate(1.2)), 1200)
    slow = {"one": [1], "turns": [batch % SAMPLERS], "all": range(SAMPLERS)}.get(SHAPE, [])
    return 70 if sampler in slow else 10


def next_token(model):
    time.sleep(TOKEN_S)
    return model(torch.ones(4))


def call_tool():
    threading.Event().wait()


def score():
    time.sleep(0.4)


def join(rank):
    size = 2 + SAMPLERS * (LINK == "group")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=PORT)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    return dist.new_group([0, 1])


def send(end):
    {"queue": lambda: end[1].put(1), "socket": lambda: end.send(b"1")}.get(
        LINK, lambda: end.send(1)
    )()


def receive(end):
    if LINK == "queue":
        return end[0].get()
    return end.recv(1) if LINK == "socket" else end.recv()


def sample(number, end):
    if LINK == "group":
        join(2 + number)
    model = torch.nn.Linear(4, 4)
    for batch in range(10**9):
        dist.barrier() if LINK == "group" else receive(end)
        with torch.no_grad():
            for _ in range(tokens(number, batch)):
                next_token(model)
        if number == 1 and (OUT / "hang").exists():
            call_tool()
        dist.barrier() if LINK == "group" else send(end)


def learn(rank, ends):
    group = join(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with (OUT / f"losses-{rank}").open("a", buffering=1) as losses:
        while True:
            for action in (send, receive):
                dist.barrier() if LINK == "group" else list(map(action, ends))
            if SHAPE == "learner":
                score()
            for _ in range(UPDATES):
                time.sleep(0.02)
                model(torch.ones(4)).sum().backward()
                optimizer.step()
                print(0, file=losses)


def link(context):
    if LINK == "queue":
        there, back = context.Queue(), context.Queue()
        return (back, there), (there, back)
    return socket.socketpair() if LINK == "socket" else context.Pipe()


if __name__ == "__main__":
    context = multiprocessing.get_context(START)
    ours, theirs = zip(*(link(context) for _ in range(SAMPLERS)), strict=True)
    work = [(learn, (0, ours)), (learn, (1, ())), *((sample, one) for one in enumerate(theirs))]
    processes = [context.Process(target=target, args=args) for target, args in work]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
