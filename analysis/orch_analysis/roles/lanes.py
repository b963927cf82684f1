"""Sums up each role's time: its lane of work and waiting, its phases, steps and GPUs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import mean

import numpy as np

from orch_analysis.roles import serving
from orch_analysis.roles.grid import TICK_MS, Grid, Member
from orch_analysis.schema.findings import Share
from orch_analysis.schema.metrics import NodeSummary
from orch_analysis.schema.roles import RoleSummary
from orch_analysis.spans import Mask

_LANE_PARTS = 240
_PERCENTILES = (50, 90, 99)


def role_summaries(
    grid: Grid, nodes: Sequence[NodeSummary], step_ms: float | None, held: Mask | None
) -> list[RoleSummary]:
    """`held` is when the trainers waited for other roles."""
    gpus = (gpu for node in nodes for gpu in node.gpus)
    used = {r: s.mean for g in gpus if (s := g.metrics.get("utilization_pct")) for r in g.ranks}
    return [_summary(grid, members, used, step_ms, held) for members in grid.roles.values()]


def _summary(
    grid: Grid,
    members: list[Member],
    gpu_pcts: Mapping[int, float],
    step_ms: float | None,
    held: Mask | None,
) -> RoleSummary:
    part = members[0].part
    # While one trainer waits, the others wait for it inside their backward pass.
    waits = held if held is not None and part.leads else np.zeros(grid.ticks, bool)
    busy = [(one.works if grid.trains else serving.busy(one)) & ~waits for one in members]
    share = np.mean(busy, axis=0)
    phases: Counter[str] = Counter()
    for one, own in zip(members, busy, strict=True):
        for place, count in one.samples(own).items():
            phases[place.activity] += count
        for place, count in one.samples(~own).items() if grid.trains else ():
            phases[place.activity if place.may_wait else "waiting"] += count
    whole_ms = (
        step_ms
        if step_ms and (grid.trains or part.leads)
        else phases.total() * TICK_MS / len(members)
    )
    lengths = np.concatenate(list(map(serving.iterations_ms, members, busy)))
    used = [gpu_pcts[one.rank] for one in members if one.rank in gpu_pcts]
    return RoleSummary(
        name=part.role,
        ranks=[one.rank for one in members],
        busy_pct=round(100 * float(share.mean()), 1),
        phases=[
            Share(name=name, ms=round(whole_ms * n / phases.total(), 2))
            for name, n in phases.most_common()
        ],
        steps=round(len(lengths) / len(members)),
        step_ms=round(float(lengths.mean()), 2) if len(lengths) else None,
        iteration_ms={
            f"p{p}": round(float(np.percentile(lengths, p)), 1)
            for p in _PERCENTILES
            if len(lengths)
        },
        gpu_idle_pct=round(100 - mean(used), 1) if used else None,
        gpu_pct=round(min(mean(used) / float(share.mean()), 100), 1)
        if used and share.any()
        else None,
        lane=[
            round(float(s.mean()), 2) for s in np.array_split(share, min(_LANE_PARTS, grid.ticks))
        ],
        window_s=grid.ticks * TICK_MS / 1000,
    )
