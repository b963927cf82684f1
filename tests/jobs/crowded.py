"""Two ranks among every kind of process that shares their variables. Usage: crowded.py OUT

The script wraps itself in Python and then in a shell, beside a bystander. It makes a step before
it forks the ranks. Rank 1 has forked and spawned loader workers, a pool and compile workers.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

SHELL = '"$1" -c "import time; time.sleep(600)" & "$@"; true'


def start_helpers():
    from torch._inductor import async_compile, config
    from torch.utils.data import DataLoader

    loaders = [
        iter(DataLoader(range(8), num_workers=1, multiprocessing_context=context))
        for context in ("fork", "spawn")
    ]
    pool = multiprocessing.get_context("fork").Pool(1)
    config.compile_threads = 2
    async_compile.AsyncCompile.process_pool().submit(os.getpid).result()
    assert [next(loader).item() for loader in loaders] == pool.map(abs, [0, 0])
    return loaders, pool


def train(rank, out, optimizer):
    import torch

    os.environ["LOCAL_RANK"] = str(rank)
    torch.distributed.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=2)
    _helpers = start_helpers() if rank == 1 else None
    (out / f"pid-{rank}").write_text(str(os.getpid()))
    with (out / f"losses-{rank}").open("w", buffering=1) as losses:
        while True:
            optimizer.step()
            print(0, file=losses)
            time.sleep(0.02)


def launch(out):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    optimizer.step()
    torch.multiprocessing.start_processes(train, (out, optimizer), 2, start_method="fork")


if __name__ == "__main__":
    if "--wrapped" in sys.argv:
        launch(Path(sys.argv[1]))
    else:
        subprocess.run(["sh", "-c", SHELL, "sh", sys.executable, *sys.argv, "--wrapped"])
