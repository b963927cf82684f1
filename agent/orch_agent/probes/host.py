"""Probes of the host: CPU time, memory and compilations."""

from __future__ import annotations

import sys
from contextlib import suppress

from orch_agent import memory, threads, torch_compat
from orch_agent.native import thread, time
from orch_agent.probes.base import Probe, Row, Subject

# Counting a process's shared pages walks them all, which gets this share of a core.
_PAGE_WALK_SHARE = 0.005


class CpuTime(Probe):
    """The process's CPU time, and the training thread's wait for a core.

    In a session it also reads both for each step, of the threads that train: on a GPU, backward()
    runs on one of autograd's threads while the training thread sleeps.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._autograd: set[int] | None = None

    def each_second(self, reading: Row) -> None:
        reading["cpu_ns"] = time.process_time_ns()
        if times_ns := threads.times_ns(thread.get_native_id()):
            reading["core_wait_ns"] = times_ns[1]
        if not self.subject.in_session:
            self._autograd = None

    def is_due_each_step(self) -> bool:
        return self.subject.in_session

    def each_step(self, boundary: Row) -> None:
        if self._autograd is None:
            self._autograd = threads.named("pt_autograd_")
        if own := threads.times_ns(thread.get_native_id()):
            others = [times for times in map(threads.times_ns, self._autograd) if times]
            # The kernel's count for a running thread is a scheduler tick behind.
            boundary["cpu_ns"] = time.thread_time_ns() + sum(cpu_ns for cpu_ns, _ in others)
            boundary["runqueue_wait_ns"] = own[1] + sum(wait_ns for _, wait_ns in others)


class HostMemory(Probe):
    """The process's own memory. It is read between steps, when no activation is alive."""

    def each_second(self, reading: Row) -> None:
        reading["host_bytes"] = memory.resident_bytes("self")


class LoaderMemory(Probe):
    """What the rank's `multiprocessing` children have gained since they were first seen.

    A forked child begins with its parent's pages, which would otherwise count again for each. When
    it writes to one, if only to a reference count, it gets a copy, and its resident size stays.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._first_bytes: dict[int, int] = {}
        self._inherited_bytes: dict[int, tuple[int, int]] = {}
        """What each shared with its parent at first, and at the latest look."""
        self._look_at_s = 0.0

    def complete(self, reading: Row) -> None:
        reading["shm_bytes"] = memory.shm_used_bytes()
        children = tuple(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
        with suppress(ValueError):  # The job has closed one of them.
            sizes = {child.pid: memory.resident_bytes(child.pid) or 0 for child in children}
            first = self._first_bytes = {p: self._first_bytes.get(p) or sizes[p] for p in sizes}
            if sizes:
                copied = self._copied_bytes(list(sizes))
                reading["loader_copied_bytes"] = copied
                reading["loader_bytes"] = copied + sum(max(sizes[p] - first[p], 0) for p in sizes)

    def _copied_bytes(self, pids: list[int]) -> int:
        known = self._inherited_bytes = {
            p: n for p, n in self._inherited_bytes.items() if p in pids
        }
        if (began_s := time.monotonic()) >= self._look_at_s:
            cpu_s = time.thread_time()
            for pid in pids:
                if (size := memory.inherited_bytes(pid)) is not None:
                    known[pid] = known.get(pid, (size,))[0], size
            self._look_at_s = began_s + (time.thread_time() - cpu_s) / _PAGE_WALK_SHARE
        return sum(max(first - latest, 0) for first, latest in known.values())


class Compilations(Probe):
    """How many frames torch.compile has compiled."""

    def each_second(self, reading: Row) -> None:
        reading["compilations"] = torch_compat.compilations()


class SkippedUpdates(Probe):
    """How many updates in a row `GradScaler` has skipped, if any."""

    def each_second(self, reading: Row) -> None:
        if self.subject.skipped_updates:
            reading["skipped_updates"] = self.subject.skipped_updates
