"""Node, GPU and process metrics, from a session's Parquet tables to small digests.

A table has a row per stored point: `time_ns` (when it ends), `interval_ns` (how long it covers),
a key column where there is one, and for each reading its mean, `_min` and `_max`. A long session
stores a table in numbered parts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from orch_analysis.schema import records
from orch_analysis.schema.metrics import GpuSummary, MetricStats, NodeSummary, ProcessSummary
from orch_analysis.schema.records import GpuDevice, NodeRecord

Row = dict[str, Any]

DIGEST_VERSION = 2
MAX_CHART_POINTS = 120
# The column that holds the mean power by a GPU's energy counter.
COUNTED_POWER = "counted_power_w"

# NVML's clock-event bits that hold a busy GPU back. Idle (0x1), application clocks (0x2), sync
# boost (0x10) and the display clock (0x100) are settings or no fault.
THROTTLE_REASONS = {
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
    0x200: "board_limit",
    0x400: "reliability",
}
_NOT_READINGS = {"time_ns", "interval_ns", "uuid", "clock_events"}


class Series(Struct):
    """Readings over time, thinned for a chart."""

    time_ns: list[int]
    values: dict[str, list[float | None]]


class NodeDigest(Struct, kw_only=True):
    schema_version: int = DIGEST_VERSION
    summary: NodeSummary
    start_ns: int
    end_ns: int
    system: Series | None
    gpus: dict[str, Series]


NodeReducer = Callable[[NodeDigest, Path, NodeRecord], None]
"""Adds what one sampler left in a node's folder to the node's digest."""


def table_reducer(table: str) -> NodeReducer:
    """Return a reducer that adds each column of a table to the node's `metrics`."""
    return lambda digest, folder, _: _add_metrics(digest, read_table(folder, table))


def add_system(digest: NodeDigest, folder: Path, record: NodeRecord) -> None:
    rows = read_table(folder, records.SYSTEM_TABLE)
    _add_metrics(digest, rows)
    digest.system = series(rows) if rows else None
    digest.summary.busiest = record.busiest


def add_gpus(digest: NodeDigest, folder: Path, record: NodeRecord) -> None:
    by_gpu: dict[str, list[Row]] = defaultdict(list)
    for row in read_table(folder, records.GPU_TABLE):
        by_gpu[row["uuid"]].append(row)
    digest.gpus = {uuid: series(rows) for uuid, rows in by_gpu.items()}
    digest.summary.gpus = [
        _gpu(gpu, _within(by_gpu[gpu.uuid], record.start_ns, record.end_ns), record)
        for gpu in record.gpus
    ]


def reduce_node(
    folder: Path, reducers: Iterable[NodeReducer] = (add_system, add_gpus)
) -> NodeDigest:
    """Reduce a node's folder. A worker passes the reducers of all its registered samplers."""
    record = msgspec.json.decode((folder / records.NODE_RECORD).read_bytes(), type=NodeRecord)
    summary = NodeSummary(
        node=record.node,
        cpu_count=record.cpu_count,
        duration_s=round((record.end_ns - record.start_ns) / 1e9, 3),
        metrics={},
        gpus=[],
        busiest=[],
        hardware=record.hardware,
    )
    digest = NodeDigest(
        summary=summary, start_ns=record.start_ns, end_ns=record.end_ns, system=None, gpus={}
    )
    for reduce in reducers:
        reduce(digest, folder, record)
    return digest


def encode_node_digest(digest: NodeDigest) -> bytes:
    return msgspec.msgpack.encode(digest)


def decode_node_digest(data: bytes) -> NodeDigest | None:
    """Decode a digest. Return None for another version, which the caller then makes again."""
    try:
        digest = msgspec.msgpack.decode(data, type=NodeDigest)
    except msgspec.DecodeError:
        return None
    return digest if digest.schema_version == DIGEST_VERSION else None


