"""Accounts for a job's time over all of its launches: start-up, restarts, and steps done again."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median

from orch_analysis.history.past import Past
from orch_analysis.ledger import limits
from orch_analysis.ledger.loss import Loss
from orch_analysis.schema.history import (
    Goodput,
    LostTime,
    Resumed,
    Startup,
    StartupPart,
    StartupRecord,
)

NOT_SAMPLED = "(not sampled)"

_MAX_PARTS = 12
_NAMES = {
    "role_wait": "waiting for other roles",
    "checkpoint": "checkpoints",
    "evaluation": "",
    "compilation": "compilation",
}


@dataclass(kw_only=True)
class Attempt:
    """One launch. It has no `past` if it made no step."""

    started_ns: int
    ended_ns: int
    has_failed: bool
    past: Past | None
    resumed: Resumed | None


def startup_of(records: Sequence[StartupRecord]) -> Startup | None:
    """Return the start-up of the rank that waited least for the others, and was sampled most."""

    def worth(record: StartupRecord) -> float:
        return sum(record.seconds.values()) - record.waited_s

    if (record := max(records, key=worth, default=None)) is None:
        return None
    total_s = (record.until_ns - record.started_ns) / 1e9
    listed = Counter(record.seconds).most_common(_MAX_PARTS)
    rest_s = total_s - sum(seconds for _, seconds in listed)
    rest = NOT_SAMPLED if len(record.seconds) <= _MAX_PARTS else "(other lines)"
    parts = [StartupPart(where, round(s, 2)) for where, s in [*listed, (rest, rest_s)] if s >= 0.05]
    return Startup(s=round(total_s, 2), parts=sorted(parts, key=lambda part: -part.s))


def goodput_of(attempts: Sequence[Attempt]) -> Goodput:
    """Return the account of launches that follow each other, the oldest first."""
    lost: dict[str, float] = defaultdict(float)
    redone: list[int | None] = []
    for attempt, later in zip_longest(attempts, attempts[1:]):
        past = attempt.past
        stepped_ns = past.run.segments[0].start_ns if past else attempt.ended_ns
        lost["startup"] += max(stepped_ns - attempt.started_ns, 0) / 1e9
        # From its last step on. That holds a hang until its timeout, too.
        idle_ns = (later.started_ns if later else attempt.ended_ns) - (
            past.run.end_ns if past else attempt.ended_ns
        )
        lost["restarts" if later else "after the last step"] += max(idle_ns, 0) / 1e9
        if past:
            own = _lost_in_steps(past)
            useful_s = max(past.run.duration_s - sum(own.values()), 0)
            redone.append(steps := _redone_steps(attempt, attempts[attempts.index(attempt) + 1 :]))
            own["steps done again"] = useful_s * min((steps or 0) / past.run.step, 1)
            for name, seconds in own.items():
                lost[name] += seconds
    wall_s = max((attempts[-1].ended_ns - attempts[0].started_ns) / 1e9, sum(lost.values()))
    listed = [LostTime(name, round(s, 2)) for name, s in lost.items() if round(s, 2) > 0]
    return Goodput(
        wall_s=round(wall_s, 2),
        useful_s=max(round(round(wall_s, 2) - sum(one.s for one in listed), 2), 0),
        lost=sorted(listed, key=lambda one: -one.s),
        launches=len(attempts),
        redone_steps=None if None in redone else sum(filter(None, redone)),
        save_every_s=_best_interval_s(attempts, wall_s),
    )


def _lost_in_steps(past: Past) -> dict[str, float]:
    run, lost = past.run, dict[str, float]()
    recurring_ms = iter(_recurring_ms(past))
    for loss in past.losses:
        if loss.pattern == "since":
            steps = run.step - (loss.since_step or 0)
            name, lost_ms = "slowdowns", loss.size_ms * steps * loss.matters / (2 - loss.is_even)
        else:
            name = _NAMES.get(loss.cause, "stalls")
            lost_ms = loss.total_ms if loss.pattern == "once" else next(recurring_ms)
        if name:
            lost[name] = lost.get(name, 0) + lost_ms / 1000
    warming_up = (one for one in run.pacer.long_steps if one.step < limits.WARM_UP_STEPS)
    lost["startup"] = sum(step.excess_ms for step in warming_up) / 1000
    scale = min(run.duration_s / (sum(lost.values()) or 1), 1)
    return {name: seconds * scale for name, seconds in lost.items()}


def _recurring_ms(past: Past) -> list[float]:
    """Return what each recurring loss has cost in all, less its freaks, which are stalls.

    A full list of long steps drops the shortest, which the segments still count. Their time goes to
    the losses that have missed turns.
    """
    run, losses = past.run, past.of_pattern("recurring")
    freaks = {strike for loss in past.of_pattern("once") for strike in loss.strikes.items()}
    listed = [sum(ms for _, ms in loss.strikes.items() - freaks) for loss in losses]
    if run.lists_all_long_steps:
        return listed
    kept_ms = [step.excess_ms for step in run.pacer.long_steps]
    # At least half of the list was kept for being longer than all that were dropped.
    longest_ms = median(kept_ms or [0])
    most = [
        max(run.step // (one.every_steps or run.step) - len(one.strikes), 0) * longest_ms
        if min(one.strikes.values()) <= longest_ms
        else 0
        for one in losses
    ]
    dropped_ms = max(sum(segment.excess_ns for segment in run.segments) / 1e6 - sum(kept_ms), 0)
    share = min(dropped_ms / (sum(most) or 1), 1)
    return [ms + share * missed_ms for ms, missed_ms in zip(listed, most, strict=True)]


def _checkpoints(past: Past | None) -> list[Loss]:
    return (
        [loss for loss in past.losses if loss.cause == "checkpoint" and loss.strikes]
        if past
        else []
    )


def _redone_steps(attempt: Attempt, later: Sequence[Attempt]) -> int | None:
    """Return how many of a launch's steps the next one made again, or None if that is unknown."""
    if (following := next((one for one in later if one.past), None)) is None or not attempt.past:
        return 0
    before, after, steps = attempt.resumed, following.resumed, attempt.past.run.step
    # A script's counter that begins where it did before may only count an epoch's batches.
    if (
        before
        and after
        and (after.step > before.step or (before.is_by_optimizer and after.is_by_optimizer))
    ):
        return min(max(before.step + steps - after.step, 0), steps)
    saved = [step for loss in _checkpoints(attempt.past) for step in loss.strikes]
    return steps - max(saved) if saved else None


def _best_interval_s(attempts: Sequence[Attempt], wall_s: float) -> float | None:
    """Return the time between checkpoints that loses least, by Young's formula."""
    costs_ms = [
        ms for one in attempts for loss in _checkpoints(one.past) for ms in loss.strikes.values()
    ]
    if not costs_ms or not (failures := sum(one.has_failed for one in attempts)):
        return None
    return round(math.sqrt(2 * sum(costs_ms) / len(costs_ms) / 1000 * wall_s / failures), 1)
