"""Prints a run's history to a terminal: its findings, then step time and memory as charts."""

from collections.abc import Callable, Sequence

import numpy as np
from rich.console import Console

from orch.present import roles, verdict
from orch.present.terminal import Terminal, print_findings, print_notes
from orch_analysis.schema.history import HistoryMark, JobHistory, MarkKind
from orch_analysis.schema.summary import Summary
from orch_analysis.spans import Floats
from orch_analysis.wording import byte_size, counted, duration, ms, name_ranks, number

_LABEL_WIDTH = 10
_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " ___---=#"
# Where marks share a column, the last of these is drawn.
_SYMBOLS: dict[MarkKind, str] = {"recurring": ".", "faster": "v", "stall": "!", "slower": "^"}
_MAX_MARKS_LISTED, _STARTUP_PARTS = 8, 6


def print_history(history: JobHistory, console: Console) -> None:
    terminal = Terminal(console)
    mean_ms = sum(share.ms for share in history.accounting) or None
    print_findings(terminal, Summary(findings=history.findings, step_ms=mean_ms))
    if not history.findings:
        terminal.paragraph(no_finding(history), "bold")
    terminal.paragraph(coverage(history))
    _print_time(terminal, history)
    if history.points:
        _Charts(terminal, history, _ASCII_BLOCKS if console.options.ascii_only else _BLOCKS).print()
    listed = [mark for mark in history.marks if mark.kind != "recurring"][-_MAX_MARKS_LISTED:]
    print_notes(terminal, "Latest changes and stalls", list(map(_dated, listed)))
    runs = [
        f"{run.run}: {counted(run.steps, 'step')}, until {run.ended:%Y-%m-%d %H:%M:%S} UTC"
        for run in history.earlier_runs
    ]
    print_notes(terminal, "Other runs, for --run", runs)
    print_notes(terminal, "Warnings", history.warnings, "yellow")


def no_finding(history: JobHistory) -> str:
    if history.step_ms is None:
        return "No verdict: the run has made too few steps."
    return "No lasting slowdown, costly stall or leak shows in this run's history."


def coverage(history: JobHistory) -> str:
    parts = [f"Job {history.job}", f"run {history.run}"]
    parts += [name_ranks(history.ranks)] if history.ranks else []
    sentences = [", ".join([*parts, counted(history.steps, "step")]) + ".", history.ending]
    if len(history.roles) > 1:
        sentences.append(f"Its roles, with their ranks: {roles.listed(history.roles)}.")
    if history.accounting:
        sentences.append(f"A mean step, in ms: {verdict.shares(history.accounting)}.")
    if history.lost_pct is not None:
        sentences.append(f"{number(history.lost_pct)}% of its recent steps' time was lost.")
    if history.step_ms is not None and not history.findings:
        sentences.append("What is slow in every step needs `orch profile`.")
    return " ".join(filter(None, sentences))


def _print_time(terminal: Terminal, history: JobHistory) -> None:
    """Print how much of the job's time was useful, and where its start-up went."""
    if goodput := history.goodput:
        share = goodput.useful_s / (goodput.wall_s or 1)
        launches = f", over {goodput.launches} launches" * (goodput.launches > 1)
        title = f"{share:.0%} of {duration(goodput.wall_s)} was useful{launches}"
        redone = {"steps done again": f" ({goodput.redone_steps or 0:,})"}
        notes = [f"{duration(one.s)}: {one.name}{redone.get(one.name, '')}" for one in goodput.lost]
        if goodput.redone_steps is None:
            notes.append("Steps that were done again count as useful: no checkpoint was seen.")
        if goodput.save_every_s:
            notes.append(
                "At this rate of failure and cost of saving, a checkpoint every "
                f"{duration(goodput.save_every_s)} would lose least."
            )
        print_notes(terminal, title, notes)
    if startup := history.startup:
        parts = [f"{duration(part.s)}: {part.location}" for part in startup.parts]
        until = "the first step" if history.steps else "the end, with no step"
        print_notes(terminal, f"{duration(startup.s)} to {until}", parts, most=_STARTUP_PARTS)


def _dated(mark: HistoryMark) -> str:
    return f"{mark.time:%Y-%m-%d %H:%M:%S} UTC, {verdict.describe_mark(mark)}"


class _Charts:
    """Bar charts that share one axis of steps. A column is the mean of its steps."""

    def __init__(self, terminal: Terminal, history: JobHistory, blocks: str) -> None:
        self._terminal, self._history, self._blocks = terminal, history, blocks
        self._steps = np.array([*(point.step for point in history.points), history.steps])
        self._columns = max(terminal.width - _LABEL_WIDTH - 2, 10)

    def print(self) -> None:
        points = self._history.points
        self._chart("Usual step time", [point.step_ms for point in points], 6, ms)
        marks = self._history.marks
        self._row("", self._marks(marks), "bold red")
        self._axis()
        if kinds := [kind for kind in _SYMBOLS if any(mark.kind == kind for mark in marks)]:
            self._row("", "   ".join(f"{_SYMBOLS[kind]} {kind}" for kind in kinds), "dim")
        for title, name in (
            ("Host memory", "host_bytes"),
            ("GPU tensors between steps", "gpu_bytes"),
        ):
            if any(sizes := [getattr(point, name) for point in points]):
                self._chart(f"{title}, the most on any rank", sizes, 3, byte_size)
                self._axis()

    def _chart(
        self, title: str, values: Sequence[float | None], rows: int, spell: Callable[[float], str]
    ) -> None:
        means = self._by_column(values)
        top = float(means.max())
        self._terminal.blank()
        self._terminal.line(title, "bold")
        levels = len(self._blocks) - 1
        heights = np.ceil(means / (top or 1) * rows * levels).astype(int)
        for row in reversed(range(rows)):
            label = spell(top) if row == rows - 1 else "" if row else "0"
            fills = (heights - row * levels).clip(0, levels)
            self._row(label, "".join(self._blocks[fill] for fill in fills))

    def _by_column(self, values: Sequence[float | None]) -> Floats:
        """Return each column's mean, or 0 where none of its steps has a value."""
        known = np.diff(self._steps) * [value is not None for value in values]
        edges = np.linspace(self._steps[0], self._steps[-1], self._columns + 1)
        totals, counts = (
            np.diff(np.interp(edges, self._steps, np.append(0, np.cumsum(amounts))))
            for amounts in (known * [value or 0 for value in values], known)
        )
        return np.asarray(totals / np.maximum(counts, 1e-9))

    def _marks(self, marks: list[HistoryMark]) -> str:
        row = [" "] * self._columns
        for mark in sorted(marks, key=lambda mark: list(_SYMBOLS).index(mark.kind)):
            column = np.interp(mark.step, self._steps[[0, -1]], [0, self._columns - 1])
            row[round(column)] = _SYMBOLS[mark.kind]
        return "".join(row)

    def _axis(self) -> None:
        first = f"step {self._steps[0]:,}"
        self._row("", first + f" {self._steps[-1]:,}".rjust(self._columns - len(first)), "dim")

    def _row(self, label: str, text: str, style: str = "") -> None:
        self._terminal.line(f"{label:>{_LABEL_WIDTH}}  {text}".rstrip(), style)
