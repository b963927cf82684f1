"""Sorts a run's long steps into what recurs and single stalls."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from orch_analysis.history.run import RunHistory
from orch_analysis.history.suspects import PURPOSES, Suspect, loss_of, samples_of, suspects
from orch_analysis.ledger import limits
from orch_analysis.ledger.loss import Loss, Pattern
from orch_analysis.ledger.period import RECENT_STRIKES, period_of
from orch_analysis.schema.history import LongStep
from orch_analysis.schema.stacks import Place
from orch_analysis.wording import ms

# Noise can make a few long steps at equal gaps, but not this many over this long.
MIN_REPEATS, _MIN_SPAN_S = 5, 3
# What has missed this many of its turns has stopped.
_TURNS_MISSED = 2.5
_WARMING = ("compilation", "autotuning")


class Event(NamedTuple):
    """One long step of the job, as each rank that noticed it recorded it."""

    step: int
    start_ns: int
    excess_ms: float
    ranks: dict[int, LongStep]


class _Strike(NamedTuple):
    event: Event
    ms: float
    """The part of the event that one activity holds."""


def events_of(run: RunHistory) -> list[Event]:
    """Return the long steps, less warm-up and those that orch caused on any rank."""
    paced = [s for s in run.pacer.long_steps if s.step >= limits.WARM_UP_STEPS and not s.is_own]
    events = [Event(one.step, one.start_ns, one.excess_ms, {}) for one in paced]
    for rank, history in run.ranks.items() if events else ():
        starts_ns = [one.start_ns for one in history.long_steps]
        for one, event in zip(paced, events, strict=True):
            if own := _counterpart(one, history.long_steps, starts_ns):
                event.ranks[rank] = own
    return [event for event in events if not any(own.is_own for own in event.ranks.values())]


def _counterpart(paced: LongStep, steps: list[LongStep], starts_ns: list[int]) -> LongStep | None:
    """Find a rank's record of a long step by its time, or if clocks differ, by its number.

    A host runs ahead of its GPU, so a rank that waits can count the time to the following step.
    """
    middle_ns = paced.start_ns + paced.duration_ns // 2
    at = bisect_right(starts_ns, middle_ns) - 1
    if at >= 0 and middle_ns < steps[at].start_ns + steps[at].duration_ns:
        return steps[at]
    at = bisect_left(steps, paced.step, key=lambda one: one.step)
    return steps[at] if at < len(steps) and steps[at].step == paced.step else None


def stall_matters(run: RunHistory, step: int, lost_ms: float) -> bool:
    shortest_s, longest_s = limits.STALL_HORIZON_S
    horizon_s = max(run.age_s(step), min(run.duration_s, longest_s), shortest_s)
    return lost_ms / 1000 >= limits.FLOOR * horizon_s


class LongSteps:
    """`usual_ms` is the job's present step time without them."""

    def __init__(self, run: RunHistory, events: Sequence[Event], usual_ms: float) -> None:
        self._run, self._events, self._usual_ms = run, events, usual_ms
        step_ms = median(own.usual_ns / 1e6 for e in events for own in e.ranks.values())
        self._usual = {
            rank: samples_of(history, (i for s in history.segments for i in s.samples), step_ms)
            for rank, history in run.ranks.items()
        }
        self._groups = self._by_activity()

    def waits(self) -> list[Event]:
        """Return the long steps in which no rank was seen to work, if those are many and alike."""
        found = [strike.event for strike in self._groups.get(None, [])]
        usual_ms = median([event.excess_ms for event in found] or [0])
        alike = [event for event in found if event.excess_ms < limits.FREAK * usual_ms]
        return alike if len(alike) > 1 else []

    def losses(self) -> Iterator[Loss]:
        for what, strikes in self._groups.items():
            recurring = self._recurring(what, strikes)
            if recurring:
                yield recurring
            usual_ms = median(strike.ms for strike in strikes)
            yield from [
                self._stall(what, strike)
                for strike in strikes
                if strike.ms >= limits.STALL_MS
                and not (
                    recurring
                    and strike.event.step in recurring.strikes
                    and strike.ms < limits.FREAK * usual_ms
                )
            ]

    def _by_activity(self) -> dict[Place | None, list[_Strike]]:
        """Share each event among the activities that hold it. None has those that no work explains.

        A short event has few samples or none, so those with a common period pool theirs.
        """
        groups: dict[Place | None, list[_Strike]] = defaultdict(list)
        unknown: list[Event] = []
        for event in self._events:
            found = self._work([event])
            total_ms = sum(one.ms for one in found)
            # The rest is samples' noise, and waits that belong to the work.
            scale = event.excess_ms / max(total_ms, event.excess_ms / 2)
            for one in found:
                groups[one.fault].append(_Strike(event, one.ms * scale))
            unknown += [] if found else [event]
        for fault, strikes in groups.items():
            usual_ms = median(strike.ms for strike in strikes)
            alike = [e for e in unknown if 0.5 < e.excess_ms / usual_ms < 2]
            own = {strike.event.step for strike in strikes}
            _, members = period_of(sorted(own | {event.step for event in alike}))
            due = [event for event in alike if event.step in members]
            # One event's samples can fall anywhere by chance, so together they must show it too.
            together = self._work([*due, *(strike.event for strike in strikes)]) if due else []
            if len(members & own) > len(own) / 2 and any(one.fault == fault for one in together):
                strikes += [_Strike(event, event.excess_ms) for event in due]
                strikes.sort(key=lambda strike: strike.event.step)
                unknown = [e for e in unknown if e not in alike or e.step not in members]
        _, members = period_of([event.step for event in unknown])
        pooled = self._work([event for event in unknown if event.step in members])
        for event in unknown:
            what = pooled[0].fault if pooled and event.step in members else None
            groups[what].append(_Strike(event, event.excess_ms))
        return {what: sorted(some, key=lambda s: s.event.step) for what, some in groups.items()}

    def _recurring(self, what: Place | None, strikes: list[_Strike]) -> Loss | None:
        run, cause = self._run, what.activity if what else "stall"
        if cause in _WARMING:
            # Once a model has met all its shapes, it is warm.
            is_warm = strikes[-1].event.step < 10 * limits.WARM_UP_STEPS < run.step
            strikes = [] if is_warm else strikes
        period, members = period_of([strike.event.step for strike in strikes])
        is_regular = len(members) > len(strikes) / 2 or len(members) >= 2 * MIN_REPEATS
        if is_regular:
            strikes = [strike for strike in strikes if strike.event.step in members]
        elif cause in ("forward", "backward", "stall"):
            return None  # Batches differ in size, and hosts have hiccups.
        recent = strikes[-RECENT_STRIKES:]
        is_plain = cause in PURPOSES or min((s.ms for s in recent), default=0) >= limits.STALL_MS
        needed = MIN_REPEATS if not is_plain else 2 if cause in ("checkpoint", "evaluation") else 3
        if len(recent) < needed or (
            not is_plain and run.age_s(strikes[0].event.step) < _MIN_SPAN_S
        ):
            return None
        first, last = recent[0].event.step, recent[-1].event.step
        gap = period if is_regular else (last - first) / (len(recent) - 1)
        touched = sum(s.own_steps for s in run.segments if s.first_step + s.steps > last)
        if run.step - touched - last > _TURNS_MISSED * gap:
            return None
        # One freak among them is a stall of its own.
        usual_ms = median(strike.ms for strike in recent)
        each_ms = fmean(strike.ms for strike in recent if strike.ms < limits.FREAK * usual_ms)
        loss = self._loss("recurring", what, [strike.event for strike in strikes])
        loss.size_ms, loss.every_steps, loss.is_even = each_ms / gap, gap, is_regular
        loss.strikes = {strike.event.step: strike.ms for strike in strikes}
        loss.evidence.insert(
            0,
            f"It takes {ms(each_ms)} each time, beside usual steps of {ms(self._usual_ms)}. It was "
            f"seen {len(strikes):,} times, last at {run.when(last, recent[-1].event.start_ns)}.",
        )
        began = strikes[0].event.step
        if run.lists_all_long_steps and began - _TURNS_MISSED * gap > run.segments[0].first_step:
            loss.since_step = began
        # Evaluations and new epochs are work that the job means to do.
        is_meant = cause == "evaluation" or (
            cause == "data_loading" and len(loss.ranks) == len(run.ranks)
        )
        is_sure = loss.is_proven and (is_regular or is_plain)
        share = loss.size_ms / (loss.size_ms + self._usual_ms)
        loss.matters = share >= (limits.FLOOR if is_sure and not is_meant else limits.LARGE)
        return loss

    def _stall(self, what: Place | None, strike: _Strike) -> Loss:
        run, event = self._run, strike.event
        loss = self._loss("once", what, [event])
        own = event.ranks.get(loss.ranks[0]) if loss.ranks else None
        loss.since_step = step = own.step if own else event.step
        loss.size_ms, loss.total_ms = strike.ms / run.step, strike.ms
        loss.strikes = {event.step: strike.ms}
        loss.evidence.insert(0, f"It began at {run.when(step, event.start_ns)}.")
        is_warm_up = loss.activity in _WARMING and step < 10 * limits.WARM_UP_STEPS
        loss.matters = stall_matters(run, step, strike.ms) and not is_warm_up
        return loss

    def _loss(self, pattern: Pattern, what: Place | None, events: list[Event]) -> Loss:
        own = next((one for one in self._suspects(events) if what in (None, one.fault)), None)
        if what and own is None:
            # It is a small part of these steps as a whole, so take the step that shows it best.
            each = (one for event in events for one in self._work([event]) if one.fault == what)
            own = max(each, key=lambda one: one.ms, default=None)
        return loss_of(pattern, own, is_whole=self._run.is_whole)

    def _work(self, events: list[Event]) -> list[Suspect]:
        return [one for one in self._suspects(events) if not one.fault.may_wait]

    def _suspects(self, events: list[Event]) -> list[Suspect]:
        contrasts = {}
        for rank, history in self._run.ranks.items():
            if own := [event.ranks[rank] for event in events if rank in event.ranks]:
                step_ms = fmean(one.duration_ns for one in own) / 1e6
                seen = samples_of(history, (i for one in own for i in one.samples), step_ms)
                contrasts[rank] = seen, self._usual[rank]
        return suspects(contrasts, fmean(event.excess_ms for event in events)) if events else []
