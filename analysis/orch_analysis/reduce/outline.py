"""Works out what the merge needs of every rank's bulky parts, where the digest is made."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import get_args

import numpy as np
from msgspec.structs import replace

from orch_analysis.reduce.digest import (
    HistoryDigest,
    HistoryOutline,
    Outline,
    Part,
    RankDigest,
)
from orch_analysis.schema.history import Memory
from orch_analysis.schema.records import AgentRecord
from orch_analysis.schema.stacks import Stack, StackDigest
from orch_analysis.stacks.code import activity_of, loader_is_idle
from orch_analysis.stacks.functions import top_functions, weights_of
from orch_analysis.stacks.hints import hint_of

FUNCTIONS_PER_RANK = 5

_PASSES = [Part.FORWARD, Part.BACKWARD, Part.FORWARD_KERNELS, Part.BACKWARD_KERNELS]


def outline_of(digest: RankDigest) -> Outline:
    outline = Outline(needs_input=_needs_input(digest))
    if agent := digest.agent:
        outline.window = _window(agent, digest.steps.numbers if digest.steps else [])
    if (history := digest.history) and history.segments:
        outline.history = history_outline(history)
    if stacks := digest.stacks:
        outline.functions = top_functions([stacks], FUNCTIONS_PER_RANK)
        outline.activities_ns = _sampled_ns(stacks, activity_of)
        outline.hints_ns = _sampled_ns(stacks, hint_of)
        outline.rate_hz = stacks.rate_hz
        outline.loader_busy_share = _loader_busy_share(stacks)
    return outline


def history_outline(history: HistoryDigest) -> HistoryOutline:
    """Return the outline of a history that holds at least one step."""
    segments = history.segments
    steps = sum(segment.steps for segment in segments)
    edges = [*(segment.first_step for segment in segments), history.step]
    totals = [0, *accumulate(segment.own_steps for segment in segments)]
    # Between two equal totals, interpolation needs no others.
    bends = [at for at in range(len(edges)) if len(set(totals[max(at - 1, 0) : at + 2])) > 1]
    host, loader, gpu = (
        {step: size for step, _, size in history.column(f"{memory}_bytes")}
        for memory in ("host", "loader", "gpu")
    )
    peak_bytes, totals_bytes = (
        history.gpu_peak_bytes,
        [one.limit_bytes for one in history.limits if one.kind == "gpu"],
    )
    sizes = [
        (step, host.get(step, 0) + loader.get(step, 0), gpu.get(step, 0))
        for step, _, _ in history.column("step")
    ]
    return HistoryOutline(
        first_step=edges[0],
        pace=round(math.log(steps / sum(segment.duration_ns for segment in segments)), 2),
        on_gpu=history.on_gpu,
        own_steps=[(edges[at], totals[at]) for at in bends],
        memory=np.array(sizes, dtype=np.uint64).clip(max=2**62).astype(np.int64).reshape(-1, 3).T,
        gains_bytes={memory: _gain_bytes(history, memory) for memory in get_args(Memory)},
        skipped_updates=history.skipped_updates,
        gpu_peak_bytes=(peak_bytes, totals_bytes[0]) if peak_bytes and totals_bytes else None,
    )


def _gain_bytes(history: HistoryDigest, memory: Memory) -> int:
    sizes = [size for _, _, size in history.column(f"{memory}_bytes")]
    return sizes[-1] - min(sizes) if sizes else 0


def _window(agent: AgentRecord, traced: list[int]) -> AgentRecord:
    steps = {*range(agent.first_step or 0, agent.end_step or 0), *traced}
    kept = [
        boundary
        for at, boundary in enumerate(agent.boundaries, 1)
        if boundary.step in steps
        or agent.boundaries[max(at - 2, 0)].step in steps
        or at == len(agent.boundaries)
    ]
    return replace(agent, boundaries=kept, gc_pauses=[], own_pauses=[])


def _sampled_ns(stacks: StackDigest, key: Callable[[Stack], str | None]) -> dict[str, int]:
    found: Counter[str] = Counter()
    for stack, time_ns in weights_of(stacks).items():
        if name := key(stack):
            found[name] += time_ns
    return dict(found)


def _loader_busy_share(stacks: StackDigest) -> float:
    # Samples of the interpreter lock's holder alone have no steps, and never show a worker idle.
    if not stacks.loader_count or not stacks.steps:
        return 0.0
    weights = weights_of(stacks, "loader")
    idle_ns = sum(time_ns for stack, time_ns in weights.items() if loader_is_idle(stack))
    return 1 - idle_ns / weights.total() if weights.total() else 0.0


def _needs_input(digest: RankDigest) -> bool:
    comms, steps = digest.comms, digest.steps
    if comms is None or steps is None or not any(c.is_exchange for c in comms.channels):
        return False
    lane = digest.device.lane if digest.device else digest.host
    rows = np.flatnonzero(np.array([c.is_exchange for c in comms.channels])[comms.channel])
    if lane is None or not len(rows):
        return False
    first = rows[comms.end_ns[rows].argmin()]
    done_ns = np.append(0, np.cumsum(lane.work_ns * np.isin(lane.label, _PASSES)))
    times = np.array([steps.start_ns[0], comms.end_ns[first], steps.end_ns[0]])
    began, by_then, in_step = np.interp(times - lane.edges[0], lane.edges - lane.edges[0], done_ns)
    operations = np.count_nonzero(comms.step == comms.step[first])
    # A first stage has by then run one microbatch's forward pass: far more than this.
    return bool(by_then - began < (in_step - began) / operations / 10)
