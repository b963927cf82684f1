"""Judges a job that updates no weights by its busy time alone."""

from collections import Counter

import numpy as np

from orch_analysis.roles.grid import TICK_MS, Grid, Member, runs
from orch_analysis.roles.lines import outside_the_model
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Place
from orch_analysis.spans import Floats, Mask
from orch_analysis.wording import duration


def busy(member: Member) -> Mask:
    """Return when work was due: a server that waits for a reply keeps its request waiting."""
    return member.where(not p.may_wait or p.hint == "reply" for p in member.places)


def iterations_ms(member: Member, is_busy: Mask) -> Floats:
    """Return the busy time in each of its steps, or where it has none, each spell of work."""
    if len(member.step_ends) > 2:
        ticks = np.diff(np.concatenate([[0], is_busy.cumsum()])[member.step_ends]).tolist()
    else:
        ticks = [b - a for a, b in runs(is_busy) if a and b < len(is_busy)]
    return np.array([count * TICK_MS for count in ticks])


def step_ms(grid: Grid) -> float | None:
    """Return the leading role's mean busy time in a step."""
    lengths = np.concatenate([iterations_ms(one, busy(one)) for one in grid.leaders])
    return round(float(lengths.mean()), 3) if lengths.any() else None


def idle_lines(grid: Grid) -> set[str]:
    places = (place for one in grid.members for place in one.samples(~busy(one)))
    return {place.frame.location for place in places if place.frame}


def findings(grid: Grid, *, is_gpu_unseen: bool) -> list[Finding]:
    """Return the lines outside the model that hold much of the busy time.

    `is_gpu_unseen` says that a GPU is in use, and no trace shows which lines wait for it.
    """
    seen = {role: own for role, members in grid.roles.items() if (own := _busy_samples(members))}
    # A request passes through each role in turn.
    whole = sum(counts.total() / len(grid.roles[role]) for role, counts in seen.items())
    step = step_ms(grid) if len(seen) == 1 and not is_gpu_unseen else None
    found = []
    for role, counts in seen.items():
        members = grid.roles[role]
        idle_pct = 100 - 100 * counts.total() / len(members) / grid.ticks
        for finding in outside_the_model(members, counts, whole, step, "the busy time"):
            finding.evidence = [f"Work was due for {duration(whole * TICK_MS / 1000)}."]
            if idle_pct >= 1:
                finding.evidence.append(
                    f"It was idle {idle_pct:.0f}% of the time, which is no loss."
                )
            if is_gpu_unseen:
                finding.evidence.append("With no trace, that line may be waiting for the GPU.")
                finding.confidence = "low"
            found.append(finding)
    return found


def _busy_samples(members: list[Member]) -> Counter[Place]:
    """Return a role's samples while it had work, or none if it neither takes work nor does any."""
    counts = sum((one.samples(busy(one)) for one in members), Counter[Place]())
    takes_work = any(place.hint == "work" for one in members for place in one.places)
    runs_model = any(
        len(one.step_ends) or "model" in (p.hint for p in one.places) for one in members
    )
    return counts if takes_work or runs_model else Counter()
