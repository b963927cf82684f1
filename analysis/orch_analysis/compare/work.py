"""Divides a rank's mean step among modules, operators, kernels and collectives, and counts them."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from orch_analysis.read.trace import Trace
from orch_analysis.read.trace.model import ABSENT, Kind
from orch_analysis.reduce.digest import DEVICE_PARTS, Part, RankDigest
from orch_analysis.reduce.events import Events
from orch_analysis.reduce.modules import MODULE_RANGE
from orch_analysis.reduce.operators import MAX_NAME_CHARS
from orch_analysis.reduce.phases import label_at
from orch_analysis.reduce.rank import Reduced, add_trace
from orch_analysis.reduce.steps import step_at
from orch_analysis.schema.records import AgentRecord
from orch_analysis.spans import Ints, distinct


class Cell(NamedTuple):
    part: Part
    module: str | None = None
    operator: str | None = None
    kernel: str | None = None
    collective: str | None = None


class Work(NamedTuple):
    """One rank's mean step."""

    ms: dict[Cell, float]
    totals: dict[str, float]
    calls: dict[str, float]
    """By operator or kernel."""


def work_of(trace: Trace, rank: int, agent: AgentRecord | None) -> Work | None:
    digest = RankDigest(rank=rank)
    if (reduced := add_trace(digest, trace, agent)) is None:
        return None
    ms, totals = _times_ms(reduced), _totals(reduced)
    if digest.peak_memory_bytes:
        totals["peak bytes in tensors"] = digest.peak_memory_bytes
    _share_out_communication(ms, reduced)
    return Work(ms, totals, _calls(reduced))


def _times_ms(reduced: Reduced) -> dict[Cell, float]:
    """Give each moment to the GPU's work, or where that is idle, to the host's innermost call."""
    tree, events, steps = reduced.tree, reduced.tree.events, reduced.steps
    rows = np.append(tree.rows[events.launching_tracks[events.trace.track[tree.rows]]], events.work)
    marks = [
        events.start[rows],
        events.end[rows],
        reduced.parts.edges,
        steps.start_ns,
        steps.end_ns,
    ]
    edges = distinct(np.concatenate(marks))
    in_steps = step_at(steps, edges[:-1]) >= 0
    times, lengths_ns = edges[:-1][in_steps], np.diff(edges)[in_steps]
    parts, calls = label_at(reduced.parts, times), tree.innermost_at(times)
    kernels = np.where(np.isin(parts, DEVICE_PARTS), _running_at(events, times), ABSENT)
    on_gpu = kernels != ABSENT
    calls[on_gpu], times[on_gpu] = (
        tree.launchers(kernels[on_gpu]),
        events.launched_ns(kernels[on_gpu]),
    )
    known = np.flatnonzero(calls != ABSENT)
    calls[known] = tree.outermost_operators(calls[known])
    calls[known[events.named(calls[known], MODULE_RANGE)]] = ABSENT
    names = np.append(events.trace.name, ABSENT)
    keys = np.stack([parts, reduced.modules.at(times), names[calls], names[kernels]], axis=1)
    distinct_keys, inverse = np.unique(keys, axis=0, return_inverse=True)
    totals_ms = np.bincount(inverse.ravel(), lengths_ns) / 1e6 / len(steps.numbers)
    texts = [*(name[:MAX_NAME_CHARS] for name in events.trace.names), None]
    modules = [*(module.name for module in reduced.modules.all), None]
    found: dict[Cell, float] = defaultdict(float)
    for (part, module, call, kernel), ms in zip(
        distinct_keys.tolist(), totals_ms.tolist(), strict=True
    ):
        named = (modules[module], texts[call], texts[kernel]) if part != Part.COMMUNICATION else ()
        found[Cell(Part(part), *named)] += ms
    return dict(found)


def _running_at(events: Events, times: Ints) -> Ints:
    """Return the GPU's work at each time: of all that has begun, that which ends last."""
    end_ns = events.end[events.work]
    is_last = end_ns == np.maximum.accumulate(end_ns)
    rows = events.work[is_last]
    return np.append(ABSENT, rows)[np.searchsorted(events.start[rows], times, side="right")]


def _share_out_communication(ms: dict[Cell, float], reduced: Reduced) -> None:
    """Divide the time in communication among kinds of operation, by how long each blocked."""
    comms, whole = reduced.comms, Cell(Part.COMMUNICATION)
    if comms is None or whole not in ms:
        return
    weights = np.bincount(comms.channel, comms.blocked_ns.clip(0) * (comms.step >= 0))
    if weights.any():
        whole_ms = ms.pop(whole)
        for channel, weight in zip(
            comms.channels, (weights / weights.sum()).tolist(), strict=False
        ):
            cell = whole._replace(collective=channel.kind)
            ms[cell] = ms.get(cell, 0) + whole_ms * weight


def _in_steps(reduced: Reduced) -> tuple[Ints, Ints]:
    """Return the outermost operators that ran in the steps, and the GPU's work launched in them."""
    tree, events, steps = reduced.tree, reduced.tree.events, reduced.host_steps
    rows = events.operators[step_at(steps, events.start[events.operators]) >= 0]
    rows = rows[~events.named(rows, MODULE_RANGE)]
    # Work that was still queued when the trace began has no launch, and is an earlier step's.
    is_launched = events.launch[events.gpu] != ABSENT
    gpu = events.gpu[is_launched.argmax() :] if is_launched.any() else events.gpu
    launched = gpu[step_at(steps, events.launched_ns(gpu)) >= 0]
    return rows[tree.outermost_operators(rows) == rows], launched


def _calls(reduced: Reduced) -> dict[str, float]:
    trace, calls = reduced.tree.events.trace, Counter[str]()
    for name, count in Counter(trace.name[np.concatenate(_in_steps(reduced))].tolist()).items():
        calls[trace.names[name][:MAX_NAME_CHARS]] += count
    return {name: count / len(reduced.steps.numbers) for name, count in calls.items()}


def _totals(reduced: Reduced) -> dict[str, float]:
    operators, launched = _in_steps(reduced)
    kinds, comms = reduced.tree.events.trace.kind[launched], reduced.comms
    totals = Counter({"operator calls": len(operators)})
    totals["kernels"], totals["copies"] = (
        int((kinds == k).sum()) for k in (Kind.KERNEL, Kind.MEMCPY)
    )
    for number, channel in enumerate(comms.channels if comms else []):
        assert comms
        sizes = comms.size_bytes[(comms.channel == number) & (comms.step >= 0)]
        totals[f"{channel.kind} calls"] += len(sizes)
        totals[f"{channel.kind} bytes"] += int(sizes.clip(0).sum())
    return {name: count / len(reduced.steps.numbers) for name, count in totals.items() if count}
