"""Reduces the agent's record of a rank: its steps, its history, and what the capture cost it."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import pairwise
from statistics import fmean, median

import msgspec
import numpy as np

from orch_analysis.reduce.digest import Phase, RankDigest, Steps, Timeline
from orch_analysis.reduce.packing import Group, group_of
from orch_analysis.reduce.phases import paint
from orch_analysis.reduce.stacks import Interval
from orch_analysis.reduce.steps import boundary_steps
from orch_analysis.schema.records import AgentRecord, RankRecord, finished, step_spans
from orch_analysis.schema.stacks import UNTRACED
from orch_analysis.schema.summary import NamedRange, Overhead
from orch_analysis.spans import Spans

HISTORY_STEPS = 100
# The history is averaged in segments of this many steps, which hold a whole number of periods of a
# fault that recurs every 2, 3, 4 or 6 steps.
SEGMENT_STEPS = 12
MAX_SEGMENTS = 24

# Fewer steps than this say too little about speed to warn on.
_MIN_STEPS = 3
_MAX_RECOVERED_RATIO = 1.1
# A capture is held against this many steps, as the job may have slowed by itself before them.
_STEPS_BEFORE = 8
# Steps are even if this share of them is this near their median.
_EVEN_SHARE, _EVEN_WITHIN = 0.7, 0.25
# A host whose steps are shorter than this share of the GPU's runs ahead of it.
_AHEAD = 0.85


def add_agent(digest: RankDigest, agent: AgentRecord, record: RankRecord) -> None:
    digest.agent = trimmed(agent)
    digest.setup = ({"torch": agent.torch_version} if agent.torch_version else {}) | agent.setup
    digest.steps = boundary_steps(agent)
    digest.groups = with_peers(record.rank, _active_groups(agent))
    digest.history_ms = _history_ms(agent)
    digest.young_collections = sum(
        pause.what != "gen2" and record.start_ns <= pause.start_ns < record.end_ns
        for pause in agent.gc_pauses
    )
    digest.ranges = [
        NamedRange(name=r.name, count=r.count, total_ms=r.total_ns / 1e6) for r in agent.ranges
    ]


def _history_ms(agent: AgentRecord) -> list[float]:
    """Return the mean step time of each segment since the last capture, oldest first."""
    before = [b for b in finished(agent.boundaries) if b.step <= (agent.lead_in_step or 0)]
    if touched := [at for at, boundary in enumerate(before[:-1]) if boundary.is_own]:
        before = before[touched[-1] + 1 :]
    # A job's first steps are slow, so a short history gives only its later half.
    length = min(SEGMENT_STEPS, len(before) // 2)
    marks = before[::-length][MAX_SEGMENTS::-1] if length > 1 else []
    return [(b.finished_ns - a.finished_ns) / length / 1e6 for a, b in pairwise(marks)]


def trimmed(agent: AgentRecord) -> AgentRecord:
    """Return the record with only recent steps and the longest collections, to keep it small."""
    earliest = (agent.lead_in_step or agent.first_step or 0) - HISTORY_STEPS
    boundaries = [boundary for boundary in agent.boundaries if boundary.step >= earliest]
    since_ns = boundaries[0].time_ns if boundaries else 0
    recent = [pause for pause in agent.gc_pauses if pause.start_ns >= since_ns]
    longest = nlargest(HISTORY_STEPS, recent, key=lambda pause: pause.duration_ns)
    return msgspec.structs.replace(
        agent, groups={}, boundaries=boundaries, gc_pauses=longest, ranges=[], setup={}
    )


def with_peers(rank: int, groups: Sequence[Sequence[int]]) -> list[Group]:
    """Return the distinct groups that hold this rank and at least one other."""
    distinct = {tuple(sorted(group)) for group in groups if len(group) > 1 and rank in group}
    return [group_of(group) for group in sorted(distinct)]


def _active_groups(agent: AgentRecord) -> list[list[int]]:
    window = [b.sequences for b in agent.boundaries if b.step >= (agent.first_step or 0)] or [{}]
    idle = {name for name, first in window[0].items() if window[-1].get(name) == first}
    return [ranks for name, ranks in agent.groups.items() if name not in idle]


def stack_intervals(
    agent: AgentRecord, untraced: range, labelled: Mapping[str, Spans]
) -> Iterator[Interval]:
    """Yield the sampled steps, cut and labelled so that the lines of some moments can be named.

    Those are garbage collections, and the spans in `labelled`, of which later ones win.
    """
    window = range(agent.first_step or 0, agent.end_step or 0)
    collections = Spans.of((p.start_ns, p.start_ns + p.duration_ns) for p in agent.gc_pauses)
    for start, end in pairwise(agent.boundaries):
        if start.step not in window and start.step not in untraced:
            continue
        labels = ["" if start.step in window else UNTRACED, *labelled, Phase.GC.label]
        whole = Timeline(np.array([start.time_ns, end.time_ns]), np.zeros(1, dtype=np.int64))
        cut = paint(whole, list(enumerate([*labelled.values(), collections], 1)))
        for edges, label in zip(pairwise(cut.edges.tolist()), cut.label.tolist(), strict=False):
            yield Interval(*edges, start.step, labels[label])


def overhead(agent: AgentRecord, bytes_written: int, traced: Steps | None = None) -> Overhead:
    """Return the rank's step time before, during and after the capture, and its longest pause."""
    before: list[float] = []
    during: list[float] = []
    after: list[float] = []
    for step, start_ns, end_ns in step_spans(agent.boundaries):
        length_ns = end_ns - start_ns
        paused_ns = sum(
            max(0, min(end_ns, p.start_ns + p.duration_ns) - max(start_ns, p.start_ns))
            for p in agent.own_pauses
        )
        if paused_ns > length_ns / 10:
            continue
        if agent.lead_in_step is None or step < agent.lead_in_step:
            before.append(length_ns / 1e6)
        elif agent.first_step is None or agent.end_step is None:
            continue
        elif agent.first_step <= step < agent.end_step:
            during.append(length_ns / 1e6)
        elif step > agent.end_step:
            after.append(length_ns / 1e6)
    longest_ns = max((pause.duration_ns for pause in agent.own_pauses), default=None)
    usual = median if _are_even(before[-_STEPS_BEFORE:]) else fmean
    is_timed = not (during and _runs_ahead(agent, median(during), traced))
    before_ms, during_ms, after_ms = (
        round(usual(steps_ms), 3) if steps_ms and is_timed else None
        for steps_ms in (before[-_STEPS_BEFORE:], during, after)
    )
    return Overhead(
        step_ms_before=before_ms,
        step_ms_during=during_ms,
        step_ms_after=after_ms,
        longest_pause_ms=None if longest_ns is None else round(longest_ns / 1e6, 3),
        bytes_written=bytes_written,
        recovered=_recovered(before, after),
        ended_early=agent.ended_early,
    )


