"""A table of plain cells, and how one is cut down to what fits a screen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from orch.render.words import NOT_MEASURED, number
from orch_analysis.summary import RankSummary, Summary

T = TypeVar("T")

MAX_RANKS = 16
MAX_ROWS = 8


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


def rank_table(
    title: str, summary: Summary, ranks: list[RankSummary], columns: list[Column[RankSummary]]
) -> Table:
    blamed = [r for f in summary.findings if len(f.ranks) < len(summary.ranks) for r in f.ranks]
    outliers = [rank for spread in summary.phases.values() for rank in spread.outliers]
    shown = _notable(ranks, [*blamed, *outliers])
    note = f"{len(shown)} of {len(ranks):,} ranks; --json has all." if shown != ranks else ""
    table = make_table(title, shown, [Column("rank", lambda r: str(r.rank)), *columns], note)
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
