"""Cuts a stretch of steps out of a run's history, for comparing with another."""

from collections import Counter
from itertools import compress

import numpy as np
from msgspec.structs import replace

from orch_analysis.errors import InputError
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.compare import Stretch
from orch_analysis.verdict.account import Account


def stretch_of(run: RunHistory, steps: range, world_size: int | None) -> Stretch | None:
    """Return those steps, less warm-up and orch's captures. None if too few are left."""
    cut = {rank: _cut(history, steps) for rank, history in run.ranks.items()}
    if not any(history.segments for history in cut.values()):
        return None
    past = Past(run := RunHistory(cut, run.nodes, world_size))
    blocks, account = past.blocks(range(run.step)), Account(past)
    if sum(count for count, _ in blocks) < limits.MIN_STEPS:
        return None
    return Stretch(
        world_size=world_size,
        nodes=sorted({node for node in run.nodes.values() if node}),
        blocks=blocks,
        recurring=[account.finding(loss) for loss in past.of_pattern("recurring")],
        computing=0 if run.on_gpu else max(map(_computing, run.ranks.values())),
        samples={
            rank: [
                (*history.places[index][:3], count)
                for index, count in Counter(i for s in history.segments for i in s.samples).items()
            ]
            for rank, history in run.ranks.items()
        },
    )


def require_stretch(run: RunHistory | None, steps: range, world_size: int | None) -> Stretch:
    if run is None:
        raise InputError("That run has no history of steps. Start the job with `orch run`.")
    if (stretch := stretch_of(run, steps, world_size)) is None:
        raise InputError(
            f"Fewer than {limits.MIN_STEPS} of those steps can be used. The run has {run.step:,}, "
            f"and the first {limits.WARM_UP_STEPS} and those that orch profiled are left out."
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
