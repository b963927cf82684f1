"""Lays out a comparison for the terminal, as Markdown and as a report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from orch.present import markdown
from orch.present.figures import Flame, flame_of
from orch.present.pages import fill
from orch.present.tables import Column, Table, make_table
from orch.present.terminal import Terminal, print_notes
from orch_analysis.compare.changes import Explanation, Side, phase_of
from orch_analysis.compare.work import Cell
from orch_analysis.export.flame import call_tree
from orch_analysis.schema.compare import Change, Comparison, Count, Difference, SideSummary
from orch_analysis.schema.stacks import ROLES, Frame, Role, Weights
from orch_analysis.stacks.functions import total_weights
from orch_analysis.wording import byte_size, counted, number, ranges, some_of

_MAX_ROWS = 12
_MAX_POOLED = 32
# Of a step.
_LEAST_SHOWN = 0.002
_STYLES = {"regression": "bold red", "improvement": "bold green"}


def print_comparison(terminal: Terminal, comparison: Comparison) -> None:
    terminal.paragraph(comparison.title, _STYLES.get(comparison.result, "bold"))
    for note in _notes(comparison):
        terminal.paragraph(note)
    for table in _tables(comparison, _MAX_ROWS):
        terminal.table(table)
    print_notes(terminal, "Warnings", comparison.warnings, "yellow")


def comparison_markdown(comparison: Comparison) -> str:
    notes = [*_notes(comparison), *comparison.warnings]
    return markdown.document(comparison.title, notes, _tables(comparison, _MAX_ROWS))


def render_comparison(
    comparison: Comparison, explanation: Explanation, base: Side, candidate: Side
) -> bytes:
    weights = {"Operators": tuple(map(_cell_weights, explanation.work))}
    for role in ROLES:
        title = "Python" if role == "rank" else "Loader workers"
        pairs = zip((base, candidate), explanation.ranks, strict=True)
        weights[title] = tuple(_stack_weights(side, ranks, role) for side, ranks in pairs)
    sampled = [(title, pair) for title, pair in weights.items() if all(pair)]
    flames = [
        flame for title, pair in [*sampled[1:], *sampled[:1]] for flame in _flames(title, *pair)
    ]
    return fill(
        "comparison.html",
        comparison=comparison,
        remarks=list(_notes(comparison)),
        tables=_tables(comparison, None),
        flames=flames,
    )


def _notes(comparison: Comparison) -> Iterator[str]:
    def describe(label: str, side: SideSummary) -> str:
        kind = "profiled step" if side.is_profiled else "unprofiled step"
        return f"{label}: {some_of(side.sources)}, {counted(side.steps, kind)}."

    if (limit := comparison.max_regression_pct) is not None:
        if comparison.exceeds_limit:
            yield f"That is over the limit of {limit:g}%."
        elif comparison.gate == "undecided":
            yield f"It may be over the limit of {limit:g}%, but not beyond the noise."
        else:
            yield f"That is within the limit of {limit:g}%."
    if comparison.advice:
        yield comparison.advice
    phases: dict[str, float] = defaultdict(float)
    for change in comparison.changes:
        phases[change.phase.replace("_", " ")] += change.delta_ms
    least_ms = _LEAST_SHOWN * comparison.base.step_ms
    if large := [f"{name} {_signed(ms)}" for name, ms in phases.items() if abs(ms) >= least_ms]:
        yield f"By phase, in ms: {', '.join(large)}."
    yield f"{describe('Base', comparison.base)} {describe('Candidate', comparison.candidate)}"


def _tables(comparison: Comparison, rows: int | None) -> list[Table]:
    def what(change: Change) -> str:
        names = filter(None, (change.module, change.operator, change.kernel, change.collective))
        is_spread = change.resource and not change.location
        return " > ".join(names) or ("no single cause" if is_spread else "")

    changes, note = comparison.changes, ""
    if rows is not None:
        large = sorted(changes, key=lambda change: -abs(change.delta_ms))[:rows]
        least_ms = _LEAST_SHOWN * comparison.base.step_ms
        changes = [c for c in changes if c in large and abs(c.delta_ms) >= least_ms]
        if rest := [change.delta_ms for change in comparison.changes if change not in changes]:
            note = f"Smaller changes add up to {sum(rest):+.2f} ms. "
    if comparison.result in ("same", "inconclusive"):
        note += "These may be noise."
    change_columns: list[Column[Change]] = [
        Column("ms", lambda c: _signed(c.delta_ms)),
        Column("phase", lambda c: c.phase.replace("_", " "), is_text=True),
        Column("on", lambda c: c.resource or "", is_text=True),
        Column("ranks", lambda c: ranges(c.ranks), is_text=True),
        Column("line", lambda c: c.location or "", is_text=True),
        Column("presence", lambda c: c.presence or "", is_text=True),
        Column("what", what, is_text=True),
    ]
    count_columns: list[Column[Count]] = [
        Column("name", lambda count: count.name, is_text=True),
        Column("base", lambda count: _amount(count, count.base)),
        Column("candidate", lambda count: _amount(count, count.candidate)),
    ]
    setup_columns: list[Column[Difference]] = [
        Column("name", lambda difference: difference.name, is_text=True),
        Column("base", lambda difference: difference.base, is_text=True),
        Column("candidate", lambda difference: difference.candidate, is_text=True),
    ]
    made = [
        make_table("What changed, in ms a step", changes, change_columns, note.strip()),
        make_table("Calls and bytes, in a rank's step", comparison.counts[:rows], count_columns),
        make_table("What else differs", comparison.differences, setup_columns),
    ]
    return [table for table in made if table.has_content]


def _signed(ms: float) -> str:
    return "+" * (ms > 0) + number(ms)


def _amount(count: Count, value: float) -> str:
    return byte_size(value) if "bytes" in count.name else f"{value:,g}"


def _cell_weights(cells: Mapping[Cell, float]) -> Weights:
    weights: Weights = Counter()
    for cell, ms in cells.items():
        names = filter(None, (phase_of(cell.part), *cell[1:]))
        weights[tuple(Frame(name, "") for name in names)] += round(ms * 1e6)
    return weights


def _stack_weights(side: Side, ranks: list[int], role: Role) -> Weights:
    """Return the nanoseconds that one rank spends in each stack in a step."""
    digests = (d for run in side for rank, d in run.digests.items() if rank in ranks)
    stacks = [d.stacks for d in digests if d.stacks and d.stacks.steps][:_MAX_POOLED]
    steps = sum(len(digest.steps) for digest in stacks)
    return Counter({stack: ns // steps for stack, ns in total_weights(stacks, role).items()})


def _flames(title: str, base: Weights, candidate: Weights) -> Iterator[Flame]:
    """Yield each side against the other, since what has gone shows only in the base's graph."""
    for name, other, ours, theirs in (
        ("candidate", "base", candidate, base),
        ("base", "candidate", base, candidate),
    ):
        note = "Both are shares of this side's step, so a colour is a change in time."
        flame = flame_of(
            f"{title}: {name}", call_tree(ours, theirs), note, theirs.total() / max(ours.total(), 1)
        )
        flame.against = f"the {other}"
        yield flame
