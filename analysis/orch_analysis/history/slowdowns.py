"""Explains the changes in a run's step time: on which ranks, in which phase, on which line."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from orch_analysis.history.blame import Contrast, Samples, blame, finding_of
from orch_analysis.history.levels import Change, Level, Levels
from orch_analysis.history.long_steps import stall_matters
from orch_analysis.history.run import Run, Trouble
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.findings import Finding
from orch_analysis.verdict import limits
from orch_analysis.verdict.causes.registry import CAUSES
from orch_analysis.wording import capitalised, counted, duration, ms

# orch's own start-up and merges take cores for some seconds, on a node that has none to spare.
_LASTING_CONTENTION_S = 60


def slowdowns(run: Run, levels: Levels) -> Iterator[Trouble]:
    """Yield the rises that still stand, and past spells in which steps took twice as long."""
    for change, lost_ms in levels.standing():
        if lost_ms >= limits.FLOOR * change.before.ms:
            yield _standing(run, change, lost_ms)
    for rise, fall in pairwise(levels.changes):
        usual_ms = max(rise.before.ms, fall.after.ms)
        if rise.after.ms >= 2 * usual_ms and not rise.is_gradual:
            yield from _spell(run, rise, rise.after.ms - usual_ms)


def _standing(run: Run, change: Change, lost_ms: float) -> Trouble:
    finding, share = _explain(run, change, lost_ms), lost_ms / change.before.ms
    is_work = finding.confidence == "high"
    if finding.cause == "cpu_contention":
        matters = share >= limits.LARGE and run.age_s(change.step) >= _LASTING_CONTENTION_S
    elif is_work:
        matters = share >= (limits.FLOOR if len(finding.ranks) < len(run.ranks) else limits.LARGE)
    else:
        matters = share >= max(limits.LARGE, _tolerance(run)) or (
            run.age_s(change.step) >= limits.LASTING_S
            and lost_ms - _more_cpu_ms(run, change) >= limits.LARGE * change.before.ms
        )
    how = "have grown" if change.is_gradual else "have been"
    finding.title = f"Steps {how} {share:.0%} slower since step {change.step:,}"
    if finding.cause == "cpu_contention":
        finding.title += f": {run.who(finding.ranks)} must wait for a core."
    elif is_work:
        finding.title += f": {CAUSES[finding.cause].activity} slowed on {run.who(finding.ranks)}."
    else:
        finding.title += "."
    finding.cost_ms = round(lost_ms, 2)
    finding.evidence.insert(
        0,
        f"A usual step went from {ms(change.before.ms)} to {ms(change.after.ms)}, "
        f"{'gradually from' if change.is_gradual else 'at'} {run.when(change.step)}.",
    )
    return Trouble("slowdown", finding, matters)


def _spell(run: Run, rise: Change, lost_ms: float) -> Iterator[Trouble]:
    total_ms = lost_ms * rise.after.steps
    if not stall_matters(run, rise.step, total_ms):
        return
    finding = _explain(run, rise, lost_ms)
    finding.cost_ms = round(total_ms / run.step, 2)
    finding.title = (
        f"{capitalised(run.who(finding.ranks))} lost {duration(total_ms / 1000)} over "
        f"{counted(rise.after.steps, 'step')}, in {CAUSES[finding.cause].activity}."
    )
    finding.evidence.insert(
        0,
        f"Steps took {ms(rise.after.ms)} from {run.when(rise.step)}, against "
        f"{ms(rise.before.ms)} before. They have since recovered.",
    )
    is_lasting = rise.after.duration_s >= _LASTING_CONTENTION_S
    yield Trouble("stall", finding, finding.confidence == "high" or is_lasting)


def _explain(run: Run, change: Change, lost_ms: float) -> Finding:
    before, after = change.before, change.after
    contrasts = {
        rank: Contrast(_samples(history, after), _samples(history, before))
        for rank, history in run.ranks.items()
    }
    stretch = min(1 + _tolerance(run), after.ms / before.ms)
    found = next(iter(blame(contrasts, lost_ms, stretch)), None)
    finding = finding_of(found, "slowdown", is_whole=run.is_whole)
    waits_ms = {
        rank: (_rate(history, "core_wait_ns", after) - _rate(history, "core_wait_ns", before)) / 1e6
        for rank, history in run.ranks.items()
    }
    # A thread that lacks a core seems to spend longer on its line, and its peers seem to wait.
    if (most_ms := max(waits_ms.values())) >= lost_ms / (2 if finding.confidence == "high" else 8):
        finding = Finding(
            cause="cpu_contention",
            cost_ms=None,
            ranks=[rank for rank, wait_ms in waits_ms.items() if wait_ms >= most_ms / 2],
            resource="host",
            confidence="low",
            evidence=[f"The training thread waits {ms(most_ms)} a step longer for a core."],
        )
    for counter, what in ("compilations", "compiles"), ("allocator_retries", "allocator retries"):
        now, then = (
            max(_rate(h, counter, one) for h in run.ranks.values()) for one in (after, before)
        )
        if now > 2 * then and now * after.steps >= 2:
            finding.evidence.append(f"There are now {now:.2g} {what} a step, against {then:.2g}.")
    finding.since_step, finding.advice = change.step, run.advice(finding.cause)
    return finding


def _tolerance(run: Run) -> float:
    return limits.GPU_TOLERANCE if run.on_gpu else limits.CPU_TOLERANCE


def _more_cpu_ms(run: Run, change: Change) -> float:
    """Return the most of a rise that a slower core could explain: it stretches only CPU time."""
    rates_ns = [
        (_rate(history, "cpu_ns", change.before), _rate(history, "cpu_ns", change.after))
        for history in run.ranks.values()
    ]
    return max(max(after - before, 0) / 1e6 if before else math.inf for before, after in rates_ns)


def _samples(history: HistoryDigest, level: Level) -> Samples:
    inside = (
        segment
        for segment in history.segments
        if level.first_step <= segment.first_step + segment.steps / 2 < level.end_step
    )
    return Samples.of(history, (i for segment in inside for i in segment.samples), level.ms)


def _rate(history: HistoryDigest, counter: str, level: Level) -> float:
    """Return how much a running total of the readings grew in a step, or 0 if it was not read."""
    known = [(step, total) for step, _, total in history.column(counter)]
    if not known:
        return 0
    steps, totals = np.array(known, dtype=float).T
    first, end = np.clip([level.first_step, level.end_step], steps[0], steps[-1])
    return float(np.diff(np.interp([first, end], steps, totals))[0] / max(end - first, 1))
