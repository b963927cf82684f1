"""Explains the changes in a run's step time: on which ranks, in which phase, on which line."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from orch_analysis.history.levels import Level, Levels, Shift
from orch_analysis.history.long_steps import stall_matters
from orch_analysis.history.run import RunHistory
from orch_analysis.history.suspects import loss_of, samples_of, suspects
from orch_analysis.ledger import limits
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.stacks.line import Samples
from orch_analysis.wording import ms

# orch's own start-up and merges take cores for some seconds, on a node that has none to spare.
_LASTING_CONTENTION_S = 60


def slowdowns(run: RunHistory, levels: Levels) -> Iterator[Loss]:
    """Yield the rises that still stand, and past spells in which steps took twice as long."""
    for rise in levels.standing():
        if rise.ms >= limits.FLOOR * rise.before.ms:
            yield _standing(run, rise)
    for rise, fall in pairwise(levels.shifts):
        usual_ms = max(rise.before.ms, fall.after.ms)
        if rise.after.ms >= 2 * usual_ms and not rise.is_gradual:
            yield from _spell(run, rise, rise.after.ms - usual_ms)


def _standing(run: RunHistory, rise: Shift) -> Loss:
    loss, share = _explained(run, rise, rise.ms), rise.ms / rise.before.ms
    if loss.activity == "cpu_contention":
        loss.matters = share >= limits.LARGE and run.age_s(rise.step) >= _LASTING_CONTENTION_S
    elif loss.is_proven:
        loss.matters = share >= (limits.FLOOR if len(loss.ranks) < len(run.ranks) else limits.LARGE)
    else:
        loss.matters = share >= max(limits.LARGE, run.tolerance) or (
            run.age_s(rise.step) >= limits.LASTING_S
            and rise.ms - _more_cpu_ms(run, rise) >= limits.LARGE * rise.before.ms
        )
    loss.size_ms, loss.was_ms, loss.is_even = rise.ms, rise.before.ms, not rise.is_gradual
    loss.evidence.insert(
        0,
        f"A usual step went from {ms(rise.before.ms)} to {ms(rise.after.ms)}, "
        f"{'gradually from' if rise.is_gradual else 'at'} {run.when(rise.step)}.",
    )
    return loss


def _spell(run: RunHistory, rise: Shift, lost_ms: float) -> Iterator[Loss]:
    total_ms = lost_ms * rise.after.steps
    if not stall_matters(run, rise.step, total_ms):
        return
    loss = _explained(run, rise, lost_ms)
    loss.pattern, loss.size_ms = "once", total_ms / run.step
    loss.total_ms, loss.steps = total_ms, rise.after.steps
    loss.matters = loss.is_proven or rise.after.duration_s >= _LASTING_CONTENTION_S
    loss.evidence.insert(
        0,
        f"Steps took {ms(rise.after.ms)} from {run.when(rise.step)}, against "
        f"{ms(rise.before.ms)} before. They have since recovered.",
    )
    yield loss


def _explained(run: RunHistory, rise: Shift, lost_ms: float) -> Loss:
    before, after = rise.before, rise.after
    samples = {r: (samples_in(own, after), samples_in(own, before)) for r, own in run.ranks.items()}
    found = suspects(samples, lost_ms, stretch=min(1 + run.tolerance, after.ms / before.ms))
    loss = loss_of("since", next(iter(found), None), is_whole=run.is_whole)
    waits_ms = {
        rank: (_rate(history, "core_wait_ns", after) - _rate(history, "core_wait_ns", before)) / 1e6
        for rank, history in run.ranks.items()
    }
    # A thread that lacks a core seems to spend longer on its line, and its peers seem to wait.
    if (most_ms := max(waits_ms.values())) >= lost_ms / (2 if loss.is_proven else 8):
        loss = Loss(
            pattern="since",
            activity="cpu_contention",
            ranks=[rank for rank, wait_ms in waits_ms.items() if wait_ms >= most_ms / 2],
            evidence=[f"The training thread waits {ms(most_ms)} a step longer for a core."],
        )
    for counter, what in ("compilations", "compiles"), ("allocator_retries", "allocator retries"):
        now, then = (
            max(_rate(h, counter, one) for h in run.ranks.values()) for one in (after, before)
        )
        if now > 2 * then and now * after.steps >= 2:
            loss.evidence.append(f"There are now {now:.2g} {what} a step, against {then:.2g}.")
    loss.since_step = rise.step
    return loss


def _more_cpu_ms(run: RunHistory, rise: Shift) -> float:
    """Return the most of a rise that a slower core could explain: it stretches only CPU time."""
    rates_ns = [
        (_rate(history, "cpu_ns", rise.before), _rate(history, "cpu_ns", rise.after))
        for history in run.ranks.values()
    ]
    return max(max(after - before, 0) / 1e6 if before else math.inf for before, after in rates_ns)


def samples_in(history: HistoryDigest, level: Level) -> Samples:
    inside = (
        segment
        for segment in history.segments
        if level.first_step <= segment.first_step + segment.steps / 2 < level.end_step
    )
    return samples_of(history, (i for segment in inside for i in segment.samples), level.ms)


def _rate(history: HistoryDigest, counter: str, level: Level) -> float:
    """Return how much a running total of the readings grew in a step, or 0 if it was not read."""
    known = [(step, total) for step, _, total in history.column(counter)]
    if not known:
        return 0
    steps, totals = np.array(known, dtype=float).T
    first, end = np.clip([level.first_step, level.end_step], steps[0], steps[-1])
    return float(np.diff(np.interp([first, end], steps, totals))[0] / max(end - first, 1))
