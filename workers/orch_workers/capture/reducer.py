"""Reduces spooled folders to digests, in processes of their own at low CPU priority.

A process keeps a trace's memory, and any crash on a hostile file, away from the worker.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from orch_storage import layout
from orch_storage.files import write_whole
from orch_workers.host import limits
from orch_workers.host.children import Child, dying_with_parent
from orch_workers.host.own import python_module

_NICENESS = 10
_TIMEOUT_S = 300
# The job needs most of the cores.
_SHARE_OF_CORES = 4
# What the largest trace that a session allows by default takes to reduce.
_BYTES_EACH = 1 << 30
_LOADED_FIRST = ("orch_analysis.reduce.rank", "orch_workers.samplers.registry", "pyarrow.parquet")


class Reducers:
    """The processes that reduce one session's ranks. They end with the thread that starts them."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._processes: list[Child] = []

    def start(self) -> None:
        """Have them load their code, or go on with that after `suspend`."""
        command = dying_with_parent(python_module(__name__))
        single_threaded = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self._processes = self._processes or [
            subprocess.Popen(command, stdin=subprocess.PIPE, env=single_threaded)
            for _ in range(min(max(self._ranks, 1), how_many_at_once()))
        ]
        self._signal(signal.SIGCONT)

    def suspend(self) -> None:
        self._signal(signal.SIGSTOP)

    def begin(self, folders: list[Path]) -> None:
        """Set them to work. Until `finish`, a rank's record may still gain later steps."""
        self.start()
        for at, process in enumerate(self._processes):
            assert process.stdin
            share = [os.fspath(folder) for folder in folders[at :: len(self._processes)]]
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(share).encode() + b"\n")
                process.stdin.flush()

    def finish(self) -> None:
        """Write a digest into each folder. If one fails, the merge tries again and reports why."""
        for process in self._processes:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIMEOUT_S)
        self.close()

    def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def how_many_at_once() -> int:
    """Return how many reducers fit in the job's spare cores, and in the worker's own cgroup."""
    spare = len(os.sched_getaffinity(0)) // _SHARE_OF_CORES
    return max(1, min(spare, limits.cores(), limits.free_bytes() // _BYTES_EACH))


def make_digest(folder: Path) -> bytes:
    """Return the encoded digest of a node's or a rank's folder."""
    return _begin_digest(folder)()


def _begin_digest(folder: Path) -> Callable[[], bytes]:
    """Do the slow part of `make_digest`, and return a function that does the rest."""
    # Imported here, so that only the process that reduces pays for numpy.
    if folder.name.startswith(layout.NODE_PREFIX):
        from orch_analysis.reduce.metrics import encode_node_digest, reduce_node
        from orch_workers.samplers.registry import SAMPLERS

        reducers = [kind.reduce for kind in SAMPLERS.values() if kind.reduce]
        return functools.partial(encode_node_digest, reduce_node(folder, reducers))
    from orch_analysis.reduce.digest import encode_digest
    from orch_analysis.reduce.rank import add_later_steps, reduce_rank

    digest = reduce_rank(folder)

    def finish() -> bytes:
        add_later_steps(digest, folder)
        return encode_digest(digest)

    return finish


def _main() -> None:
    """Reduce the folders on the first line of the input, and write their digests at its end."""
    os.nice(_NICENESS)
    gc.disable()
    for module in _LOADED_FIRST:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    begun = {}
    for folder in map(Path, json.loads(sys.stdin.readline() or "[]")):
        with contextlib.suppress(Exception):
            begun[folder] = _begin_digest(folder)
    sys.stdin.read()
    for folder, finish in begun.items():
        with contextlib.suppress(Exception):
            write_whole(folder / layout.DIGEST, finish())
    # Python's own exit would take a tenth of a second, for which the verdict would wait.
    os._exit(0)


if __name__ == "__main__":
    _main()
