"""Explains a difference in step time as changes that add up to it.

When one rank slows, the others only wait. So the changes are those of the ranks whose own work
moved most.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from orch_analysis.compare.runs import ComparedRun
from orch_analysis.compare.work import Cell, Work
from orch_analysis.history.suspects import suspects
from orch_analysis.reduce.digest import DEVICE_PARTS, Part
from orch_analysis.schema.compare import Change, Count, Presence
from orch_analysis.schema.findings import Resource
from orch_analysis.schema.stacks import Frame, Place
from orch_analysis.spans import Floats
from orch_analysis.stacks.line import Samples
from orch_analysis.stacks.picks import Contrast, Pick

K = TypeVar("K")
Side = Sequence[ComparedRun]

UNEXPLAINED = "unexplained"
_PHASES = {
    Part.PYTHON: "other",
    Part.FORWARD_KERNELS: "forward",
    Part.BACKWARD_KERNELS: "backward",
    Part.OPTIMIZER_KERNELS: "optimizer",
    Part.OTHER_KERNELS: "other",
    Part.COPY: "memory_copy",
    Part.INTERRUPTED: "gpu_sharing",
}
_SAMPLED = (Part.DATA_LOADING, Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER, Part.PYTHON)
# Traces are read for at most this many ranks of a run, and runs of a side.
_RANKS_READ, _RUNS_READ = 4, 3
# Something gets a row of its own at this share of all the movement, and of the step.
_LEAST_OF_MOVEMENT, _LEAST_OF_STEP = 0.05, 0.003
_MAX_COUNTS = 20
_LAYER = re.compile(r"(?<=[._])\d+\b")


class Explanation(NamedTuple):
    changes: list[Change]
    counts: Sequence[Count] = ()
    work: tuple[Mapping[Cell, float], Mapping[Cell, float]] = ({}, {})
    ranks: tuple[list[int], list[int]] = ([], [])
    """Of the base and of the candidate."""


def explain(base: Side, candidate: Side, delta_ms: float) -> Explanation:
    """Explain it from the traces, or else from the histories' samples."""
    if all(any(run.ledger for run in side) for side in (base, candidate)):
        was, now = ([run for run in side if run.ledger] for side in (base, candidate))
        found = _from_traces(was, now, delta_ms)
    else:
        found = Explanation(list(_from_samples(base, candidate, delta_ms)))
    changes = [*found.changes, *_recurring(base, candidate)]
    changes = [
        replace(c, delta_ms=round(c.delta_ms, 3)) for c in changes if abs(c.delta_ms) >= 0.005
    ]
    changes.sort(key=lambda change: -change.delta_ms if delta_ms >= 0 else change.delta_ms)
    if rest_ms := round(delta_ms - sum(change.delta_ms for change in changes), 3):
        changes.append(Change(delta_ms=rest_ms, phase=UNEXPLAINED))
    return found._replace(changes=changes)


def phase_of(part: Part) -> str:
    return _PHASES.get(part, part.name.lower())


def _from_traces(base: Side, candidate: Side, delta_ms: float) -> Explanation:
    parts_ms = _parts_ms(base), _parts_ms(candidate)
    ranks = _moved_ranks(*parts_ms, delta_ms)
    before, after = (
        np.mean([side[r] for r in own], axis=0) for side, own in zip(parts_ms, ranks, strict=True)
    )
    works = _works(base, ranks[0]), _works(candidate, ranks[1])
    cells = _cells_ms(works[0], before), _cells_ms(works[1], after)
    if not all(any(cell.module for cell in side) for side in cells):
        cells = _without_modules(cells[0]), _without_modules(cells[1])
    least_ms = max(_LEAST_OF_MOVEMENT * abs(after - before).sum(), _LEAST_OF_STEP * before.sum())
    changes = []
    for part in (part for part in Part if part != Part.ORCH):
        own = {cell: 0.0 for side in cells for cell in side if cell.part == part}
        deltas_ms = {cell: cells[1].get(cell, 0) - cells[0].get(cell, 0) for cell in own}
        template = Change(
            delta_ms=0, phase=phase_of(part), resource=_resource(part), ranks=ranks[1]
        )
        rows = list(_split(template, deltas_ms, _KEYS, least_ms))
        part_ms = float(after[part] - before[part])
        if part in _SAMPLED and abs(part_ms) >= least_ms:
            largest = max(rows, key=lambda row: row.delta_ms / part_ms)
            picks = _picks(base, ranks[0]), _picks(candidate, ranks[1])
            if largest.delta_ms / part_ms >= 0.5:
                largest.location = _line(part, part_ms, *(picks[::-1] if part_ms > 0 else picks))
        for row in rows:
            row.presence = _presence(row, *cells)
        changes += rows
    return Explanation(changes, _counts(*works), cells, ranks)


