"""Finds the incidents of one watched launch, and closes them when it recovers."""

from collections.abc import Callable, Iterable

import msgspec

from orch.sessions.controller import Controller
from orch.sessions.history import FoundRun
from orch.triggers.incidents import Evidence, Incidents
from orch.triggers.launches import Launch
from orch_analysis.hang.diagnose import MIN_PATIENCE_S, diagnose
from orch_analysis.history.endings import STOP_GRACE_S, how_ended, outcome
from orch_analysis.history.past import Past
from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.hang import WATCH_RECORD
from orch_analysis.schema.summary import Summary
from orch_analysis.verdict import alarms
from orch_analysis.verdict.alarms import Alarm
from orch_storage.watching import StoredIncident

_WHILE_OPEN_S = {"slowdown": 15, "memory_growth": 60}
_LOOK_AGAIN_S = 150
_RANKS_SAMPLED = 8
# A job's start is slow in ways that it has no pattern for, so there it must also stand still.
_START_S = 45
_CRASH_GRACE_S = 10
_TOO_OLD_S = 900
# Ranks can count one moment to neighbouring steps.
_SAME_STEP = 3


class Detector:
    def __init__(self, controller: Controller, incidents: Incidents) -> None:
        self.is_over = False
        """The launch has ended, and that has been judged."""
        self._controller, self._incidents, self._clock = controller, incidents, controller.clock
        self._suspicions: dict[str, int] = {}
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
        suspicions = {node: one.suspicions for node, one in launch.vitals.items() if one.suspicions}
        if launch.stepping and not suspicions.items() <= self._suspicions.items():
            self._suspicions |= suspicions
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
        stepping = launch.stepping
        sampled = {*stepping[:1], *leaking[:_RANKS_SAMPLED]}
        # Ranks on a node use up its memory together.
        growing = [one for one in launch.vitals.values() if one.growing is not None]
        sampled.update(*(one.stepping for one in growing[:1]))
        if (past := self._past(launch, sampled)) is None:
            return
        for incident in self._incidents.of(launch):
            self._follow_up(incident, past)
        suspects = [one for one in alarms.suspects(past) if self._is_new(launch, one, past)]
        if suspects and len(sampled) < len(stepping):
            past = self._past(launch, stepping) or past
        for alarm in alarms.alarms(past) if suspects else ():
            if self._is_new(launch, alarm, past):
                summary = _summary(launch, alarm, past)
                self._incidents.open(launch, alarm, Evidence(summary))
        self._examined_stalls |= {s.finding.since_step for s in suspects if s.kind == "stall"}

    def _follow_up(self, incident: StoredIncident, past: Past) -> None:
        """Close an incident whose trouble is gone, and open again one whose trouble never left."""
        if incident.kind == "slowdown" and not incident.closed:
            was_ms = incident.was_ms or incident.first_finding.predicted_step_ms or 0
            if not alarms.is_still_slow(past, was_ms):
                incident.seen_step = max(incident.seen_step, past.present_steps.start - _SAME_STEP)
                self._incidents.close(incident)
        elif incident.kind == "memory_growth":
            ranks = set(incident.first_finding.ranks)
            if any(ranks.intersection(leak.growth.ranks) for leak in past.leaks):
                self._incidents.reopen(incident)
            elif ranks & past.run.ranks.keys():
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
        # While one is open, a rise is another trouble only if it starts from the slower steps.
        return not any(
            step <= one.seen_step
            or (
                not one.closed
                and (one.first_finding.cause == finding.cause or not _is_on_top(alarm, one))
            )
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
            still_s = min(one.still_s for one in launch.vitals.values())
            if idle_s < _START_S or still_s < alarms.HANG_S:
                return False
        return launch.run.serves or idle_s >= alarms.HANG_STEPS * (launch.step_s or 0)

    def _look_for_hang(self, launch: Launch) -> None:
        if self._patience[0] == launch.step and launch.idle_s < self._patience[1]:
            return
        read = self._controller.histories({r: launch.run.ranks[r] for r in launch.stepping})
        histories = {r: one for r, one in read.items() if isinstance(one, HistoryDigest)}
        patience_s = alarms.hang_patience_s(histories, launch.step_s or 0)
        # What the ranks are doing may change, so the patience is worked out again.
        self._patience = launch.step, min(patience_s, launch.idle_s + alarms.HANG_S)
        if launch.idle_s < patience_s:
            return
        self._patience = launch.step, min(2 * launch.idle_s, launch.idle_s + _LOOK_AGAIN_S)
        watch = self._controller.watch_for_hang(launch.run, MIN_PATIENCE_S)
        summary = diagnose(watch).summary
        if summary.findings and summary.findings[0].cause == "hang":
            summary.findings[0].since_step = launch.step
            evidence = Evidence(summary, {WATCH_RECORD: msgspec.json.encode(watch)})
            self._incidents.open(launch, Alarm("hang", summary.findings[0]), evidence)

    def _has_ended(self, launch: Launch, now_s: float) -> bool:
        """Return whether all ranks have ended, or the rest have had their time to follow."""
        endings = launch.endings
        if not endings or (
            not launch.has_ended and any(one.is_exiting for one in launch.vitals.values())
        ):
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
            self._incidents.crashed(launch, crash, Evidence(summary))
        self.is_over = True

    def _past(self, launch: Launch, ranks: Iterable[int]) -> Past | None:
        processes = {rank: launch.run.ranks[rank] for rank in ranks if rank not in launch.endings}
        return FoundRun.running(launch.run, self._controller.histories(processes)).past()


def follow_up_s(incidents: Iterable[StoredIncident]) -> float | None:
    """Return how often to read the history of a launch that has these incidents, if at all."""
    return min(
        (
            _WHILE_OPEN_S[one.kind]
            for one in incidents
            if one.kind in _WHILE_OPEN_S and not one.closed
        ),
        default=None,
    )


def _is_on_top(alarm: Alarm, incident: StoredIncident) -> bool:
    return (alarm.was_ms or 0) >= (incident.was_ms or 0) * (1 + limits.LARGE / 2)


def _summary(launch: Launch, alarm: Alarm, past: Past) -> Summary:
    return Summary(
        findings=[alarm.finding],
        world_size=launch.run.world_size,
        step_ms=round(past.mean_ms, 2),
        history=past.history(),
    )
