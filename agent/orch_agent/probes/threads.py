"""A probe of what competes with the training thread, and of the cores that it may use."""

from __future__ import annotations

from typing import Any

from orch_agent import cgroups, threads, torch_state
from orch_agent.native import posix, thread, time
from orch_agent.probes.base import Probe, Row, Subject


class Threads(Probe):
    """Takes stock as a session begins. Affinity and torch's thread count are a thread's own."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.setup: dict[str, str] = {}
        self._is_taken = False
        self._since_ns = 0
        self._others: list[tuple[str, int, int, int]] = []

    def each_second(self, reading: Row) -> None:
        was_taken, self._is_taken = self._is_taken, self.subject.in_session
        if was_taken or not self._is_taken:
            return
        found = threads.of_job()
        others = [one for ident, one in found.items() if ident != thread.get_ident()]
        self._since_ns = reading["time_ns"]
        # Only numbers and names are kept, so that no object of the job's lives longer.
        self._others = [(str(t.name), t.ident, t.native_id, _cpu_ns(t.native_id)) for t in others]
        quota = min(cgroups.cpu_quotas(), default=None)
        self.setup = {
            "CPU affinity": str(len(posix.sched_getaffinity(0))),
            "CPU quota": "none" if quota is None else f"{quota:g}",
            "Python threads": str(len(found)),
        }
        if torch := torch_state.loaded():
            self.setup["torch threads"] = str(torch.get_num_threads())

    def others(self) -> list[dict[str, Any]]:
        """Return the job's other Python threads that have run since the latest session began."""
        elapsed_ns = time.monotonic_ns() - self._since_ns
        return [
            {"name": name, "ident": ident, "cpu_cores": cpu_ns / elapsed_ns}
            for name, ident, native_id, before_ns in self._others
            if (cpu_ns := _cpu_ns(native_id) - before_ns) > 0
        ]


def _cpu_ns(native_id: int) -> int:
    return (threads.times_ns(native_id) or (0, 0))[0]
