"""Finds the incidents of one watched launch, and closes them when it recovers.

Reading every rank's history is costly, so it goes in stages. Pulses say when to read one rank's,
and that says when to read them all.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from statistics import median

import msgspec

from orch.sessions.controller import Controller
from orch.sessions.history import FoundRun
from orch.triggers.incidents import Evidence, Incidents
from orch.triggers.launches import Launch, median_step_s
from orch_analysis.hang.diagnose import MIN_PATIENCE_S, diagnose
from orch_analysis.history.endings import STOP_GRACE_S, how_ended, outcome
from orch_analysis.history.past import Past
from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.hang import WATCH_RECORD
from orch_analysis.schema.records import finished
from orch_analysis.schema.summary import Summary
from orch_analysis.schema.watch import Pulse
from orch_analysis.verdict import alarms
from orch_analysis.verdict.alarms import Alarm
from orch_storage.watching import StoredIncident

# After a sign of a slowdown the history is read this often, and then more and more rarely.
_SOONEST_S, _LATEST_S = 3, 300
_WHILE_OPEN_S = {"slowdown": 15, "memory_growth": 60}
_PACES_KEPT, _RECENT_PACES, _SLOWER = 100, 3, 1.07
_MEMORY_EVERY_S = 10
_RANKS_SAMPLED = 8
# A job's start is slow in ways that it has no pattern for, so there it must also stand still.
_START_S = 45
_CRASH_GRACE_S = 10
_TOO_OLD_S = 900
# Ranks can count one moment to neighbouring steps.
_SAME_STEP = 3


class Tripwire:
    """Says from a launch's pulses alone when its history is worth reading."""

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


