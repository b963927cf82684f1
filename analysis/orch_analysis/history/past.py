"""Gathers all that a run's history shows: its losses, its usual step, and its chart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from orch_analysis.history.levels import Levels
from orch_analysis.history.long_steps import MIN_REPEATS, Event, LongSteps, events_of
from orch_analysis.history.memory import Seen, leaks
from orch_analysis.history.queueing import with_waits_shared, without_waits
from orch_analysis.history.run import RunHistory, moment
from orch_analysis.history.slowdowns import slowdowns
from orch_analysis.ledger import limits
from orch_analysis.ledger.loss import Loss, Pattern
from orch_analysis.ledger.pace import Pace
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.findings import Share
from orch_analysis.schema.history import History, HistoryMark, HistoryPoint, MarkKind

RECENT_S, _RECENT_STEPS = 600, 100
_MAX_STALLS = 3


class Past:
    """A run so far.

    A session adds what it has `seen` of each rank's memory, and `traced_ms`, the most that the GPU
    needs for a step.
    """

    def __init__(
        self,
        run: RunHistory,
        seen: Mapping[int, Seen] | None = None,
        traced_ms: float = np.inf,
        *,
        has_roles: bool = False,
    ) -> None:
        self.run, self._events = run, events_of(run)
        self.levels = Levels(run)
        long_steps = self._long_steps()
        if long_steps and run.pacer.runs_ahead and self._share_waits(long_steps.waits(), traced_ms):
            long_steps = self._long_steps()
        self.leaks = list(leaks(run, seen or {}))
        self.losses = [
            *slowdowns(self.run, self.levels),
            *(long_steps.losses() if long_steps else ()),
        ]
        self.pace = self._pace()
        """None while the run is warming up."""
        self.has_idle_spells, self.has_roles = has_idle_spells(run.pacer), has_roles
        if self.has_idle_spells:
            self.losses = [loss for loss in self.losses if not _may_be_a_wait(loss)]
        elif has_roles:
            for loss in filter(_may_be_a_wait, self.losses):
                loss.activity, loss.ranks = "role_wait", []

    def of_pattern(self, pattern: Pattern) -> list[Loss]:
        return [loss for loss in self.losses if loss.pattern == pattern]

    def stalls_by_line(self) -> list[Loss]:
        """Return what happened once, with the stalls on one line as one loss."""
        alike: dict[object, list[Loss]] = defaultdict(list)
        for loss in self.of_pattern("once"):
            alike[(loss.line.frame, *loss.ranks) if loss.line and loss.strikes else loss].append(
                loss
            )
        found = sorted(map(self._as_one, alike.values()), key=lambda one: -one.total_ms)
        listed = [loss for loss in found if loss.matters][:_MAX_STALLS]
        return [replace(loss, matters=loss in listed) for loss in found]

    def _as_one(self, stalls: list[Loss]) -> Loss:
        first, total_ms = stalls[0], sum(stall.total_ms for stall in stalls)
        share = f"That is {total_ms / 1000 / self.run.duration_s:.1%} of the run so far."
        return replace(
            first,
            size_ms=sum(stall.size_ms for stall in stalls),
            total_ms=total_ms,
            steps=sum(stall.steps for stall in stalls),
            matters=any(stall.matters for stall in stalls),
            evidence=[*first.evidence, share],
        )

    @property
    def mean_ms(self) -> float:
        """Return the present step time with what recurs."""
        recurring_ms = sum(loss.size_ms for loss in self.of_pattern("recurring"))
        return (self.pace.ms if self.pace else 0) + recurring_ms

    @property
    def present_steps(self) -> range:
        """Return the recent steps since the job's speed last changed."""
        return self._recent_since(self.levels.present_step(self.run.tolerance))

    @property
    def steady_steps(self) -> range:
        """Return the recent steps since the job last settled at another speed."""
        return self._recent_since(self.levels.steady_step())

    def _recent_since(self, step: int) -> range:
        run = self.run
        recent = min(round(run.step_at(run.end_ns - RECENT_S * 10**9)), run.step - _RECENT_STEPS)
        return range(max(recent, step), run.step)

    def blocks(self, steps: range) -> list[tuple[int, float]]:
        """Return the number and mean ms of each run of those steps that no capture touched.

        Stalls and recurring work are left out, and so are other long steps if they are rare.
        """
        run = self.run
        first, counts, total_ms, excess_ms, long_steps = np.array(
            [
                (s.first_step, s.steps, s.duration_ns / 1e6, s.excess_ns / 1e6, s.long_steps)
                for s in run.segments
            ]
        ).T
        middles = first + counts // 2
        kept = self.levels.is_undisturbed & (first >= limits.WARM_UP_STEPS)
        kept &= (middles >= steps.start) & (middles < steps.stop)
        struck_ms, struck = np.zeros((2, len(first)))
        for loss in self.losses:
            at = (np.searchsorted(first, list(loss.strikes), side="right") - 1).clip(min=0)
            np.add.at(struck_ms, at, list(loss.strikes.values()))
            np.add.at(struck, at, 1)
        # Long steps that are no longer listed are most likely those that recur.
        is_unlisted = not run.lists_all_long_steps and self.of_pattern("recurring")
        if is_unlisted or (long_steps - struck).clip(min=0)[kept].sum() < MIN_REPEATS:
            struck_ms = excess_ms
        usual_ms = (total_ms - np.minimum(struck_ms, excess_ms)) / counts
        return list(zip(counts[kept].astype(int).tolist(), usual_ms[kept].tolist(), strict=True))

    def history(self) -> History:
        lost: dict[str, float] = {}
        for loss in self.losses:
            if loss.pattern == "recurring" or (loss.pattern == "since" and loss.matters):
                lost[loss.cause] = lost.get(loss.cause, 0) + loss.size_ms
        shares = {"usual step": self.mean_ms - sum(lost.values()), **lost} if self.pace else {}
        return History(
            steps=self.run.step,
            step_ms=round(self.pace.ms, 3) if self.pace else None,
            lost_pct=self.lost_pct(),
            accounting=[Share(name=name, ms=round(ms, 2)) for name, ms in shares.items()],
            points=list(self._points()),
            marks=sorted(self._marks(), key=lambda mark: mark.step),
            memory_growth=[leak.growth for leak in self.leaks],
        )

    def lost_pct(self) -> float | None:
        """Return the share of recent time in long steps and in rises that still stand."""
        run = self.run
        first = max(run.step_at(run.end_ns - RECENT_S * 10**9), limits.WARM_UP_STEPS)
        if self.pace is None or run.age_s(first) <= 0 or self.has_idle_spells:
            return None
        # Segments count every long step, where the list of them may have dropped some.
        lost_ms = sum(
            segment.excess_ns / 1e6
            for segment, is_undisturbed in zip(
                run.segments, self.levels.is_undisturbed, strict=True
            )
            if is_undisturbed and segment.first_step + segment.steps > first
        )
        for rise in self.levels.standing():
            if rise.ms >= limits.LARGE * rise.before.ms:
                whole = (rise.step + rise.after.first_step) / 2
                lost_ms += rise.ms * (run.step - max(whole, first))
        return round(min(lost_ms / 10 / run.age_s(first), 100), 1)

    def _long_steps(self) -> LongSteps | None:
        usual_ms = self.levels.present_ms
        return LongSteps(self.run, self._events, usual_ms) if self._events and usual_ms else None

    def _share_waits(self, waits: list[Event], traced_ms: float) -> bool:
        """Count the host's waits as its GPU's steps, unless those are known to be shorter."""
        if not waits:
            return False
        others = without_waits(self._events, waits)
        run = self.run.with_steps(with_waits_shared(self.run.segments, waits, others))
        levels = Levels(run)
        if not levels.present_ms or levels.present_ms > (1 + limits.CPU_TOLERANCE) * traced_ms:
            return False
        self.run, self.levels, self._events = run, levels, others
        return True

    def _pace(self) -> Pace | None:
        blocks, present_ms = self.blocks(self.present_steps), self.levels.present_ms
        if present_ms is None:
            return None
        if not blocks:
            return Pace(present_ms, 0, 0)
        # The end of a drift is not the mean of its last steps.
        is_drifting = any(shift.is_gradual for shift in self.levels.shifts[-1:])
        return Pace.of(blocks)._replace(ms=present_ms) if is_drifting else Pace.of(blocks)

    def _points(self) -> Iterator[HistoryPoint]:
        run = self.run
        ends = [segment.first_step + segment.steps for segment in run.segments]
        hosts, gpus = self._most_bytes(ends)
        for at, segment in enumerate(run.segments):
            usual_ms = (segment.duration_ns - segment.excess_ns) / segment.steps / 1e6
            is_usual = self.levels.is_undisturbed[at] and segment.first_step >= limits.WARM_UP_STEPS
            yield HistoryPoint(
                step=segment.first_step,
                steps=segment.steps,
                time=moment(segment.start_ns),
                step_ms=round(usual_ms, 3) if is_usual else None,
                mean_ms=round(segment.duration_ns / segment.steps / 1e6, 3),
                host_bytes=hosts[at] or None,
                gpu_bytes=gpus[at] or None,
            )

    def _most_bytes(self, steps: list[int]) -> list[list[int]]:
        """Return the most memory on any rank at each step: on the host, and then on the GPU."""
        at, most = np.array(steps, dtype=float), np.zeros((2, len(steps)))
        for outline in self.run.outlines.values():
            read_at, *gauges = outline.memory
            if len(read_at):
                most = np.maximum(most, [np.interp(at, read_at, sizes) for sizes in gauges])
        return [[round(size) for size in row] for row in most.tolist()]

    def _marks(self) -> Iterator[HistoryMark]:
        def mark(kind: MarkKind, step: int, ms: float, cause: str | None) -> HistoryMark:
            time = moment(starts_ns.get(step) or self.run.time_ns(step))
            return HistoryMark(kind=kind, step=step, time=time, ms=round(ms, 2), cause=cause)

        starts_ns = {event.step: event.start_ns for event in self._events}
        causes = {loss.since_step: loss.cause for loss in self.of_pattern("since") if loss.matters}
        for step, before, after, _ in self.levels.shifts:
            is_lasting = before.is_lasting and after.is_lasting
            if step in causes or (is_lasting and abs(after.ms / before.ms - 1) >= limits.LARGE):
                kind: MarkKind = "slower" if after.ms > before.ms else "faster"
                yield mark(kind, step, abs(after.ms - before.ms), causes.get(step))
        for loss in self.losses:
            kind = "stall" if loss.pattern == "once" else "recurring"
            for step, lost_ms in loss.strikes.items():
                yield mark(kind, step, lost_ms, loss.cause)


def has_idle_spells(history: HistoryDigest) -> bool:
    """Return whether it serves, so that its steps' lengths follow the traffic."""
    waits = any(place.hint == "waiting" for place in history.places)
    return history.does in ("infers", "other") and waits


def _may_be_a_wait(loss: Loss) -> bool:
    """Return whether it lies on a line that waits, or on none: a rank that waits is never named."""
    if loss.line is None:
        return loss.activity in ("stall", "slowdown", "communication", "python")
    return loss.line.hint in ("waiting", "network") or loss.activity == "communication"
