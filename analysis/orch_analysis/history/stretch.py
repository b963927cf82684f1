"""Cuts a stretch of steps out of a run's history, for comparing with another."""

from collections import Counter
from itertools import compress

import numpy as np
from msgspec.structs import replace

from orch_analysis.errors import InputError
from orch_analysis.history.account import RECENT_S, Account
from orch_analysis.history.levels import Levels
from orch_analysis.history.run import Run
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.compare import Stretch
from orch_analysis.verdict import limits

MIN_STEPS = 5
# A change of this size that lasts for a second begins the present.
_NEW_LEVEL = 0.05


def present_steps(run: Run) -> range:
    """Return the recent steps since the job's speed last changed."""
    changes = [
        change.after.first_step
        for change in Levels(run).changes
        if abs(change.after.ms / change.before.ms - 1) >= _NEW_LEVEL
        and change.after.duration_s >= 1
        and change.after.steps >= MIN_STEPS
    ]
    recent = min(round(run.step_at(run.end_ns - RECENT_S * 10**9)), run.step - 100)
    return range(max([recent, *changes]), run.step)


def stretch_of(run: Run, steps: range, world_size: int | None) -> Stretch | None:
    """Return those steps, less warm-up and orch's captures. None if too few are left."""
    cut = {rank: _cut(history, steps) for rank, history in run.ranks.items()}
    if not any(history.segments for history in cut.values()):
        return None
    account = Account(run := Run(cut, run.nodes, world_size))
    first, counts, total_ms = np.array(
        [(s.first_step, s.steps, s.duration_ns / 1e6) for s in run.segments]
    ).T
    # Where some long steps are no longer listed there are so many that they average out.
    is_listed = len(run.pacer.long_steps) >= sum(segment.long_steps for segment in run.segments)
    recurring = account.of_kind("recurring") if is_listed else []
    stalls = account.of_kind("stall") if is_listed else []
    for trouble in (*recurring, *stalls):
        for step, lost_ms in trouble.strikes.items():
            total_ms[max(np.searchsorted(first, step, side="right") - 1, 0)] -= lost_ms
    kept = run.is_undisturbed(first, first + counts) & (total_ms > 0)
    if counts[kept].sum() < MIN_STEPS:
        return None
    return Stretch(
        world_size=world_size,
        nodes=sorted({node for node in run.nodes.values() if node}),
        blocks=[
            (int(n), float(ms / n)) for n, ms in zip(counts[kept], total_ms[kept], strict=True)
        ],
        recurring=[trouble.finding for trouble in recurring],
        computing=0 if run.on_gpu else max(map(_computing, run.ranks.values())),
        samples={
            rank: [
                (*history.places[index], count)
                for index, count in Counter(i for s in history.segments for i in s.samples).items()
            ]
            for rank, history in run.ranks.items()
        },
    )


def require_stretch(run: Run | None, steps: range, world_size: int | None) -> Stretch:
    if run is None:
        raise InputError("That run has no history of steps. Start the job with `orch run`.")
    if (stretch := stretch_of(run, steps, world_size)) is None:
        raise InputError(
            f"Fewer than {MIN_STEPS} of those steps can be used. The run has {run.step:,}, and "
            f"the first {limits.WARM_UP_STEPS} and those that orch profiled are left out."
        )
    return stretch


def _cut(history: HistoryDigest, steps: range) -> HistoryDigest:
    """Keep the segments that lie mostly among those steps, and what falls in them."""
    segments = [
        segment
        for segment in history.segments
        if segment.first_step + segment.steps // 2 in steps
        and segment.first_step >= limits.WARM_UP_STEPS
    ]
    kept = (
        range(segments[0].first_step, segments[-1].first_step + segments[-1].steps)
        if segments
        else range(0)
    )
    is_kept = [step in kept for step in history.series.get("step", ())]
    return replace(
        history,
        segments=segments,
        long_steps=[step for step in history.long_steps if step.step in kept],
        series={name: list(compress(values, is_kept)) for name, values in history.series.items()},
    )


def _computing(history: HistoryDigest) -> float:
    readings = [row[1:] for row in history.column("cpu_ns")]
    if len(readings) < 2:
        return 1
    time_ns, cpu_ns = np.diff(readings, axis=0).T
    # The median leaves out the CPU time of orch's own capture.
    return float(np.median(cpu_ns / time_ns.clip(1)).clip(0, 1))