class Detector:
    def __init__(self, controller: Controller, incidents: Incidents) -> None:
        self.is_over = False
        """The launch has ended, and that has been judged."""
        self._controller, self._incidents, self._clock = controller, incidents, controller.clock
        self._tripwire = Tripwire(self._clock.monotonic_s())
        self._examined_stalls: set[int | None] = set()
        self._patience = 0, 0.0
        self._ending_since_s: float | None = None

    def next_task(self, launch: Launch) -> Callable[[Launch], None] | None:
        """Take in the latest reports, and return the slower work that they call for, if any."""
        now_s, is_open = self._clock.monotonic_s(), self._open(launch)
        if self.is_over or self._has_ended(launch, now_s):
            return None if self.is_over else self._judge_end
        hangs = [incident for incident in is_open if incident.kind == "hang"]
        for hang in hangs:
            has_moved = launch.step > hang.seen_step or launch.run.serves
            if launch.running and has_moved and not self._is_overdue(launch):
                self._incidents.close(hang)
        if self._is_overdue(launch):
            # While ranks are failing, the wait is for the crash.
            is_failing = any(
                how_ended(one) not in ("finished", "left")
                for one in launch.endings.values()
                if not one.is_helper
            )
            return None if hangs or is_failing else self._look_for_hang
        self._patience = 0, 0.0
        latest_s = min(
            (_WHILE_OPEN_S.get(one.kind, _LATEST_S) for one in is_open), default=_LATEST_S
        )
        if (pulses := launch.pulses) and self._tripwire.is_due(pulses, now_s, latest_s):
            return self._examine
        return None

    def _open(self, launch: Launch) -> list[StoredIncident]:
        return [incident for incident in self._incidents.of(launch) if not incident.closed]

    def _examine(self, launch: Launch) -> None:
        """Read a few ranks' histories, and if they show something new, all of them."""
        is_open = self._open(launch)
        leaking = [
            r for one in is_open if one.kind == "memory_growth" for r in one.first_finding.ranks
        ]
        sampled = {next(iter(launch.pulses)), *leaking[:_RANKS_SAMPLED]}
        if (growing := self._tripwire.growing) is not None:
            # Ranks on a node use up its memory together.
            node = launch.run.ranks[growing].node
            sampled |= {rank for rank in launch.pulses if launch.run.ranks[rank].node == node}
        if (past := self._past(launch, sampled)) is None:
            return
        for incident in self._incidents.of(launch):
            self._follow_up(incident, past)
        suspects = [one for one in alarms.suspects(past) if self._is_new(launch, one, past)]
        if suspects and len(sampled) < len(launch.pulses):
            past = self._past(launch, launch.pulses) or past
        for alarm in alarms.alarms(past) if suspects else ():
            if self._is_new(launch, alarm, past):
                summary = _summary(launch, alarm, past)
                self._incidents.open(launch, alarm, Evidence(summary))
        self._examined_stalls |= {s.finding.since_step for s in suspects if s.kind == "stall"}

    def _follow_up(self, incident: StoredIncident, past: Past) -> None:
        """Close an incident whose trouble is gone, and open again one whose trouble never left."""
        if incident.kind == "slowdown" and past.pace:
            lasts = alarms.is_still_slow(past, incident.since_step, incident.seen_step)
        elif incident.kind == "memory_growth":
            ranks = set(incident.first_finding.ranks)
            if not ranks & past.run.ranks.keys():
                return
            lasts = any(ranks.intersection(leak.growth.ranks) for leak in past.leaks)
        else:
            return
        if lasts:
            incident.closed = None
        else:
            self._incidents.close(incident)

    def _is_new(self, launch: Launch, alarm: Alarm, past: Past) -> bool:
        step, finding = alarm.finding.since_step or 0, alarm.finding
        earlier = self._incidents.of(launch)
        if alarm.kind == "stall":
            # A hang that has passed is in the history as a stall.
            steps = (one.since_step for one in earlier if one.kind in ("stall", "hang"))
            is_known = any(abs((since or 0) - step) <= _SAME_STEP for since in steps)
            is_old = past.run.age_s(step) > _TOO_OLD_S
            return not (is_known or is_old or step in self._examined_stalls)
        alike = [one for one in earlier if one.kind == alarm.kind]
        if alarm.kind == "memory_growth":
            return not any(set(finding.ranks) & set(one.first_finding.ranks) for one in alike)
        return not any(
            step <= one.seen_step or (not one.closed and one.first_finding.cause == finding.cause)
            for one in alike
        )

    def _is_overdue(self, launch: Launch) -> bool:
        idle_s = launch.idle_s
        if idle_s < alarms.HANG_S:
            return False
        if (
            launch.step < limits.WARM_UP_STEPS
            and not launch.run.serves
            and idle_s < alarms.FIRST_TIME_S
        ):
            still_s = min(report.still_s for report in launch.running.values())
            if idle_s < _START_S or still_s < alarms.HANG_S:
                return False
        return idle_s >= alarms.HANG_STEPS * (launch.step_s or 0)

    def _look_for_hang(self, launch: Launch) -> None:
        if self._patience[0] == launch.step and launch.idle_s < self._patience[1]:
            return
        read = self._controller.histories({r: launch.run.ranks[r] for r in launch.pulses})
        histories = {r: one for r, one in read.items() if isinstance(one, HistoryDigest)}
        patience_s = alarms.hang_patience_s(histories, launch.step_s or 0)
        # What the ranks are doing may change, so the patience is worked out again.
        self._patience = launch.step, min(patience_s, launch.idle_s + alarms.HANG_S)
        if launch.idle_s < patience_s:
            return
        self._patience = launch.step, min(2 * launch.idle_s, launch.idle_s + _LATEST_S / 2)
        watch = self._controller.watch_for_hang(launch.run, MIN_PATIENCE_S)
        summary = diagnose(watch).summary
        if summary.findings and summary.findings[0].cause == "hang":
            summary.findings[0].since_step = launch.step
            evidence = Evidence(summary, {WATCH_RECORD: msgspec.json.encode(watch)})
            self._incidents.open(launch, Alarm("hang", summary.findings[0]), evidence)

    def _has_ended(self, launch: Launch, now_s: float) -> bool:
        """Return whether all ranks have ended, or the rest have had their time to follow."""
        endings, running = launch.endings, launch.running
        if not endings or any(one.pulse and one.pulse.is_exiting for one in running.values()):
            return False
        hows = {how_ended(ending) for ending in endings.values()}
        if launch.has_ended:
            return True
        if hows <= {"finished", "left"} or all(one.is_helper for one in endings.values()):
            return False
        self._ending_since_s = self._ending_since_s or now_s
        grace_s = _CRASH_GRACE_S if "failed" in hows else STOP_GRACE_S
        return now_s - self._ending_since_s >= grace_s

    def _judge_end(self, launch: Launch) -> None:
        nodes = {rank: process.node for rank, process in launch.run.ranks.items()}
        ended = outcome(launch.endings, nodes, launch.running)
        sentence, crash, memory = ended.sentence, ended.crash, ended.memory
        is_open = [incident for incident in self._open(launch) if incident.kind != "crash"]
        # A hang ends in a crash when NCCL's watchdog fires, and that is the same trouble.
        is_known = any(one.kind == "hang" for one in is_open) or any(
            one.kind == "crash" or sentence in one.notes for one in self._incidents.of(launch)
        )
        for incident in is_open:
            self._incidents.close(incident, sentence)
        if crash and not is_known:
            summary = Summary(
                findings=ended.findings, world_size=launch.run.world_size, memory=memory
            )
            self._incidents.open(launch, Alarm("crash", crash), Evidence(summary))
        self.is_over = True

    def _past(self, launch: Launch, ranks: Iterable[int]) -> Past | None:
        processes = {rank: launch.run.ranks[rank] for rank in ranks if rank in launch.running}
        return FoundRun.running(launch.run, self._controller.histories(processes)).past()


def _summary(launch: Launch, alarm: Alarm, past: Past) -> Summary:
    return Summary(
        findings=[alarm.finding],
        world_size=launch.run.world_size,
        step_ms=round(past.mean_ms, 2),
        history=past.history(),
    )


def _size(pulse: Pulse) -> int:
    return (pulse.host_bytes or 0) + (pulse.gpu_bytes or 0)
