"""A summary's tables as plain cells, each cut down to what fits one screen."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Generic, TypeVar

from orch.render.words import NOT_MEASURED, byte_size, number, ranges
from orch_analysis.stacks.model import Frame
from orch_analysis.summary import (
    CollectiveSummary,
    NamedRange,
    OperatorSummary,
    RankSummary,
    Summary,
)

T = TypeVar("T")

MAX_RANKS = 16
MAX_ROWS = 8

# So many kernels' names open alike that a narrow column would show nothing else.
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")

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
    """The rows of ranks that a finding blames."""


def tables(summary: Summary) -> list[Table]:
    made = [
        _steps(summary),
        _phases(summary),
        _gpu_time(summary),
        _collectives(summary.collectives),
        _operators("Kernels", summary.kernels),
        _operators("Operators", summary.operators),
        _functions(summary, "rank", "Python functions"),
        _functions(summary, "loader", "Python functions in loader workers"),
        _named_ranges(summary.ranks),
        _processes(summary),
        _overhead(summary),
    ]
    return [table for table in made if table.rows and len(table.headers) > 1]


def _table(title: str, items: Sequence[T], columns: Sequence[Column[T]], note: str = "") -> Table:
    cells = [(column, [_cell(column.value(item)) for item in items]) for column in columns]
    kept = [(column, texts) for column, texts in cells if set(texts) - {NOT_MEASURED, ""}]
    rows = [list(row) for row in zip(*(texts for _, texts in kept), strict=True)]
    return Table(title, [c.header for c, _ in kept], [c.is_text for c, _ in kept], rows, note)


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)


def _by_rank(
    title: str, summary: Summary, ranks: list[RankSummary], columns: list[Column[RankSummary]]
) -> Table:
    blamed = [r for f in summary.findings if len(f.ranks) < len(summary.ranks) for r in f.ranks]
    outliers = [rank for spread in summary.phases.values() for rank in spread.outliers]
    shown = _notable(ranks, [*blamed, *outliers])
    note = f"{len(shown)} of {len(ranks):,} ranks; --json has all." if shown != ranks else ""
    table = _table(title, shown, [Column("rank", lambda r: str(r.rank)), *columns], note)
    table.marked.extend(rank.rank in blamed for rank in shown)
    return table


def _notable(ranks: list[RankSummary], standing_out: Iterable[int]) -> list[RankSummary]:
    """All of a small job. Of a large one, those that stand out and a few to compare them with."""
    if len(ranks) <= MAX_RANKS:
        return ranks
    present = {rank.rank for rank in ranks}
    chosen = [rank for rank in dict.fromkeys(standing_out) if rank in present][:MAX_ROWS]
    others = sorted(present.difference(chosen))
    chosen += [others[(len(others) - 1) * quarter // 3] for quarter in range(4)]
    return [rank for rank in ranks if rank.rank in chosen]


def _steps(summary: Summary) -> Table:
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
    return _by_rank(title, summary, timed, columns)


def _phases(summary: Summary) -> Table:
    """Only where the table of ranks could not show them all."""
    spreads = list(summary.phases.items()) if len(summary.ranks) > MAX_RANKS else []
    names = _PHASES | {"wait_ms": "waiting"}
    return _table(
        "Across all ranks, in ms a step",
        spreads,
        [
            Column("phase", lambda item: names.get(item[0], item[0]), is_text=True),
            Column("min", lambda item: item[1].min),
            Column("median", lambda item: item[1].median),
            Column("max", lambda item: item[1].max),
            Column("outlying ranks", lambda item: ranges(item[1].outliers)),
        ],
    )


def _gpu_time(summary: Summary) -> Table:
    columns: list[Column[RankSummary]] = [
        Column("span", lambda r: r.gpu.span_us / 1000 if r.gpu else None),
        Column("compute", lambda r: r.gpu.compute_us / 1000 if r.gpu else None),
        Column("non-compute", lambda r: r.gpu.non_compute_us / 1000 if r.gpu else None),
        Column("idle", lambda r: r.gpu.idle_us / 1000 if r.gpu else None),
        Column("host-bound", lambda r: r.gpu_idle.host_bound_us / 1000 if r.gpu_idle else None),
        Column("overlap %", lambda r: r.gpu.overlap_pct if r.gpu else None),
        Column("peak memory", lambda r: byte_size(r.peak_memory_bytes)),
    ]
    title = "The GPU over the whole trace, in ms (host-bound is part of idle)"
    return _by_rank(title, summary, [rank for rank in summary.ranks if rank.gpu], columns)


def _collectives(collectives: list[CollectiveSummary]) -> Table:
    several_groups = len({collective.group for collective in collectives}) > 1

    def name(c: CollectiveSummary) -> str:
        return f"{c.name} [{c.group}]" if several_groups and c.group else c.name

    return _table(
        "Collectives, in ms a call",
        collectives[:MAX_ROWS],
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


def _operators(title: str, operators: list[OperatorSummary]) -> Table:
    return _table(
        f"{title}, in ms over the whole trace on the median rank",
        operators[:MAX_ROWS],
        [
            Column("name", lambda o: _BOILERPLATE.sub("", o.name), is_text=True),
            Column("calls", lambda o: o.count),
            Column("self", lambda o: o.self_ms.median),
            Column("total", lambda o: o.total_ms),
            Column("max self", lambda o: o.self_ms.max if o.rank_count > 1 else None),
            Column("outliers", lambda o: ranges(o.self_ms.outliers, 2).replace(" more", "")),
        ],
    )


def _functions(summary: Summary, role: str, title: str) -> Table:
    return _table(
        title,
        [function for function in summary.python_functions if function.role == role][:MAX_ROWS],
        [
            Column("function", lambda f: Frame(f.function, f.file, f.line).location, is_text=True),
            Column("self %", lambda f: f.self_pct),
            Column("total %", lambda f: f.total_pct),
            Column("self ms", lambda f: f.self_ms),
        ],
    )


def _named_ranges(ranks: list[RankSummary]) -> Table:
    by_name: defaultdict[str, list[NamedRange]] = defaultdict(list)
    for timing in (timing for rank in ranks for timing in rank.ranges):
        by_name[timing.name].append(timing)
    longest = sorted(by_name.values(), key=lambda timings: -max(t.total_ms for t in timings))
    return _table(
        "Named ranges, in ms over the window",
        longest[:MAX_ROWS],
        [
            Column("name", lambda timings: timings[0].name, is_text=True),
            Column("calls", lambda timings: round(median(t.count for t in timings))),
            Column("median rank", lambda timings: median(t.total_ms for t in timings)),
            Column("slowest rank", lambda timings: max(t.total_ms for t in timings)),
        ],
    )


def _processes(summary: Summary) -> Table:
    columns: list[Column[RankSummary]] = [
        Column("node", lambda r: r.node, is_text=True),
        Column("CPU %", lambda r: r.process.cpu_pct if r.process else None),
        Column(
            "waiting for a core %", lambda r: r.process.runqueue_wait_pct if r.process else None
        ),
        Column("memory", lambda r: byte_size(r.process.rss_bytes) if r.process else None),
    ]
    return _by_rank("Processes", summary, [r for r in summary.ranks if r.process], columns)


def _overhead(summary: Summary) -> Table:
    def figure(header: str, key: str) -> Column[RankSummary]:
        return Column(header, lambda r: getattr(r.overhead, key))

    columns: list[Column[RankSummary]] = [
        figure("step before", "step_ms_before"),
        figure("during", "step_ms_during"),
        figure("after", "step_ms_after"),
        figure("longest pause", "longest_pause_ms"),
        Column("written", lambda r: byte_size(r.overhead.bytes_written) if r.overhead else None),
    ]
    measured = [rank for rank in summary.ranks if rank.overhead]
    return _by_rank("What the capture cost, in ms", summary, measured, columns)
