"""Builds a summary's tables as plain cells, for the terminal, Markdown and the report to lay out.

The argument `rows` is how many rows to keep, or None for all of them.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Generic, TypeVar

from orch.present.names import short_names
from orch.present.verdict import blamed_ranks, notable_ranks
from orch_analysis.schema.metrics import GpuSummary, MetricStats, NodeSummary
from orch_analysis.schema.stacks import Frame
from orch_analysis.schema.summary import (
    MAX_COSTLIEST,
    CollectiveSummary,
    Flops,
    ModuleTime,
    NamedRange,
    OperatorFlops,
    OperatorSummary,
    RankSummary,
    Spread,
    Summary,
)
from orch_analysis.wording import NOT_MEASURED, byte_size, number, numbered, ranges

T = TypeVar("T")

_MAX_RANKS = 16
_MAX_ROWS = 8

_PHASES = {
    "data_loading_ms": "data",
    "forward_ms": "forward",
    "backward_ms": "backward",
    "optimizer_ms": "optimizer",
    "communication_ms": "comms",
    "other_ms": "other",
}


@dataclass(frozen=True)
class Column(Generic[T]):
    header: str
    value: Callable[[T], str | float | None]
    """A float is rounded. A column with no value in any row is left out."""
    is_text: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    is_text: list[bool]
    rows: list[list[str]]
    note: str = ""
    marked: list[bool] = field(default_factory=list)
    """For each row, whether a finding blames its rank."""
    tree: list[tuple[int, float]] = field(default_factory=list)
    """If the rows form a tree: each one's depth, and its share of the whole."""
    wraps: bool = False
    """Whether a terminal wraps long names, instead of cutting them."""

    @property
    def has_content(self) -> bool:
        return bool(self.rows) and len(self.headers) > 1


def make_table(
    title: str, items: Sequence[T], columns: Sequence[Column[T]], note: str = ""
) -> Table:
    cells = [(column, [_cell(column.value(item)) for item in items]) for column in columns]
    kept = [(column, texts) for column, texts in cells if set(texts) - {NOT_MEASURED, ""}]
    rows = [list(row) for row in zip(*(texts for _, texts in kept), strict=True)]
    return Table(title, [c.header for c, _ in kept], [c.is_text for c, _ in kept], rows, note)


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)


def _rank_table(
    title: str,
    summary: Summary,
    ranks: list[RankSummary],
    columns: list[Column[RankSummary]],
    rows: int | None,
    note: str = "",
) -> Table:
    """Return a table with a row for each rank, in which the blamed ranks are marked."""
    blamed = set(blamed_ranks(summary))
    shown = ranks if rows is None else _sample_ranks(ranks, notable_ranks(summary), rows)
    if shown != ranks:
        note = f"{len(shown)} of {len(ranks):,} ranks; --json has all. {note}".strip()
    table = make_table(title, shown, [Column("rank", lambda r: str(r.rank)), *columns], note)
    table.marked.extend(rank.rank in blamed for rank in shown)
    return table


