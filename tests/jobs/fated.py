"""A DDP job of which one rank ends at a set step. Usage: fated.py OUT WAY RANK STEP [TIMEOUT_S]"""

import ctypes
import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

OUT, WAY, CULPRIT, AT = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
TIMEOUT_S = float(sys.argv[5]) if sys.argv[5:] else 120


class Unprintable(Exception):
    def __str__(self):
        raise TypeError("no text")


def raises():
    raise KeyError("label")


def raises_unprintable():
    raise Unprintable("shard 7")


def raises_in_clean_up():
    try:
        raises()
    finally:
        dist.barrier()


def exits_after_a_debugger():
    try:
        raises()
    except KeyError as error:
        sys.last_value = error
    sys.exit(3)


def blocks():
    time.sleep(3600)


WAYS = {
    **{way.__name__: way for way in (raises, raises_unprintable, raises_in_clean_up)},
    **{way.__name__: way for way in (exits_after_a_debugger, blocks)},
    "exits": lambda: sys.exit(3),
    "exits_early": lambda: sys.exit(0),
    "exits_at_once": lambda: os._exit(1),
    "exits_in_a_library": lambda: ctypes.CDLL(None).exit(1),
    "segfaults": lambda: ctypes.string_at(0),
    "aborts": os.abort,
    "is_killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "is_terminated": lambda: os.kill(os.getpid(), signal.SIGTERM),
}

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer, rank = torch.optim.SGD(model.parameters(), 0.01), dist.get_rank()
# As torchtitan does, once the slow start is over.
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=TIMEOUT_S))
with (OUT / f"losses-{rank}").open("w", buffering=1) as log:
    for step in range(AT + 20):
        time.sleep(0.01)
        if (rank, step) == (CULPRIT, AT):
            WAYS[WAY]()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        print(0, file=log)
dist.destroy_process_group()
