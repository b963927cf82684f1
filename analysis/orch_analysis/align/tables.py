"""Builds the summary's figures for each rank and across ranks."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from orch_analysis.align.operations import UNMATCHED, grouped
from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.reduce.digest import OperatorTime, Phase, RankDigest
from orch_analysis.schema.summary import (
    MAX_COSTLIEST,
    CollectiveSummary,
    OperatorSummary,
    Phases,
    RankSummary,
    Spread,
)
from orch_analysis.spans import Floats, Ints

MAX_OUTLIERS = 8

_pack_row = struct.Struct("4q").pack


def rank_summary(job: AlignedRanks, digest: RankDigest) -> RankSummary:
    summary = RankSummary(
        rank=digest.rank,
        status="partial" if digest.partial_reason else "ok",
        reason=digest.partial_reason,
        node=digest.node,
        stage=job.stages.get(digest.rank),
        gpu=digest.gpu,
        gpu_idle=digest.gpu_idle,
        peak_memory_bytes=digest.peak_memory_bytes,
        clock=job.clocks.get(digest.rank),
        process=digest.process,
        overhead=digest.overhead,
        ranges=digest.ranges,
        python_functions=job.outlines[digest.rank].functions,
    )
    numbers = job.alignment.numbers.get(digest.rank)
    if digest.steps is None or digest.steps.source == "whole":
        return summary
    if numbers is None or not (kept := numbers >= 0).any():
        return summary
    times_ms = (digest.steps.end_ns - digest.steps.start_ns)[kept] / 1e6
    summary.steps = numbers[kept].tolist()
    own_numbers = np.array(digest.steps.numbers)[kept].tolist()
    summary.trace_steps = None if own_numbers == summary.steps else own_numbers
    summary.step_ms = _rounded(times_ms.mean())
    summary.step_times_ms = times_ms.round(3).tolist()
    if digest.steps.phase_ns is not None:
        summary.phases = _phases((digest.steps.phase_ns[kept].mean(axis=0) / 1e6).tolist())
        if (blocked_ms := digest.steps.phase_ns[kept, Phase.COMMUNICATION] / 1e6).any():
            summary.step_communication_ms = blocked_ms.round(3).tolist()
    if (waits := job.waits_ms.get(digest.rank)) is not None:
        known = waits[kept & ~np.isnan(waits)]
        summary.wait_ms = _rounded(known.mean())
        if len(known) == len(times_ms):
            summary.step_waits_ms = known.round(3).tolist()
    return summary


def _rounded(value: float | np.floating) -> float:
    return round(float(value), 3)


def _phases(mean_ms: list[float]) -> Phases:
    return Phases(
        data_loading_ms=_rounded(mean_ms[Phase.DATA_LOADING]),
        forward_ms=_rounded(mean_ms[Phase.FORWARD]),
        backward_ms=_rounded(mean_ms[Phase.BACKWARD]),
        optimizer_ms=_rounded(mean_ms[Phase.OPTIMIZER]),
        communication_ms=_rounded(mean_ms[Phase.COMMUNICATION]),
        other_ms=_rounded(mean_ms[Phase.PYTHON] + mean_ms[Phase.GC] + mean_ms[Phase.ORCH]),
    )


def spread(ranks: Ints, values: Floats, least_gap: float) -> Spread:
    """Return the range and median of a figure across ranks, and its outliers.

    An outlier is a fifth off the median, and far outside the scatter of the other ranks.
    """
    distance = np.abs(values - (centre := _median_low(values)))
    scatter = _median_low(distance)
    outlying = np.flatnonzero(distance > max(5 * scatter, centre / 5, least_gap))
    return Spread(
        min=_rounded(values.min()),
        median=_rounded(np.median(values)),
        max=_rounded(values.max()),
        outliers=ranks[outlying[np.argsort(-distance[outlying])]][:MAX_OUTLIERS].tolist(),
        outlier_count=len(outlying),
    )


def _median_low(values: Floats | Ints) -> float:
    middle: float = np.sort(values)[(len(values) - 1) // 2].item()
    return middle


def phase_spreads(ranks: Sequence[RankSummary], step_ms: float | None) -> dict[str, Spread]:
    columns: dict[str, dict[int, float]] = defaultdict(dict)
    for rank in ranks:
        for key in Phases.__struct_fields__ if rank.phases else ():
            columns[key][rank.rank] = getattr(rank.phases, key)
        if rank.wait_ms is not None:
            columns["wait_ms"][rank.rank] = rank.wait_ms
    return {
        key: spread(np.array(list(own)), np.array(list(own.values())), (step_ms or 0) / 20)
        for key, own in columns.items()
    }


def operator_table(by_rank: Iterable[tuple[int, Sequence[OperatorTime]]]) -> list[OperatorSummary]:
    """Return the costliest operators. Each rank's rows are read once, and not kept."""
    # By name: a rank, its count, its total and its self time, and then the same for the next.
    by_name: dict[str, bytearray] = defaultdict(bytearray)
    rank_count = 0
    for rank, own in by_rank:
        rank_count += 1
        for row in own:
            by_name[row.name] += _pack_row(rank, row.count, row.total_ns, row.self_ns)
    tables = {
        name: np.frombuffer(flat, np.int64).reshape(-1, 4).T for name, flat in by_name.items()
    }
    sums_ns = {name: table[3].sum(dtype=float) for name, table in tables.items()}
    least_gap_ms = sum(sums_ns.values()) / max(rank_count, 1) / 1e6 / 100

    def summary(name: str) -> OperatorSummary:
        ranks, counts, total_ns, self_ns = tables[name]
        return OperatorSummary(
            name=name,
            rank_count=len(ranks),
            count=int(_median_low(counts)),
            total_ms=_rounded(np.median(total_ns) / 1e6),
            self_ms=spread(ranks, self_ns / 1e6, least_gap_ms),
        )

    return list(
        map(summary, sorted(sums_ns, key=sums_ns.__getitem__, reverse=True)[:MAX_COSTLIEST])
    )