def _parts_ms(side: Side) -> dict[int, Floats]:
    """Return each rank's mean step by `Part`, over the side's runs."""
    found = defaultdict(list)
    for ledger in filter(None, (run.ledger for run in side)):
        for rank, table in zip(ledger.ranks.tolist(), ledger.time, strict=True):
            found[rank].append(table.mean(axis=0))
    return {rank: np.mean(tables, axis=0) for rank, tables in found.items()}


def _moved_ranks(
    base: Mapping[int, Floats], candidate: Mapping[int, Floats], delta_ms: float
) -> tuple[list[int], list[int]]:
    """Return the ranks whose work moved with the step, or all of each side if none did."""
    if base.keys() != candidate.keys():
        return sorted(base), sorted(candidate)
    is_work = ~np.isin(list(Part), [Part.COMMUNICATION, Part.ORCH])
    moved_ms = {
        r: np.sign(delta_ms) * (candidate[r] - base[r])[is_work].sum() for r in sorted(base)
    }
    most_ms = max(moved_ms.values())
    is_noise = most_ms < max(abs(delta_ms) / 4, 0.02 * min(ms.sum() for ms in base.values()))
    ranks = [rank for rank, ms in moved_ms.items() if is_noise or ms >= most_ms / 2]
    return ranks, ranks


