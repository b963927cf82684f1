"""Says from a launch's pulses alone when its history is worth reading."""

import math
from collections import deque
from statistics import median

from orch_analysis.ledger import limits
from orch_analysis.schema.records import finished
from orch_analysis.schema.watch import Pulse
from orch_analysis.verdict import alarms
from orch_workers.monitor.vitals import median_step_s

# After a sign of a slowdown the history is read this often, and then more and more rarely.
_SOONEST_S, LATEST_S = 3, 300
_PACES_KEPT, _RECENT_PACES, _SLOWER = 100, 3, 1.07
_MEMORY_EVERY_S = 10


class Tripwire:
    def __init__(self, now_s: float) -> None:
        self.growing: int | None = None
        """A rank whose memory has grown since the last reading."""
        self._latest: tuple[int, int] | None = None
        self._paces_s: deque[float] = deque(maxlen=_PACES_KEPT)
        self._tripped_s, self._read_s = now_s, -math.inf
        self._due_step = math.inf
        self._sizes: dict[int, int] = {}

    def is_due(self, pulses: dict[int, Pulse], now_s: float, latest_s: float) -> bool:
        """Take in the pulses. `latest_s` is the longest that a reading may be put off."""
        lead = next(iter(pulses.values()))
        if not self._follow(lead, now_s):
            return False
        growths = {r: _size(p) - self._sizes.setdefault(r, _size(p)) for r, p in pulses.items()}
        most = max(growths, key=growths.__getitem__)
        self.growing = most if growths[most] >= limits.LEAK_BYTES else None
        gap_s = min(max((now_s - self._tripped_s) / 4, _SOONEST_S), latest_s)
        gap_s = gap_s if self.growing is None else min(gap_s, _MEMORY_EVERY_S)
        if now_s - self._read_s < gap_s and lead.step < self._due_step:
            return False
        self._read_s = now_s
        self._due_step = math.inf if lead.step >= self._due_step else self._due_step
        if self.growing is not None:
            self._sizes.clear()
        return True

    def _follow(self, lead: Pulse, now_s: float) -> bool:
        """Look for a long step or a slower pace. Return whether the rank has made a step."""
        before, pace_s = self._latest, median_step_s(lead)
        last = finished(lead.boundaries)[-1]
        self._latest = step, time_ns = last.step, last.finished_ns
        if before is None or pace_s is None or step == before[0]:
            return False
        self._paces_s.append(pace_s)
        usual_s = median(self._paces_s)
        if (time_ns - before[1]) / 1e9 - (step - before[0]) * usual_s >= alarms.STALL_S / 2:
            self._due_step = min(self._due_step, step + alarms.SETTLING_STEPS + 1)
        if min(list(self._paces_s)[-_RECENT_PACES:]) >= _SLOWER * usual_s:
            self._tripped_s = now_s
        return True


def _size(pulse: Pulse) -> int:
    return (pulse.host_bytes or 0) + (pulse.gpu_bytes or 0)