def reduce_process(folder: Path, start_ns: int, end_ns: int) -> ProcessSummary | None:
    """Return a rank's process metrics over its window, or None if they were not sampled."""
    readings = _all_stats(_within(read_table(folder, records.PROCESS_TABLE), start_ns, end_ns))
    if not readings:
        return None
    cpu, wait, rss = (readings.get(n) for n in ("cpu_pct", "runqueue_wait_pct", "rss_bytes"))
    return ProcessSummary(
        cpu_pct=cpu.mean if cpu else None,
        runqueue_wait_pct=wait.mean if wait else None,
        rss_bytes=int(rss.max) if rss else None,
    )


def read_table(folder: Path, table: str) -> list[Row]:
    parts = sorted(folder.glob(records.table_parts(table)))
    if not parts:
        return []
    import pyarrow.parquet as pq

    return [row for part in parts for row in pq.ParquetFile(part).read().to_pylist()]


def series(rows: list[Row]) -> Series:
    size = -(-len(rows) // MAX_CHART_POINTS)
    groups = [rows[at : at + size] for at in range(0, len(rows), size)]
    return Series(
        [group[-1]["time_ns"] for group in groups],
        {name: [_mean(group, name) for group in groups] for name in _columns(rows)},
    )


def _add_metrics(digest: NodeDigest, rows: list[Row]) -> None:
    digest.summary.metrics |= _all_stats(_within(rows, digest.start_ns, digest.end_ns))


def _within(rows: list[Row], start_ns: int, end_ns: int) -> list[Row]:
    """Return the points that overlap a window, each weighing as much as it overlaps."""
    overlaps = (
        min(end_ns, row["time_ns"]) - max(start_ns, row["time_ns"] - row["interval_ns"])
        for row in rows
    )
    return [row | {"interval_ns": ns} for row, ns in zip(rows, overlaps, strict=True) if ns > 0]


def _columns(rows: list[Row]) -> list[str]:
    columns = rows[0] if rows else {}
    return [c for c in columns if c not in _NOT_READINGS and not c.endswith(("_min", "_max"))]


def _all_stats(rows: list[Row]) -> dict[str, MetricStats | None]:
    return {name: _stats(rows, name) for name in _columns(rows)}


def _stats(rows: list[Row], name: str) -> MetricStats | None:
    mean = _mean(rows, name)
    if mean is None:
        return None
    read = [row for row in rows if row[name] is not None]
    low, high = min(r[f"{name}_min"] for r in read), max(r[f"{name}_max"] for r in read)
    return MetricStats(mean, round(low, 3), round(high, 3))


def _mean(rows: list[Row], name: str) -> float | None:
    total, weight = 0.0, 0
    # A live chart mixes the rows of several tables, so a row may lack the column.
    for row in (row for row in rows if row.get(name) is not None):
        total += row[name] * row["interval_ns"]
        weight += row["interval_ns"]
    return round(total / weight, 3) if weight else None


def _gpu(device: GpuDevice, rows: list[Row], node: NodeRecord) -> GpuSummary:
    metrics = _all_stats(rows)
    # The energy counter is exact; power readings are the fallback on GPUs that lack it.
    power = metrics.pop(COUNTED_POWER, None) or metrics.get("power_w")
    hours = (node.end_ns - node.start_ns) / 3.6e12
    energy_wh = None if power is None else power.mean * hours
    return GpuSummary(
        uuid=device.uuid,
        name=device.name,
        ranks=device.ranks,
        metrics=metrics,
        energy_wh=energy_wh,
        energy_wh_per_step=energy_wh / node.steps if energy_wh is not None and node.steps else None,
        throttled_pct=_throttled([row for row in rows if row["clock_events"] is not None]),
        unavailable=device.unavailable,
        other_processes=device.other_processes,
    )


def _throttled(rows: list[Row]) -> dict[str, float] | None:
    if not rows:
        return None
    total_ns = sum(row["interval_ns"] for row in rows)
    held_ns = {
        reason: sum(row["interval_ns"] for row in rows if row["clock_events"] & bit)
        for bit, reason in THROTTLE_REASONS.items()
    }
    return {reason: round(100 * ns / total_ns, 1) for reason, ns in held_ns.items() if ns}
