"""Lays out a comparison for the terminal, as Markdown and as a report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile

from orch.present import markdown
from orch.present.figures import Flame, flame_of, sample_count
from orch.present.names import short_names
from orch.present.tables import Column, Table, make_table
from orch.present.terminal import Terminal, print_notes
from orch.present.verdict import Vital
from orch_analysis.compare.changes import UNEXPLAINED, Explanation, Side, phase_of
from orch_analysis.compare.work import Cell
from orch_analysis.export.flame import call_tree
from orch_analysis.schema.compare import Change, Comparison, Count, Difference, SideSummary
from orch_analysis.schema.stacks import ROLES, Frame, Role, StackDigest, Weights
from orch_analysis.stacks.functions import total_weights
from orch_analysis.wording import byte_size, counted, number, ranges, some_of

_MAX_ROWS = 12
_MAX_POOLED = 32
# Of a step.
_LEAST_SHOWN = 0.002
_STYLES = {"regression": "bold red", "improvement": "bold green"}
_HEADLINES = {
    "regression": "Slower by {pct:.1f}%: {candidate}, against {base}.",
    "improvement": "Faster by {pct:.1f}%: {candidate}, against {base}.",
    "same": "The same: {candidate}, against {base}.",
    "inconclusive": "Inconclusive: {candidate}, against {base}.",
}


def print_comparison(terminal: Terminal, comparison: Comparison) -> None:
    terminal.paragraph(comparison.title, _STYLES.get(comparison.result, "bold"))
    for note in filter(None, [_cause(comparison), *_notes(comparison)]):
        terminal.paragraph(note)
    for table in _tables(comparison, _MAX_ROWS):
        terminal.table(table)
    print_notes(terminal, "Warnings", comparison.warnings, "yellow")


def comparison_markdown(comparison: Comparison) -> str:
    notes = filter(None, [_cause(comparison), *_notes(comparison), *comparison.warnings])
    return markdown.document(comparison.title, notes, _tables(comparison, _MAX_ROWS))


def render_comparison(
    comparison: Comparison, explanation: Explanation, base: Side, candidate: Side
) -> bytes:
    from orch.present.pages import fill

    flames: list[Flame] = []
    for role in ROLES:
        sides = list(map(_stack_digests, (base, candidate), explanation.ranks))
        was, now = (_stack_weights(side, role) for side in sides)
        title = "Python" if role == "rank" else "Loader workers"
        flames += _flames(title, was, now, *(sample_count(side, role) for side in sides))
    kernels = short_names(cell.kernel for side in explanation.work for cell in side if cell.kernel)
    was, now = (_cell_weights(side, kernels) for side in explanation.work)
    # Where the GPU's work changed, Python's samples show only where the host waits for it.
    leading = _leading(comparison)
    at = 0 if leading and leading.resource == "device" else len(flames)
    flames[at:at] = _flames("Operators", was, now)
    names = _names(comparison)
    return fill(
        "comparison.html",
        comparison=comparison,
        headline=_HEADLINES[comparison.result].format(pct=abs(comparison.change_pct), **names),
        cause=_cause(comparison),
        vitals=list(_vitals(comparison, names)),
        remarks=list(_notes(comparison)),
        tables=_tables(comparison, None),
        flames=flames,
    )


def _names(comparison: Comparison) -> dict[str, str]:
    """Return a name for each side, without the folders that all the runs' paths share."""
    sides = {"base": comparison.base.sources, "candidate": comparison.candidate.sources}
    paths = {
        one: one.partition("?")[0].rstrip("/").split("/") for own in sides.values() for one in own
    }
    every = list(paths.values())
    spare = min(map(len, every)) - 1
    start = min(_shared_length(every), spare)
    end = min(_shared_length([path[::-1] for path in every]), spare - start)
    return {
        side: some_of(["/".join(paths[one][start : -end or None]) for one in own], 2)
        for side, own in sides.items()
    }