def overrun(cost: Overhead, max_pause_s: float | None) -> list[str]:
    """Return a warning if orch paused the rank for longer than it was allowed to."""
    pause_s = (cost.longest_pause_ms or 0) / 1000
    if max_pause_s is None or pause_s <= max_pause_s:
        return []
    return [f"orch paused it for {pause_s:.2g} s, which is over --max-pause ({max_pause_s:g} s)."]


def _are_even(steps_ms: list[float]) -> bool:
    """Return whether a median stands for these steps. Loader workers can make every other long."""
    middle_ms = median(steps_ms or [0])
    near = sum(abs(ms - middle_ms) <= _EVEN_WITHIN * middle_ms for ms in steps_ms)
    return near >= _EVEN_SHARE * len(steps_ms)


def _runs_ahead(agent: AgentRecord, host_ms: float, traced: Steps | None) -> bool:
    """Return whether the steps were timed only by a host that queues them for its GPU."""
    if traced is None or traced.host_ns is None or any(b.gpu_time_ns for b in agent.boundaries):
        return False
    return host_ms < _AHEAD * float(np.median(traced.end_ns - traced.start_ns)) / 1e6


def _recovered(before: list[float], after: list[float]) -> bool | None:
    """Return whether the rank is back at its earlier speed, or None if too few steps have run.

    It compares the quickest step since the capture, which a lasting slowdown affects and noise does
    not. A job that slowed by itself just before the capture is held to that slower speed.
    """
    if min(len(before), len(after)) < _MIN_STEPS:
        return None
    usual_slow_ms = max(sorted(before)[len(before) * 3 // 4], median(before[-_MIN_STEPS:]))
    return min(after) <= usual_slow_ms * _MAX_RECOVERED_RATIO
