"""The GPU: a queue of work, which the host runs ahead of and spins on."""

import ctypes
import mmap
import os
import subprocess
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from time import monotonic_ns

QUEUE_LENGTH = 1024
LATENCY_NS, POLL_NS = 5_000, 200_000
_SLOTS = 4096


class Spinner:
    """`wait` lets go of the GIL, as a CUDA call does. `hold` keeps it, as Kineto does."""

    def __init__(self, folder):
        library = folder / f"spin-{os.getpid()}.so"
        source = Path(__file__).with_name("spin.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.wait, self.hold = ctypes.CDLL(library).spin, ctypes.PyDLL(library).spin
        self.wait.argtypes = self.hold.argtypes = [ctypes.c_longlong]


@dataclass(slots=True, eq=False)
class Work:
    """A kernel, or with no name an event. It has an end once all that it waits for is known."""

    name: str | None
    duration_ns: int
    launched_ns: int
    correlation: int = 0
    collective: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None


class Fabric:
    """Tells each rank when the others' GPUs reach a collective, through a shared file.

    A GPU goes on while its host sleeps. So a rank posts, as it launches a collective, both when it
    would arrive if it had never waited, and how much work it has after the previous one.
    """

    def __init__(self, folder, rank, ranks):
        self._rank, self._ranks = rank, ranks
        with (folder / "fabric").open("a+b") as file:
            file.truncate(8 * 3 * _SLOTS * ranks)
            self._posts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def post(self, number, ready_ns, work_ns):
        at = self._at(number, self._rank)
        self._posts[at + 1], self._posts[at + 2] = ready_ns, work_ns
        self._posts[at] = number

    def last_arrival_ns(self, number, previous_end_ns):
        posts = [self._posts[(at := self._at(number, r)) : at + 3] for r in range(self._ranks)]
        if any(post[0] != number for post in posts):
            return None
        return max(max(ready_ns, previous_end_ns + work_ns) for _, ready_ns, work_ns in posts)

    def _at(self, number, rank):
        return 3 * (number % _SLOTS * self._ranks + rank)


class Gpu:
    def __init__(self, folder, rank=0, ranks=1):
        self.spinner, self._fabric = Spinner(folder), Fabric(folder, rank, ranks)
        self.pending = deque()
        self.last = None
        self._unplaced = deque()
        self._free_ns = self._collective_end_ns = 0
        self._collectives = self._ready_ns = self._work_ns = 0

    def push(self, name, duration_ns=0, correlation=0, is_collective=False):
        """Queue some work. It blocks while the queue is full."""
        if len(self.pending) >= QUEUE_LENGTH:
            self.wait_for(self.pending[-QUEUE_LENGTH])
            while self.pending and self.is_done(self.pending[0]):
                self.pending.popleft()
        work = self.last = Work(name, duration_ns, monotonic_ns(), correlation)
        self._ready_ns = max(self._ready_ns, work.launched_ns + LATENCY_NS)
        if is_collective:
            work.collective = self._collectives = self._collectives + 1
            self._fabric.post(work.collective, self._ready_ns, self._work_ns)
            self._ready_ns = self._work_ns = 0
        else:
            self._ready_ns += duration_ns
            self._work_ns += duration_ns
        self.pending.append(work)
        self._unplaced.append(work)
        return work

    def is_done(self, work):
        if work is not None and work.end_ns is None:
            self._place()
        return work is None or (work.end_ns is not None and work.end_ns <= monotonic_ns())

    def wait_for(self, work):
        while not self.is_done(work):
            self.spinner.wait(work.end_ns - monotonic_ns() if work.end_ns else POLL_NS)

    def _place(self):
        while self._unplaced:
            work = self._unplaced[0]
            work.start_ns = began_ns = max(self._free_ns, work.launched_ns + LATENCY_NS)
            if work.collective:
                began_ns = self._fabric.last_arrival_ns(work.collective, self._collective_end_ns)
                if began_ns is None:
                    return
                self._collective_end_ns = began_ns + work.duration_ns
            self._free_ns = work.end_ns = began_ns + work.duration_ns
            self._unplaced.popleft()