def _shared_length(paths: list[list[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _leading(comparison: Comparison) -> Change | None:
    """Return the change that did most to make the difference, if there is a difference."""
    sign = {"regression": 1, "improvement": -1}.get(comparison.result, 0)
    known = (c for c in comparison.changes if c.phase != UNEXPLAINED and sign * c.delta_ms > 0)
    return max(known, key=lambda change: abs(change.delta_ms), default=None)


def _cause(comparison: Comparison) -> str:
    if (change := _leading(comparison)) is None:
        return ""
    kernel = change.kernel and short_names([change.kernel])[change.kernel]
    what = " > ".join(filter(None, (change.module, change.operator or change.collective or kernel)))
    phase = change.phase.replace("_", " ")
    where = f"in {what} ({phase})" if what else f"in the {phase} phase"
    if change.location:
        where = f"at {change.location}"
    size = f"{_signed(change.delta_ms)} ms a step"
    return f"The largest {'rise' if change.delta_ms > 0 else 'saving'} is {where}: {size}."


def _vitals(comparison: Comparison, names: Mapping[str, str]) -> Iterator[Vital]:
    for label, side in ("base", comparison.base), ("candidate", comparison.candidate):
        yield Vital(f"A step of the {label}", number(side.step_ms), "ms", names[label])
    interval = "{:+.1f}% to {:+.1f}%, with 95% confidence".format(*comparison.interval_pct)
    yield Vital("Change", f"{comparison.change_pct:+.1f}", "%", interval)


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
        kernel = change.kernel and short[change.kernel]
        names = filter(None, (change.module, change.operator, kernel, change.collective))
        is_spread = change.resource and not change.location
        return " > ".join(names) or ("no single cause" if is_spread else "")

    short = short_names(filter(None, (change.kernel for change in comparison.changes)))
    counted_names = short_names(count.name for count in comparison.counts)
    changes, note = sorted(comparison.changes, key=lambda change: -abs(change.delta_ms)), ""
    if rows is not None:
        least_ms = _LEAST_SHOWN * comparison.base.step_ms
        changes = [c for c in changes[:rows] if abs(c.delta_ms) >= least_ms]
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
        Column("name", lambda count: counted_names[count.name], is_text=True),
        Column("base", lambda count: _amount(count, count.base)),
        Column("candidate", lambda count: _amount(count, count.candidate)),
    ]
    setup_columns: list[Column[Difference]] = [
        Column("name", lambda difference: difference.name, is_text=True),
        Column("base", lambda difference: difference.base, is_text=True),
        Column("candidate", lambda difference: difference.candidate, is_text=True),
    ]
    changed = make_table("What changed, in ms a step", changes, change_columns, note.strip())
    made = [
        replace(changed, wraps=True),
        make_table("Calls and bytes, in a rank's step", comparison.counts[:rows], count_columns),
        make_table("What else differs", comparison.differences, setup_columns),
    ]
    return [table for table in made if table.has_content]


def _signed(ms: float) -> str:
    return "+" * (ms > 0) + number(ms)


def _amount(count: Count, value: float) -> str:
    return byte_size(value) if "bytes" in count.name else f"{value:,g}"


def _cell_weights(cells: Mapping[Cell, float], kernels: Mapping[str, str]) -> Weights:
    weights: Weights = Counter()
    for cell, ms in cells.items():
        names = filter(None, (phase_of(cell.part), *cell[1:]))
        weights[tuple(Frame(kernels.get(name, name), "") for name in names)] += round(ms * 1e6)
    return weights


def _stack_digests(side: Side, ranks: list[int]) -> list[StackDigest]:
    digests = (d for run in side for rank, d in run.digests.items() if rank in ranks)
    return [d.stacks for d in digests if d.stacks and d.stacks.steps][:_MAX_POOLED]


def _stack_weights(stacks: list[StackDigest], role: Role) -> Weights:
    """Return the nanoseconds that one rank spends in each stack in a step."""
    steps = sum(len(digest.steps) for digest in stacks)
    return Counter({stack: ns // steps for stack, ns in total_weights(stacks, role).items()})


def _flames(
    title: str,
    base: Weights,
    candidate: Weights,
    base_samples: int | None = None,
    candidate_samples: int | None = None,
) -> Iterator[Flame]:
    """Yield each side against the other, since what has gone shows only in the base's graph."""
    sides = [("candidate", candidate, candidate_samples), ("base", base, base_samples)]
    note = "Both are shares of this side's profiled step, so a colour is a change in time."
    for (name, ours, samples), (other, theirs, their_samples) in sides, sides[::-1]:
        if ours and theirs:
            scale = theirs.total() / max(ours.total(), 1)
            flame = flame_of(f"{title}: {name}", call_tree(ours, theirs), note, scale)
            flame.against = f"the {other}"
            flame.samples, flame.peers_samples = samples, their_samples
            yield flame
