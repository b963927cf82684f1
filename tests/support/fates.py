"""Runs tests/jobs/fated.py to its end, on one node or several, with no service."""

import secrets
import subprocess
import sys
from typing import NamedTuple

import orch
from tests.support.live import JOBS
from tests.support.processes import ORCH, end_tree, free_port, wait_for


class Fate(NamedTuple):
    name: str
    statuses: list[int]
    logs: list[str]
    history: orch.JobHistory


def meet_fate(out, way, rank, step, *, nodes=(2,), timeout_s=120, script=JOBS / "fated.py"):
    """`nodes` has the number of ranks on each."""
    name, port, store = f"job-{secrets.token_hex(4)}", free_port(), out / "store"
    paths = [out / f"log-{node}" for node in range(len(nodes))]
    processes = []
    for node, ranks in enumerate(nodes):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += [f"--nnodes={len(nodes)}", f"--node-rank={node}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        words = [script, out, way, *map(str, (rank, step, timeout_s))]
        with paths[node].open("w") as log:
            command = [*ORCH, "run", "--job", name, "--store", store, "--", *launcher, *words]
            processes.append(subprocess.Popen(command, stdout=log, stderr=log))
    try:
        # A launcher whose ranks hang or have left waits for minutes, until a scheduler stops it.
        wait_for(lambda: any(one.poll() is not None for one in processes), "the job's end")
        for process in processes:
            try:
                process.wait(4)
            except subprocess.TimeoutExpired:
                process.terminate()
        statuses = [process.wait(60) for process in processes]
    finally:
        for process in processes:
            end_tree(process)

    def stored():
        history = orch.Client(store=store).history(name)
        return "last seen" not in history.ending and history

    logs = [path.read_text(errors="replace") for path in paths]
    return Fate(name, statuses, logs, wait_for(stored, "the record", 20))
