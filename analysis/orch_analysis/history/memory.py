"""Finds memory that keeps growing, and works out when it will reach a limit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from orch_analysis.history.run import RunHistory
from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.history import Memory, MemoryGrowth, MemoryLimit
from orch_analysis.spans import Floats
from orch_analysis.wording import byte_size, duration, who

_MIN_READINGS = 6
# Growth is steady if each quarter of it has this share of the mean rate, and it is not slowing.
_LEAST_QUARTER, _LEAST_LATE_RATE = 0.4, 0.75
_SHORTEST_PLATEAU_S = 2.5
# Growth that began within this share of the run cannot be told from growth since its start.
_LEAST_LEAD = 0.03
_ADVICE = (
    "Look for a list or a cache that keeps something from every step, such as a loss with its "
    "graph: keep `.item()` or `.detach()` of it, or bound the cache."
)
_COPY_ADVICE = (
    "Reading a Python object changes its reference count, so a forked worker copies its page. Keep "
    "the dataset's rows in one numpy array, tensor or Arrow table, in place of a list or a dict."
)
_SHM_ADVICE = (
    "Look for batches that are kept, or files left there. Docker's --shm-size sets its size."
)
_OWN_LIMITS = {"gpu", "shm"}
_NAMES = {
    "host": "Host memory",
    "loader": "The loader workers' memory",
    "gpu": "GPU memory",
    "shm": "What /dev/shm holds",
}


class Seen(NamedTuple):
    """What a session adds to a rank's history of its memory."""

    kept_bytes: Mapping[str, int] = {}
    """By operator, what a step allocates that is never freed."""
    free_bytes: float | None = None
    """The least that NVML saw free on its GPU."""


class Leak(NamedTuple):
    finding: Finding
    growth: MemoryGrowth

    @property
    def matters(self) -> bool:
        return (self.growth.seconds_to_limit or 0) <= limits.LEAK_HORIZON_S


class Growth(NamedTuple):
    since_step: int | None
    """None if it has grown from the start."""
    bytes_per_step: float
    bytes_per_s: float
    total_bytes: float
    observed_s: float


def leaks(run: RunHistory, seen: Mapping[int, Seen]) -> Iterator[Leak]:
    """Yield each kind of memory that grows."""
    found: dict[Memory, dict[int, Growth]] = {memory: {} for memory in get_args(Memory)}
    for rank, outline in run.outlines.items():
        for memory, gain_bytes in outline.gains_bytes.items():
            if gain_bytes >= limits.LEAK_BYTES and (own := growth_of(run, run.ranks[rank], memory)):
                found[memory][rank] = own
    for memory, ranks in found.items():
        if not ranks:
            continue
        worst = max(ranks, key=lambda rank: ranks[rank].bytes_per_step)
        growth = ranks[worst]
        sharing = [ranks] if memory in _OWN_LIMITS else [found["host"], found["loader"]]
        limit, left_s = _first_limit(run, memory, sharing, seen)
        may_level_off = growth.since_step is None and not has_gone_far(growth.observed_s, left_s)
        finding = Finding(
            cause="memory_growth",
            cost_ms=None,
            ranks=sorted(ranks),
            title=f"{_NAMES[memory]} grows by {byte_size(growth.bytes_per_step)} a step on "
            f"{who(ranks, len(run.ranks) * run.is_whole)}.",
            evidence=[
                f"It has grown by {byte_size(growth.total_bytes)} in {duration(growth.observed_s)}"
                + (
                    ". A cache that is filling looks the same, so it may level off."
                    if may_level_off
                    else " and shows no sign of levelling off."
                )
            ],
            bytes=round(growth.total_bytes),
            advice=_SHM_ADVICE if memory == "shm" else _ADVICE,
            resource="device" if memory == "gpu" else "host",
            confidence="low" if may_level_off else "high",
            since_step=growth.since_step,
        )
        if limit and left_s is not None:
            owner = {"gpu": "the GPU", "shm": "/dev/shm"}.get(limit.kind, f"the {limit.kind}")
            finding.evidence.append(
                f"At this rate {owner}'s {byte_size(limit.limit_bytes)} run out in "
                f"{duration(left_s)}."
            )
        if memory == "loader":
            _name_copying(finding, growth, run.ranks[worst])
        elif memory != "shm":
            _name_operator(finding, growth, seen.get(worst, Seen()).kept_bytes)
        yield Leak(
            finding,
            MemoryGrowth(
                memory=memory,
                ranks=finding.ranks,
                bytes_per_step=round(growth.bytes_per_step),
                observed_s=round(growth.observed_s, 1),
                limit=limit.kind if limit else None,
                seconds_to_limit=None if left_s is None else round(left_s, 1),
            ),
        )


def has_gone_far(observed_s: float, left_s: float | None) -> bool:
    """Return whether growth has used up a quarter of the room, which a cache seldom does."""
    return left_s is not None and observed_s >= left_s / 3


