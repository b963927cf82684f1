"""Shows a session's progress on stderr."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from orch.cli import output
from orch_analysis.schema.service import Progress
from orch_analysis.wording import format_ranks, printable

# With more ranks than this, those in the same state share a line.
_RANKS_SHOWN_APART = 16
_STATES = {"lead_in": "measuring one step", "warming_up": "warming up"}


@contextlib.contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
    console = output.console(stderr=True)
    if not console.is_terminal:
        yield _line_printer()
        return
    spinner = Spinner("dots", "Starting")
    with Live(spinner, console=console, transient=True, redirect_stdout=False) as live:
        yield lambda progress: live.update(_table(progress, spinner))


def _line_printer() -> Callable[[Progress], None]:
    """Return a display for logs, which prints a line whenever some rank changes state."""
    last = ""

    def show(progress: Progress) -> None:
        nonlocal last
        ranks = _groups(progress, apart=False) if progress.status == "running" else []
        line = "; ".join([_headline(progress), *(f"{who} {state}" for who, state, _ in ranks)])
        if line != last and not progress.is_final:
            output.note(last := line)

    return show


def _table(progress: Progress, spinner: Spinner) -> Table:
    spinner.update(text=Text(printable(_headline(progress))))
    ranks = Table.grid(padding=(0, 2))
    for who, state, done in _groups(progress, apart=len(progress.ranks) <= _RANKS_SHOWN_APART):
        count = f"{done} of {progress.steps} steps" if progress.steps else f"{done} steps"
        bar = ProgressBar(progress.steps, done or 0, width=24)
        ranks.add_row(f"  {who}", bar, "" if done is None else count, state)
    whole = Table.grid()
    whole.add_row(spinner)
    whole.add_row(ranks)
    return whole


def _headline(progress: Progress) -> str:
    return f"Session {progress.id}: {progress.detail or progress.status}"


def _groups(progress: Progress, *, apart: bool) -> list[tuple[str, str, int | None]]:
    """Return each group of ranks, its state, and the fewest steps that one of them has recorded."""
    groups = defaultdict(list)
    for rank in progress.ranks:
        groups[rank.rank if apart else None, rank.state].append(rank)
    return [
        (
            f"rank{'s' * (len(ranks) > 1)} {format_ranks(rank.rank for rank in ranks)}",
            _STATES.get(state, state),
            min((r.steps_done for r in ranks if r.steps_done is not None), default=None),
        )
        for (_, state), ranks in groups.items()
    ]