def _sample_ranks(ranks: list[RankSummary], wanted: list[int], rows: int) -> list[RankSummary]:
    """Return all ranks of a small job, or else the `wanted` ones and four to compare them with."""
    if len(ranks) <= _MAX_RANKS:
        return ranks
    present = {rank.rank for rank in ranks}
    chosen = [rank for rank in wanted if rank in present][:rows]
    others = sorted(present.difference(chosen))
    chosen += [others[(len(others) - 1) * quarter // 3] for quarter in range(4)]
    return [rank for rank in ranks if rank.rank in chosen]


def tables(summary: Summary) -> list[Table]:
    """Return the tables that have content, each cut down to fit one screen."""
    made = [
        steps(summary, _MAX_ROWS),
        phase_spreads(summary),
        gpu_time(summary, _MAX_ROWS),
        collectives(summary, _MAX_ROWS),
        operators("Kernels", summary.kernels, _MAX_ROWS),
        operators("Operators", summary.operators, _MAX_ROWS),
        flops(summary, _MAX_ROWS),
        functions(summary, "rank", _MAX_ROWS),
        functions(summary, "loader", _MAX_ROWS),
        *(make(summary, _MAX_ROWS) for make in (named_ranges, processes, nodes, gpus, overhead)),
    ]
    return [table for table in made if table.has_content]


def brief_tables(summary: Summary) -> list[Table]:
    """Return the tables that were asked for, and the best one if there is no other answer."""
    # On a GPU the arithmetic is counted unasked, and the MFU stands for it.
    made = [flops(summary, _MAX_ROWS)] if summary.gpu_busy_pct is None else []
    if not (summary.findings or summary.accounting or summary.stack_groups):
        untraced = [
            functions(summary, "rank", _MAX_ROWS),
            *(make(summary, _MAX_ROWS) for make in (gpus, nodes, gpu_time, steps)),
        ]
        made += [table for table in untraced if table.has_content][:1]
    return [table for table in made if table.has_content]


def modules(summary: Summary, least_share: float = 0) -> Table:
    """Return the tree, without the modules that take less than that share of the passes."""

    def times_ms(module: ModuleTime) -> tuple[float, float]:
        device_ms = (module.device_forward_ms or 0) + (module.device_backward_ms or 0)
        return module.forward_ms + module.backward_ms, device_ms

    roots = [times_ms(module) for module in summary.modules if module.depth == 0]
    totals_ms = [sum(column) or 1 for column in zip(*roots, strict=True)]

    def share(module: ModuleTime) -> float:
        return float(max(map(operator.truediv, times_ms(module), totals_ms)))

    shown = [module for module in summary.modules if share(module) > least_share]
    columns: list[Column[ModuleTime]] = [
        # Spaces would collapse in Markdown.
        Column("module", lambda m: ". " * m.depth + m.name, is_text=True),
        Column("count", lambda m: m.count if m.count > 1 else ""),
        Column("forward", lambda m: m.forward_ms),
        Column("backward", lambda m: m.backward_ms),
        Column("GPU forward", lambda m: m.device_forward_ms),
        Column("GPU backward", lambda m: m.device_backward_ms),
    ]
    note = (
        f"--json has those under {least_share:.0%}."
        if least_share and shown != summary.modules
        else ""
    )
    whose = next((f.ranks for f in summary.findings[:1] if len(f.ranks) < len(summary.ranks)), None)
    where = f"on {numbered('rank', whose)}" if whose else "on the mean rank"
    table = make_table(f"Modules, in ms a step {where}", shown, columns, note)
    return replace(table, tree=[(module.depth, round(share(module), 4)) for module in shown])


def flops(summary: Summary, rows: int | None) -> Table:
    def rate(per_second: int | None) -> float | str:
        return "no count" if per_second is None else per_second / unit

    found = summary.flops or Flops(per_step=0, per_second=0, peak_pct=None, operators=[])
    name, unit = ("TFLOP/s", 1e12) if found.per_second >= 1e12 else ("GFLOP/s", 1e9)
    columns: list[Column[OperatorFlops]] = [
        Column("name", lambda row: row.name, is_text=True),
        Column("ms", lambda row: row.ms),
        Column(name, lambda row: rate(row.per_second)),
        Column("% of peak", lambda row: row.peak_pct),
    ]
    peak = "" if found.peak_pct is None else f", an MFU of {found.peak_pct:.1f}%"
    rate_text = f"{number(found.per_second / unit)} {name} a rank{peak}"
    title = f"Arithmetic: {rate_text}" if peak else f"Arithmetic: at least {rate_text}"
    return make_table(title, found.operators[:rows], columns)


def steps(summary: Summary, rows: int | None) -> Table:
    def phase(key: str) -> Column[RankSummary]:
        return Column(_PHASES[key], lambda r: getattr(r.phases, key) if r.phases else None)

    columns: list[Column[RankSummary]] = [
        Column("step", lambda r: r.step_ms),
        *map(phase, _PHASES),
        Column("waiting", lambda r: r.wait_ms),
    ]
    timed = [rank for rank in summary.ranks if rank.step_ms is not None]
    waits = any(rank.wait_ms is not None for rank in timed)
    title = "A step, in ms" + (" (waiting for other ranks is part of comms)" if waits else "")
    return _rank_table(title, summary, timed, columns, rows)


def phase_spreads(summary: Summary) -> Table:
    """Return each phase's spread across ranks. It is empty if `steps` shows every rank."""
    spreads = list(summary.phases.items()) if len(summary.ranks) > _MAX_RANKS else []
    names = _PHASES | {"wait_ms": "waiting"}
    return make_table(
        "Across all ranks, in ms a step",
        spreads,
        [
            Column("phase", lambda item: names.get(item[0], item[0]), is_text=True),
            Column("min", lambda item: item[1].min),
            Column("median", lambda item: item[1].median),
            Column("max", lambda item: item[1].max),
            Column("outlying ranks", lambda item: _outliers(item[1], _MAX_ROWS)),
        ],
    )


def _outliers(spread: Spread, limit: int) -> str:
    """Return the furthest outliers, and a count of the rest."""
    named = spread.outliers[:limit]
    rest = (spread.outlier_count or len(spread.outliers)) - len(named)
    return ranges(named, None) + f" +{rest:,}" * bool(rest)


def gpu_time(summary: Summary, rows: int | None) -> Table:
    def idle_pct(rank: RankSummary) -> float | None:
        return 100 * rank.gpu.idle_us / rank.gpu.span_us if rank.gpu and rank.gpu.span_us else None

    columns: list[Column[RankSummary]] = [
        Column("idle %", idle_pct),
        Column("span", lambda r: r.gpu.span_us / 1000 if r.gpu else None),
        Column("compute", lambda r: r.gpu.compute_us / 1000 if r.gpu else None),
        Column("non-compute", lambda r: r.gpu.non_compute_us / 1000 if r.gpu else None),
        Column("idle", lambda r: r.gpu.idle_us / 1000 if r.gpu else None),
        Column("host-bound", lambda r: r.gpu_idle.host_bound_us / 1000 if r.gpu_idle else None),
        Column("overlap %", lambda r: r.gpu.overlap_pct if r.gpu else None),
        Column("peak of tensors", lambda r: byte_size(r.peak_memory_bytes)),
    ]
    title = "The GPU over the whole trace, in ms (host-bound is part of idle)"
    note = "The profiler was on, which can leave a GPU idle. Collectives count as non-compute."
    return _rank_table(title, summary, [r for r in summary.ranks if r.gpu], columns, rows, note)


def collectives(summary: Summary, rows: int | None) -> Table:
    several_groups = len({collective.group for collective in summary.collectives}) > 1

    def name(c: CollectiveSummary) -> str:
        return f"{c.name} [{c.group}]" if several_groups and c.group else c.name

    return make_table(
        "Collectives, in ms a call",
        summary.collectives[:rows],
        [
            Column("name", name, is_text=True),
            Column("ranks", lambda c: ranges(c.ranks, limit=2).replace(" more", "")),
            Column("calls", lambda c: c.count),
            Column("time", lambda c: c.duration_ms),
            Column("waiting", lambda c: c.wait_ms),
            Column("size", lambda c: byte_size(c.size_bytes)),
            Column("GB/s", lambda c: c.bandwidth_gb_per_s),
            Column("last in", lambda c: None if c.last_rank is None else f"rank {c.last_rank}"),
        ],
    )


def operators(title: str, costliest: list[OperatorSummary], rows: int | None) -> Table:
    names = short_names(one.name for one in costliest)
    return make_table(
        f"{title}, in ms over the whole trace on the median rank",
        costliest[:rows],
        [
            Column("name", lambda o: names[o.name], is_text=True),
            Column("calls", lambda o: o.count),
            Column("self", lambda o: o.self_ms.median),
            Column("total", lambda o: o.total_ms),
            Column("max self", lambda o: o.self_ms.max if o.rank_count > 1 else None),
            Column("outliers", lambda o: _outliers(o.self_ms, 2)),
        ],
        f"These are the {MAX_COSTLIEST} costliest. `orch operators` lists all."
        * (len(costliest[:rows]) == MAX_COSTLIEST),
    )


def functions(summary: Summary, role: str, rows: int | None) -> Table:
    return make_table(
        "Python functions" + " in loader workers" * (role == "loader"),
        [function for function in summary.python_functions if function.role == role][:rows],
        [
            Column("function", lambda f: Frame(f.function, f.file).location, is_text=True),
            Column("line", lambda f: f.line and str(f.line)),
            Column("self %", lambda f: f.self_pct),
            Column("total %", lambda f: f.total_pct),
            Column("self ms", lambda f: f.self_ms),
        ],
        "Times are the whole function's. Of samples, the line is its busiest.",
    )


def named_ranges(summary: Summary, rows: int | None) -> Table:
    by_name: defaultdict[str, list[NamedRange]] = defaultdict(list)
    for timing in (timing for rank in summary.ranks for timing in rank.ranges):
        by_name[timing.name].append(timing)
    longest = sorted(by_name.values(), key=lambda timings: -max(t.total_ms for t in timings))
    return make_table(
        "Named ranges, in ms over the window",
        longest[:rows],
        [
            Column("name", lambda timings: timings[0].name, is_text=True),
            Column("calls", lambda timings: round(median(t.count for t in timings))),
            Column("median rank", lambda timings: median(t.total_ms for t in timings)),
            Column("slowest rank", lambda timings: max(t.total_ms for t in timings)),
        ],
    )


def processes(summary: Summary, rows: int | None) -> Table:
    columns: list[Column[RankSummary]] = [
        Column("node", lambda r: r.node, is_text=True),
        Column("CPU %", lambda r: r.process.cpu_pct if r.process else None),
        Column(
            "waiting for a core %", lambda r: r.process.runqueue_wait_pct if r.process else None
        ),
        Column("memory", lambda r: byte_size(r.process.rss_bytes) if r.process else None),
    ]
    return _rank_table("Processes", summary, [r for r in summary.ranks if r.process], columns, rows)


def overhead(summary: Summary, rows: int | None) -> Table:
    def figure(header: str, key: str) -> Column[RankSummary]:
        return Column(header, lambda r: getattr(r.overhead, key))

    columns: list[Column[RankSummary]] = [
        figure("step before", "step_ms_before"),
        figure("during", "step_ms_during"),
        figure("after", "step_ms_after"),
        figure("longest pause", "longest_pause_ms"),
        figure("injection", "injection_pause_ms"),
        Column("written", lambda r: byte_size(r.overhead.bytes_written) if r.overhead else None),
    ]
    measured = [rank for rank in summary.ranks if rank.overhead]
    is_timed = any(rank.overhead and rank.overhead.step_ms_before for rank in measured)
    note = "The steps are those next to the capture. A job's own speed can change meanwhile."
    title = "What the capture cost, in ms"
    return _rank_table(title, summary, measured, columns, rows, note * is_timed)


def nodes(summary: Summary, rows: int | None) -> Table:
    def amount(header: str, key: str) -> Column[NodeSummary]:
        return Column(header, lambda node: byte_size(_mean(node.metrics, key)))

    busiest = sorted(summary.nodes, key=lambda node: -(_mean(node.metrics, "cpu_pct") or 0))
    return make_table(
        "Nodes, on average",
        busiest[:rows],
        [
            Column("node", lambda node: node.node, is_text=True),
            Column("CPU %", lambda node: _mean(node.metrics, "cpu_pct")),
            amount("memory free", "memory_available_bytes"),
            amount("read/s", "disk_read_bytes_per_s"),
            amount("written/s", "disk_write_bytes_per_s"),
            amount("net in/s", "network_received_bytes_per_s"),
            amount("net out/s", "network_sent_bytes_per_s"),
        ],
        f"The {rows} busiest of {len(busiest):,}; --json has all." * (busiest[:rows] != busiest),
    )


def gpus(summary: Summary, rows: int | None) -> Table:
    def throttled(gpu: GpuSummary) -> float | None:
        return None if gpu.throttled_pct is None else max(gpu.throttled_pct.values(), default=0.0)

    def reading(header: str, key: str) -> Column[GpuSummary]:
        return Column(header, lambda gpu: _mean(gpu.metrics, key))

    every = [gpu for node in summary.nodes for gpu in node.gpus]
    every.sort(key=lambda gpu: (-(throttled(gpu) or 0), not gpu.ranks))
    table = make_table(
        "GPUs, on average",
        every[:rows],
        [
            Column("GPU", lambda gpu: gpu.name or gpu.uuid, is_text=True),
            Column("ranks", lambda gpu: ranges(gpu.ranks, limit=1)),
            reading("busy %", "busy_pct"),
            reading("tensor %", "tensor_pct"),
            reading("NVML %", "utilization_pct"),
            Column("memory in use", lambda gpu: byte_size(_mean(gpu.metrics, "memory_used_bytes"))),
            reading("W", "power_w"),
            Column("Wh/step", lambda gpu: gpu.energy_wh_per_step),
            reading("deg C", "temperature_c"),
            Column("throttled %", throttled),
            Column("other processes", lambda gpu: len(gpu.other_processes or ()) or None),
        ],
        f"{rows} of {len(every):,}, most throttled first; --json has all."
        * (every[:rows] != every),
    )
    blamed = set(blamed_ranks(summary))
    table.marked.extend(not blamed.isdisjoint(gpu.ranks) for gpu in every[:rows])
    return table


def _mean(metrics: Mapping[str, MetricStats | None], key: str) -> float | None:
    stats = metrics.get(key)
    return stats.mean if stats else None
