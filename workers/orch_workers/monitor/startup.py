"""Adds up where a rank's time goes until its first step, from stacks that are taken meanwhile."""

from orch_analysis.hang.failures import location_of
from orch_analysis.schema.history import StartupRecord
from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import communication_call

_MAX_LINES = 200
# A sample stands for the time since the one before, but the first only for this much.
_FIRST_NS = 500_000_000


class StartupSamples:
    def __init__(self, started_ns: int) -> None:
        self.record = StartupRecord(started_ns=started_ns, until_ns=started_ns)
        self._latest: Stack | None = None

    def add(self, time_ns: int, stack: Stack) -> None:
        """Add the time since the last sample, half to its stack and half to this one."""
        gap_ns, self.record.until_ns = max(time_ns - self.record.until_ns, 0), time_ns
        if self._latest is None:
            self._count(stack, min(gap_ns, _FIRST_NS))
        else:
            self._count(self._latest, gap_ns // 2)
            self._count(stack, gap_ns // 2)
        self._latest = stack

    def end(self, time_ns: int) -> StartupRecord:
        if self._latest is not None:
            self.add(time_ns, self._latest)
        self.record.until_ns = time_ns
        return self.record

    def _count(self, stack: Stack, length_ns: int) -> None:
        seconds, where = self.record.seconds, location_of(stack)
        if where and (where in seconds or len(seconds) < _MAX_LINES):
            seconds[where] = seconds.get(where, 0) + length_ns / 1e9
            self.record.waited_s += length_ns / 1e9 * bool(communication_call(stack))
