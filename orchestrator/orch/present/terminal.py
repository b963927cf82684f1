"""Prints summaries and tables to a terminal."""

import sys
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import rich.table
from rich.cells import cell_len
from rich.console import Console, OverflowMethod
from rich.segment import Segment, SegmentLines
from rich.text import Text

from orch.present import roles, verdict
from orch.present.tables import Column, Table, brief_tables, make_table, modules, tables
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Summary
from orch_analysis.wording import NOT_MEASURED, counted, number, printable

if TYPE_CHECKING:
    from orch_analysis.schema.exports import Leaf, StackReport

_MAX_WIDTH = 120
_MIN_NAME_WIDTH = 12
_MIN_PARAGRAPH_WIDTH = 20
_COLUMN_GAP = 2
_UNLIMITED_WIDTH = sys.maxsize
_MAX_FINDINGS = 5
_MAX_STACKS = 6
_MAX_FRAMES = 8
_MAX_NOTES, _BRIEF_NOTES = 12, 3
_MAX_CALLERS = 3
_LEAST_MODULE_SHARE = 0.01


class Terminal:
    """Prints text that may come from users, without taking any of it for markup or escapes."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.width = min(console.width, _MAX_WIDTH)

    def blank(self) -> None:
        self._console.print()

    def line(self, text: str, style: str = "") -> None:
        """Print one line without wrapping it, so that a path can be copied."""
        self._console.print(_text(text, style), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", lead: str = "") -> None:
        """Print wrapped text, indented to hang from `lead`."""
        grid = rich.table.Table.grid()
        if lead:
            grid.add_column(width=len(lead), no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(*(_text(part, style) for part in ([lead, text] if lead else [text])))
        self._print(grid, max(self.width, len(lead) + _MIN_PARAGRAPH_WIDTH))

    def table(self, table: Table) -> None:
        """Print a titled table with one line a row. Names may be cut to fit, but never figures."""
        overflow: OverflowMethod = "crop" if self._console.options.ascii_only else "ellipsis"
        overflow = "fold" if table.wraps else overflow

        def cells(row: list[str]) -> list[Text]:
            return [
                Text(printable(cell), no_wrap=not table.wraps, overflow=overflow) for cell in row
            ]

        grid = _borderless(header_style="dim")
        for header, is_text in zip(cells(table.headers), table.is_text, strict=True):
            grid.add_column(header, justify="left" if is_text else "right", no_wrap=not is_text)
        for row, is_marked in zip_longest(table.rows, table.marked):
            grid.add_row(*cells(row), style="bold red" if is_marked else None)
        self.blank()
        self.paragraph(table.title, "bold")
        self._print(grid, max(self.width, _least_width(table)))
        if table.note:
            self.paragraph(table.note, "dim")

    def listing(self, headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
        """Print a table whose last column alone wraps, so that ids stay whole."""
        grid = _borderless(*headers)
        for column in grid.columns[:-1]:
            column.no_wrap = True
        for row in rows:
            cells = (NOT_MEASURED if cell is None else str(cell) for cell in row)
            grid.add_row(*(Text("\n").join(map(_text, cell.split("\n"))) for cell in cells))
        self._print(grid, self._console.width)

    def labelled(self, values: Iterable[tuple[str, str]]) -> None:
        """Print each value whole beside its label, so that it can be copied."""
        grid = _borderless(show_header=False)
        for pair in values:
            grid.add_row(*map(_text, pair))
        self._print(grid, _UNLIMITED_WIDTH)

    def _print(self, grid: rich.table.Table, width: int) -> None:
        """Print a table without the spaces with which rich pads the end of each line."""
        options = self._console.options.update_width(width)
        lines = self._console.render_lines(grid, options, pad=False)
        self._console.print(SegmentLines(map(_stripped, lines), new_lines=True), crop=False)


def _least_width(table: Table) -> int:
    """Return the width below which rich would have to cut figures as well as names."""
    columns = zip(table.headers, *table.rows, strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    least = [
        min(width, _MIN_NAME_WIDTH) if is_text else width
        for width, is_text in zip(widths, table.is_text, strict=True)
    ]
    return sum(least) + _COLUMN_GAP * (len(least) - 1)


def _stripped(line: list[Segment]) -> list[Segment]:
    width = cell_len("".join(segment.text for segment in line).rstrip())
    return Segment.adjust_line_length(line, width, pad=False)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _borderless(*headers: str, **options: Any) -> rich.table.Table:
    return rich.table.Table(
        *headers, box=None, padding=(0, _COLUMN_GAP, 0, 0), pad_edge=False, **options
    )


def print_summary(
    summary: Summary,
    console: Console,
    *,
    verbose: bool = False,
    with_modules: bool = False,
    when_stored: Callable[[], Summary] | None = None,
) -> None:
    """Print the verdict, what limits it, the accounting, and where the rest is."""
    terminal = Terminal(console)
    print_findings(terminal, summary, in_full=_MAX_FINDINGS if verbose else 1)
    if not summary.findings:
        terminal.paragraph(verdict.no_finding(summary), "bold")
    _plan(terminal, summary, verbose)
    checks = verdict.checks(summary) if verbose or not summary.opportunities else []
    for sentence in filter(None, [verdict.coverage(summary), *checks]):
        terminal.paragraph(sentence)
    most, rest = (_MAX_NOTES, "--json") if verbose else (_BRIEF_NOTES, "--verbose")
    print_notes(terminal, "Incomplete", verdict.incomplete(summary), "red", most, rest)
    print_notes(terminal, "Warnings", summary.warnings, "yellow", most, rest)
    if accounting := verdict.accounting(summary):
        terminal.blank()
        terminal.paragraph(accounting)
    lanes = [f"{roles.listed([one])}: {roles.described(one)}" for one in summary.roles]
    print_notes(terminal, "Roles, with their ranks", lanes)
    _stacks(terminal, summary, verbose)
    every = tables(summary)
    shown = every if verbose else brief_tables(summary)
    for table in shown:
        terminal.table(table)
    if with_modules and summary.modules:
        terminal.table(modules(summary, _LEAST_MODULE_SHARE))
    elif with_modules:
        terminal.blank()
        terminal.paragraph("No modules are on record. `orch profile --modules` records them.")
    if when_stored:
        print_notes(terminal, "Warnings", when_stored().warnings[len(summary.warnings) :], "yellow")
    _where_the_rest_is(terminal, summary, len(every) - len(shown))


def _plan(terminal: Terminal, summary: Summary, verbose: bool) -> None:
    """Print each opportunity with the step that would follow. Beside a finding, that is all."""
    if not summary.opportunities:
        return
    terminal.paragraph(verdict.plan(summary), "bold")
    for index, one in enumerate(summary.opportunities):
        terminal.paragraph(one.title, "yellow", f"{number(one.predicted_step_ms):>6} ms  ")
        is_first = not (index or summary.findings)
        details = [one.location, *one.evidence] if verbose or is_first else []
        for text in filter(None, [*details, one.advice * (verbose or not summary.findings)]):
            terminal.paragraph(text, lead=" " * 11)
    terminal.blank()


def _where_the_rest_is(terminal: Terminal, summary: Summary, hidden: int) -> None:
    session, more = summary.session, f"--verbose adds {counted(hidden, 'table')}."
    if session or hidden:
        terminal.blank()
    if session:
        terminal.line(f"Session {session.id} ({session.status})", "bold")
        terminal.line(session.url)
        more = "`orch open` shows its report." + f" `orch show` with {more}" * bool(hidden)
    if session or hidden:
        terminal.paragraph(more, "dim")


def print_findings(terminal: Terminal, summary: Summary, in_full: int = _MAX_FINDINGS) -> None:
    """Print the first findings. After `in_full` of them, each gets only its line and cost."""
    findings = summary.findings[:_MAX_FINDINGS]
    for index, finding in enumerate(findings, 1):
        terminal.paragraph(verdict.title(finding), "bold red", f"{index}. " * (len(findings) > 1))
        for label, text in _facts(finding, summary, is_whole=index <= in_full):
            if text:
                terminal.paragraph(text, lead=f"   {label:<7}")
        terminal.blank()
    if len(summary.findings) > len(findings):
        terminal.paragraph(
            f"--json has {counted(len(summary.findings) - len(findings), 'more finding')}."
        )


def _facts(finding: Finding, summary: Summary, *, is_whole: bool) -> list[tuple[str, str | None]]:
    facts = [
        ("Where", finding.location),
        ("Role", finding.role),
        ("Node", verdict.nodes(finding, summary)),
        ("Cost", verdict.cost(finding, summary)),
    ]
    why = [("" if index else "Why", line) for index, line in enumerate(finding.evidence)]
    return [*facts, *why, ("Next", finding.advice)] if is_whole else facts


def _stacks(terminal: Terminal, summary: Summary, verbose: bool) -> None:
    shown = stacks = verdict.stacks(summary)
    if not verbose:
        shown = stacks[:1]
    elif len(stacks) > _MAX_STACKS:
        # The last is the largest group, which shows where the rest wait.
        shown = [*stacks[: _MAX_STACKS - 1], stacks[-1]]
    for stack in shown:
        terminal.blank()
        terminal.paragraph(stack.title + f" at {stack.location}" * bool(stack.location), "bold")
        for is_shown, frames in stack.parts(_MAX_FRAMES):
            for text in frames if is_shown else [f"and {counted(len(frames), 'more frame')}"]:
                terminal.paragraph(text, "" if is_shown else "dim", lead="   ")
    if hidden := len(stacks) - len(shown):
        rest = "--json" if verbose else "--verbose"
        terminal.paragraph(f"{rest} has {counted(hidden, 'more stack')}.", "dim")


def print_notes(
    terminal: Terminal,
    title: str,
    notes: list[str],
    colour: str = "",
    most: int = _MAX_NOTES,
    rest: str = "--json",
) -> None:
    if notes:
        terminal.blank()
        terminal.paragraph(title, f"bold {colour}")
    for note in notes[:most]:
        terminal.paragraph(note, lead="- ")
    if len(notes) > most:
        terminal.paragraph(f"{rest} has {len(notes) - most:,} more.", "dim")


def print_leaves(report: "StackReport", library: str | None, console: Console) -> None:
    """Print the tables of leaf frames for `orch stacks`."""
    from orch_analysis.export.stacks import role_title

    columns: list[Column[Leaf]] = [
        Column("share %", lambda leaf: leaf.share_pct),
        Column("peers %", lambda leaf: leaf.peers_pct),
        Column("samples", lambda leaf: leaf.samples),
        Column("ms", lambda leaf: leaf.time_ms),
        Column("leaf", lambda leaf: leaf.location, is_text=True),
        Column(f"in {library or 'your code'}", _attribution, is_text=True),
        Column("called from", _callers, is_text=True),
    ]
    terminal = Terminal(console)
    for table in report.tables:
        shown = len(table.leaves)
        note = f"{shown} of {table.leaf_count:,} rows; --rows all shows the rest."
        title = f"Leaf frames of {role_title(table.name, table.role)}"
        terminal.table(make_table(title, table.leaves, columns, note * (shown < table.leaf_count)))
    for warning in report.warnings:
        terminal.paragraph(warning, "yellow", lead="- ")


def _attribution(leaf: "Leaf") -> str | None:
    return leaf.attributed_to.location if leaf.attributed_to else None


def _callers(leaf: "Leaf") -> str | None:
    return " < ".join(leaf.callers[:_MAX_CALLERS]) if leaf.callers else None