def growth_of(run: RunHistory, history: HistoryDigest, memory: Memory) -> Growth | None:
    """Return the longest steady growth that lasts to the present, if there is one."""
    rows = [
        (step, (time_ns - run.end_ns) / 1e9, size)
        for step, time_ns, size in history.column(f"{memory}_bytes")
        if step >= limits.WARM_UP_STEPS
    ]
    if len(rows) < _MIN_READINGS or rows[-1][2] - min(row[2] for row in rows) < limits.LEAK_BYTES:
        return None
    table = np.array(rows, dtype=float)
    # A trace takes memory too, so the readings are joined up across orch's captures.
    kept = np.append(True, run.is_undisturbed(table[:-1, 0], table[1:, 0]))
    steps, times_s, sizes = np.diff(table, axis=0, prepend=table[:1])[kept].cumsum(axis=0).T
    starts = range(len(steps) - _MIN_READINGS + 1)
    start = next((i for i in starts if _is_steady(steps, sizes, i)), None)
    if start is None or _has_levelled_off(times_s[start:], sizes[start:]):
        return None
    middle = (steps[start] + steps[-1]) / 2
    late_bytes = sizes[-1] - np.interp(middle, steps, sizes)
    per_step, total_bytes = late_bytes / (steps[-1] - middle), sizes[-1] - sizes[start]
    began = np.interp(steps[-1] - total_bytes / per_step, steps, table[kept, 0])
    was_level_first = began - table[0, 0] > max(limits.WARM_UP_STEPS, _LEAST_LEAD * steps[-1])
    return Growth(
        since_step=round(began) if was_level_first else None,
        bytes_per_step=float(per_step),
        bytes_per_s=float(late_bytes / (times_s[-1] - np.interp(middle, steps, times_s))),
        total_bytes=float(total_bytes),
        observed_s=float(times_s[-1] - times_s[start]),
    )


def _is_steady(steps: Floats, sizes: Floats, start: int) -> bool:
    """Return whether memory grows evenly from `start` on, and beyond any earlier peak."""
    if sizes[-1] - sizes[: start + 1].max() < limits.LEAK_BYTES:
        return False
    span = steps[-1] - steps[start]
    quarters = np.diff(np.interp(np.linspace(steps[start], steps[-1], 5), steps, sizes))
    early, late = quarters.reshape(2, 2).sum(axis=1) / (span / 2)
    if steps[start] - steps[0] > span:
        # The tail of a cache that is filling looks straight, but it mostly grew faster before.
        edges = np.linspace(steps[0], steps[start], 5)
        early = max(early, np.median(np.diff(np.interp(edges, steps, sizes)) / np.diff(edges)))
    is_slowing = late < _LEAST_LATE_RATE * early
    return bool(quarters.min() >= _LEAST_QUARTER * quarters.mean() and not is_slowing)


def _has_levelled_off(times_s: Floats, sizes: Floats) -> bool:
    """Return whether it has stood still for longer than it did between earlier gains."""
    peaks = np.maximum.accumulate(sizes)
    marks = np.linspace(peaks[0], peaks[-1], 32, endpoint=False)
    reached_s = times_s[np.searchsorted(peaks, marks)]
    return bool(
        times_s[-1] - reached_s[-1] > max(2 * np.diff(reached_s).max(), _SHORTEST_PLATEAU_S)
    )


def _first_limit(
    run: RunHistory, memory: Memory, growths: list[dict[int, Growth]], seen: Mapping[int, Seen]
) -> tuple[MemoryLimit | None, float | None]:
    """Return the limit that is reached first, and when. Ranks on a node share its limits."""
    rates: dict[tuple[object, ...], float] = defaultdict(float)
    known: dict[tuple[object, ...], MemoryLimit] = {}
    for rank, growth in (item for ranks in growths for item in ranks.items()):
        for limit in run.ranks[rank].limits:
            if limit.kind == memory or not _OWN_LIMITS & {limit.kind, memory}:
                key = (rank if memory == "gpu" else run.nodes.get(rank), limit.kind, limit.name)
                # Each rank sees all of /dev/shm's growth.
                rates[key] = growth.bytes_per_s + rates[key] * (memory != "shm")
                known[key] = _at_peak(limit, run.ranks[rank], seen.get(rank, Seen()))
    left_s = {key: max(known[key].free_bytes, 0) / rate for key, rate in rates.items()}
    first = min(left_s, key=left_s.__getitem__, default=None)
    return (None, None) if first is None else (known[first], left_s[first])


def _at_peak(limit: MemoryLimit, history: HistoryDigest, seen: Seen) -> MemoryLimit:
    """Return a GPU's limit with what is free in mid-step, when the activations are alive."""
    if limit.kind != "gpu":
        return limit
    peak_bytes = history.gpu_peak_bytes
    free_bytes = limit.limit_bytes - peak_bytes if peak_bytes else seen.free_bytes
    return replace(limit, free_bytes=round(min(free_bytes or limit.free_bytes, limit.free_bytes)))


def _name_copying(finding: Finding, growth: Growth, history: HistoryDigest) -> None:
    copied = [size for _, _, size in history.column("loader_copied_bytes")]
    if copied and copied[-1] >= growth.total_bytes / 2:
        finding.evidence.append(
            f"The workers have copied {byte_size(copied[-1])} of the rank's pages on write "
            "(copy-on-write), which their resident size does not show."
        )
        finding.advice = _COPY_ADVICE


def _name_operator(finding: Finding, growth: Growth, kept_bytes: Mapping[str, int]) -> None:
    name = max(kept_bytes, key=kept_bytes.__getitem__, default=None)
    if name and kept_bytes[name] >= growth.bytes_per_step / 4:
        finding.operator = name
        size = byte_size(kept_bytes[name])
        finding.evidence.append(f"In the trace, {name} allocates {size} a step that stays.")
    else:
        finding.advice += " If tensors hold it, `orch profile --memory` names their operator."