def collective_table(job: AlignedRanks) -> list[CollectiveSummary]:
    table = job.operations
    keys: dict[tuple[object, ...], int] = {}
    key = np.array(
        [keys.setdefault((c.kind, c.group, c.members), len(keys)) for c in table.channels]
    )
    parts = grouped(np.arange(len(table.rank)), key[table.channel]) if keys else []
    durations = table.end_ns - table.start_ns
    parts.sort(key=lambda rows: -durations[rows].sum())
    return [_collective(job, rows) for rows in parts[:MAX_COSTLIEST]]


def _collective(job: AlignedRanks, rows: Ints) -> CollectiveSummary:
    table = job.operations
    channel = table.channels[table.channel[rows[0]]]
    ranks = np.flatnonzero(np.bincount(table.rank[rows])).tolist()
    sizes = table.size_bytes[rows]
    summary = CollectiveSummary(
        name=channel.kind,
        group=channel.group,
        ranks=ranks,
        count=round(len(rows) / len(ranks)),
        duration_ms=_rounded((table.end_ns[rows] - table.start_ns[rows]).mean() / 1e6),
        size_bytes=round(sizes.mean()) if (sizes >= 0).all() else None,
    )
    matched = rows[table.match[rows] != UNMATCHED]
    if len(matched) <= len(rows) / 2:
        return summary
    last = job.last_arrival[matched]
    wait_ns = table.start_ns[last] - table.start_ns[matched]
    transfer_ns = (table.end_ns[matched] - table.start_ns[last]).mean()
    summary.wait_ms = _rounded(wait_ns.mean() / 1e6)
    summary.transfer_ms = _rounded(transfer_ns / 1e6)
    if wait_ns.any():
        summary.last_rank = int(np.bincount(table.rank[last], wait_ns).argmax())
    # With members missing, what looks like transfer may be a wait for them.
    complete = job.is_whole or set(channel.members or [-1]) <= job.digests.keys()
    if summary.size_bytes and transfer_ns > 0 and complete:
        summary.bandwidth_gb_per_s = _rounded(summary.size_bytes / transfer_ns)
    return summary
