"""Picks the losses in a running job's history that someone should be told about.

These are fewer than its findings. What the job does as a matter of course is none of them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from orch_analysis.history.memory import Leak, has_gone_far
from orch_analysis.history.past import Past, has_idle_spells
from orch_analysis.ledger import limits
from orch_analysis.ledger.loss import Loss
from orch_analysis.ledger.pace import Pace
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.watch import IncidentKind
from orch_analysis.verdict.account import Account

STALL_S, STALL_STEPS = 2, 4
"""A stall loses at least this many seconds, and this many usual steps."""
SETTLING_STEPS = 5
"""It takes this many later steps to tell a stall from the start of a slowdown."""
HANG_S, HANG_STEPS = 30, 5
FIRST_TIME_S = 480
"""How long a job's first checkpoint, evaluation or compilation may take. NCCL's watchdog allows
600 s."""

_ROUTINE = ("checkpoint", "evaluation", "compilation", "autotuning")
# Loader workers restart at each epoch, which keeps every rank waiting.
_EPOCH_START_S = 30
_SAME_STALL_S = 600
# A watcher looks at millions of stretches, and the slowest of so many is far from their mean.
_SIGMAS = 7
_URGENT_S, _LEAST_GROWTH_S = 3600, 30


class Alarm(NamedTuple):
    kind: IncidentKind
    finding: Finding
    was_ms: float | None = None
    """For a slowdown: the step time before it."""


def suspects(past: Past) -> list[Alarm]:
    """Return what may be an alarm, from any of the ranks. It takes them all to tell the cause."""
    account = Account(past)
    found = (Alarm(kind, account.finding(loss), loss.was_ms) for kind, loss in _large(past))
    return [*found, *(Alarm("memory_growth", leak.finding) for leak in _pressing_leaks(past))]


def alarms(past: Past) -> list[Alarm]:
    account = Account(past)
    found = (
        Alarm(kind, account.finding(loss), loss.was_ms)
        for kind, loss in _large(past)
        if (_is_out_of_pattern(past, loss) if kind == "stall" else loss.matters)
    )
    leaks = (leak for leak in _pressing_leaks(past) if leak.matters)
    return [*found, *(Alarm("memory_growth", leak.finding) for leak in leaks)]


def is_still_slow(past: Past, was_ms: float) -> bool:
    """Return whether half of an alarm's worth remains over the step time from before a slowdown.

    That is a measurement, since later accounts may place the rise elsewhere or divide it.
    """
    run = past.run
    since = round(run.step_at(run.end_ns - limits.LASTING_S * 10**9))
    blocks = past.blocks(range(min(since, run.step - 2 * SETTLING_STEPS), run.step))
    if not blocks or past.levels.present_ms is None:
        return True
    return max(Pace.of(blocks).ms, past.levels.present_ms) >= was_ms * (1 + limits.LARGE / 2)


def hang_patience_s(histories: Mapping[int, HistoryDigest], step_s: float) -> float:
    """Return how long the step that has not ended may take, given what the ranks are doing."""
    # The time from one of a server's steps to the next says nothing of how long its work takes.
    serves = any(map(has_idle_spells, histories.values()))
    step_s = 0 if serves else step_s
    doing = {cause for history in histories.values() for cause in _routines(history, step_s)}
    lengths_s: dict[int, float] = {}
    causes: dict[int, set[str]] = defaultdict(set)
    for history in histories.values():
        for step in history.long_steps:
            if serves and any(history.places[i].hint == "waiting" for i in step.samples):
                continue
            lengths_s[step.step] = step.duration_ns / 1e9
            causes[step.step] |= {history.places[i].activity for i in step.samples} & {*_ROUTINE}
    routine_s = 0.0
    for cause in doing:
        earlier_s = [s for step, s in lengths_s.items() if cause in causes[step]]
        routine_s += limits.FREAK * max(earlier_s) if earlier_s else FIRST_TIME_S
    # One long step may have been an earlier hang, so it takes two to make a pattern.
    unnamed_s = sorted(
        s for step, s in lengths_s.items() if step >= limits.WARM_UP_STEPS and not causes[step]
    )
    return max(HANG_S, HANG_STEPS * step_s, routine_s, *(2 * s for s in unnamed_s[-2:-1]))


def _routines(history: HistoryDigest, step_s: float) -> set[str]:
    """Return the routine work in the step that has not ended, unless that has long been over."""
    causes = [history.places[i].activity for i in history.pending]
    if not (causes and history.segments):
        return set()
    last = history.segments[-1]
    elapsed_s = max((history.time_ns - last.start_ns - last.duration_ns) / 1e9, 1)
    recent = math.ceil(len(causes) * max(HANG_S, HANG_STEPS * step_s) / elapsed_s) + 1
    return {*causes} & {*_ROUTINE} if {*causes[-recent:]} & {*_ROUTINE} else set()


def _large(past: Past) -> Iterator[tuple[IncidentKind, Loss]]:
    run = past.run
    for loss in past.of_pattern("since"):
        since = loss.since_step or 0
        steps, share = run.step - since, _share(past, loss.size_ms)
        is_lasting = run.age_s(since) >= limits.LASTING_S and steps >= 2 * SETTLING_STEPS
        is_real = share >= _SIGMAS * past.levels.noise / steps**0.5
        if is_lasting and is_real and share * _own_share(past) >= limits.LARGE:
            yield "slowdown", loss
    least_ms = max(STALL_S * 1000, STALL_STEPS * (past.levels.present_ms or 0))
    # Rollouts are uneven, and one that never ends is a hang.
    for loss in (one for one in past.of_pattern("once") if one.activity != "role_wait"):
        strikes = loss.strikes.items()
        if any(ms >= least_ms and run.step - step >= SETTLING_STEPS for step, ms in strikes):
            yield "stall", loss


def _pressing_leaks(past: Past) -> Iterator[Leak]:
    for leak in past.leaks:
        # A cache looks the same while it fills, which it does from a run's start. So growth must
        # have gone far, unless it began later and is urgent.
        left_s, observed_s = leak.growth.seconds_to_limit, leak.growth.observed_s
        is_new = leak.finding.since_step is not None and observed_s >= _LEAST_GROWTH_S
        if left_s is not None and (
            has_gone_far(observed_s, left_s) or (is_new and left_s <= _URGENT_S)
        ):
            yield leak


def _share(past: Past, lost_ms: float) -> float:
    return lost_ms / max((past.levels.present_ms or 0) - lost_ms, 1e-9)


def _own_share(past: Past) -> float:
    """Return the share of the job's time in usual steps. Trainers may mostly wait for others."""
    run = past.run
    mean_ms = 1000 * run.duration_s / (run.step - run.segments[0].first_step)
    return min((past.levels.present_ms or 0) / mean_ms, 1) if past.has_roles else 1


def _is_out_of_pattern(past: Past, stall: Loss) -> bool:
    run = past.run
    [(step, lost_ms)] = stall.strikes.items()
    is_everywhere = len(stall.ranks) == len(run.ranks) > 1
    is_epoch_start = stall.activity == "data_loading" and is_everywhere
    is_routine = stall.activity in _ROUTINE or is_epoch_start
    earlier_ms = [
        ms
        for other in past.losses
        if other.activity == stall.activity
        and (is_routine or (other.line and other.line.frame) == (stall.line and stall.line.frame))
        for before, ms in other.strikes.items()
        if before < step
        and (
            is_routine
            or other.pattern == "recurring"
            or run.age_s(before) - run.age_s(step) < _SAME_STALL_S
        )
    ]
    least_ms = limits.FREAK * max(earlier_ms, default=0)
    if is_routine:
        # These vary, as when only some checkpoints are uploaded, and the first has no pattern.
        first_s = _EPOCH_START_S if is_epoch_start else FIRST_TIME_S
        least_ms = max(least_ms, 1000 * (HANG_S if earlier_ms else first_s))
    return lost_ms >= least_ms