def _works(side: Side, ranks: list[int]) -> list[Work]:
    spread = ranks[:: -(-len(ranks) // _RANKS_READ)]
    return [work for run in side[:_RUNS_READ] for rank in spread if (work := run.work(rank))]


def _cells_ms(works: list[Work], parts_ms: Floats) -> dict[Cell, float]:
    """Divide each part's time as the traces that were read divide theirs."""
    cells, totals = _means([work.ms for work in works]), np.zeros(len(Part))
    for cell, ms in cells.items():
        totals[cell.part] += ms
    whole = {
        Cell(part): float(parts_ms[part]) for part in Part if parts_ms[part] and not totals[part]
    }
    return whole | {
        c: float(ms * parts_ms[c.part] / totals[c.part]) for c, ms in cells.items() if ms
    }


def _means(tables: Sequence[Mapping[K, float]]) -> dict[K, float]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: fmean(table.get(key, 0) for table in tables) for key in keys}


def _without_modules(cells: Mapping[Cell, float]) -> dict[Cell, float]:
    found: dict[Cell, float] = defaultdict(float)
    for cell, ms in cells.items():
        found[cell._replace(module=None)] += ms
    return dict(found)


class _Key(NamedTuple):
    field: str
    read: Callable[[Cell], str | None]
    least_share: float = 0
    """The share of its group that one value must hold to be named."""


_KEYS = (
    _Key("module", lambda cell: cell.module and _LAYER.sub("*", cell.module)),
    _Key("module", lambda cell: cell.module, 0.5),
    _Key("operator", lambda cell: cell.operator),
    _Key("kernel", lambda cell: cell.kernel),
    _Key("collective", lambda cell: cell.collective),
)


def _split(
    row: Change, deltas_ms: Mapping[Cell, float], keys: Sequence[_Key], least_ms: float
) -> Iterator[Change]:
    """Divide the cells by each key in turn. Values that moved too little are pooled, unnamed."""
    whole_ms = sum(deltas_ms.values())
    if not keys:
        yield replace(row, delta_ms=whole_ms)
        return
    key, groups = keys[0], defaultdict[str | None, dict[Cell, float]](dict)
    for cell, ms in deltas_ms.items():
        groups[key.read(cell)][cell] = ms
    pooled: dict[Cell, float] = {}
    # One layer is named only within the layers that are alike.
    may_name = not key.least_share or row.module is not None
    for value, cells in groups.items():
        moved_ms = abs(sum(cells.values()))
        if value and may_name and moved_ms >= max(least_ms, key.least_share * abs(whole_ms)):
            yield from _split(replace(row, **{key.field: value}), cells, keys[1:], least_ms)
        else:
            pooled |= cells
    if pooled:
        yield from _split(row, pooled, keys[1:], least_ms)


def _resource(part: Part) -> Resource:
    return "network" if part == Part.COMMUNICATION else "device" if part in DEVICE_PARTS else "host"


def _presence(
    row: Change, base: Mapping[Cell, float], candidate: Mapping[Cell, float]
) -> Presence | None:
    def holds(cell: Cell) -> bool:
        module = cell.module or ""
        return row.module in (None, module, _LAYER.sub("*", module)) and all(
            getattr(row, name) in (None, getattr(cell, name)) for name in Cell._fields[2:]
        )

    was, is_now = (any(map(holds, side)) for side in (base, candidate))
    return None if was == is_now else "appeared" if is_now else "gone"


def _picks(side: Side, ranks: list[int]) -> list[Pick]:
    digests = (run.digests[rank] for run in side for rank in ranks if rank in run.digests)
    return [Pick(digest.stacks) for digest in digests if digest.stacks]


def _line(part: Part, delta_ms: float, slower: list[Pick], quicker: list[Pick]) -> str | None:
    if not (slower and quicker):
        return None
    contrast, lost_ms = Contrast(slower, quicker), abs(delta_ms)
    is_loading = part == Part.DATA_LOADING
    lines = (
        contrast.in_loading(lost_ms)
        if is_loading
        else contrast.in_activity(part.name.lower(), lost_ms)
    )
    return lines[0].location if lines else None


def _counts(base: list[Work], candidate: list[Work]) -> list[Count]:
    """Return the totals, and then the operators and kernels whose calls changed most."""

    def counts(read: Callable[[Work], Mapping[str, float]]) -> list[Count]:
        was, now = (_means(list(map(read, side))) for side in (base, candidate))
        return [
            Count(name=name, base=round(was.get(name, 0), 2), candidate=round(now.get(name, 0), 2))
            for name in was | now
        ]

    if not (base and candidate):
        return []
    # Bytes are recorded only with some options, so a side without them has not sent none.
    totals = [
        c for c in counts(lambda w: w.totals) if "bytes" not in c.name or (c.base and c.candidate)
    ]
    calls = [
        count
        for count in counts(lambda work: work.calls)
        if abs(count.candidate - count.base) >= 0.5
    ]
    calls.sort(key=lambda c: (bool(c.base and c.candidate), -abs(c.candidate - c.base)))
    return totals + calls[:_MAX_COUNTS]


def _from_samples(base: Side, candidate: Side, delta_ms: float) -> Iterator[Change]:
    sides = [_samples(side) for side in (base, candidate)]
    quicker, slower = sides if delta_ms > 0 else sides[::-1]
    contrasts = {rank: (slower[rank], quicker[rank]) for rank in slower.keys() & quicker}
    usual_ms = [
        fmean(sum(s.counts.values()) / s.per_ms for s in side.values()) for side in sides if side
    ]
    if not contrasts or not (lost_ms := abs(usual_ms[1] - usual_ms[0])):
        return
    found = suspects(contrasts, lost_ms)
    # Samples give each activity's time only roughly, where the whole is known well.
    scale = np.sign(delta_ms) * lost_ms / max(sum(one.ms for one in found), lost_ms)
    for one in (one for one in found if not one.fault.may_wait):
        phase = "other" if one.fault.activity == "python" else one.fault.activity
        yield Change(
            delta_ms=float(one.ms * scale),
            phase=phase,
            location=one.line.location if one.line else None,
            resource="host",
            ranks=one.ranks,
        )


def _samples(side: Side) -> dict[int, Samples]:
    places: dict[int, Counter[Place]] = defaultdict(Counter)
    stretches = [run.stretch for run in side if run.stretch]
    for stretch in stretches:
        for rank, samples in stretch.samples.items():
            for cause, frame, may_wait, count in samples:
                places[rank][Place(cause, frame and Frame(*frame), may_wait)] += count
    counts, means_ms = np.array([block for s in stretches for block in s.blocks]).reshape(-1, 2).T
    return {
        rank: Samples.of(own.elements(), float(counts @ means_ms / counts.sum()))
        for rank, own in places.items()
    }


def _recurring(base: Side, candidate: Side) -> Iterator[Change]:
    """Yield the changes in work that is too rare for a trace, if every run has a history."""
    if not all(run.stretch for run in (*base, *candidate)):
        return
    changes: dict[str, Change] = {}
    for side, sign in (base, -1), (candidate, 1):
        for run in side:
            for found in run.stretch.recurring if run.stretch else ():
                # What strikes in most traces is in their phases already.
                if run.ledger and 2 * (found.every_steps or 0) <= len(run.ledger.steps):
                    continue
                change = changes.setdefault(found.cause, Change(delta_ms=0, phase=found.cause))
                change.delta_ms += sign * (found.cost_ms or 0) / len(side)
                change.location, change.ranks = found.location, found.ranks
    yield from changes.values()
