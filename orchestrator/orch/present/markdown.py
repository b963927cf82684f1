"""Renders a summary as GitHub-flavoured Markdown, to paste into a ticket."""

import re
from collections.abc import Iterable, Iterator

from orch.present import roles, verdict
from orch.present.tables import Table, tables
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Summary
from orch_analysis.wording import NOT_MEASURED, printable

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$!]")


def as_markdown(summary: Summary) -> str:
    return "\n\n".join(filter(None, _blocks(summary)))


def findings(summary: Summary) -> str:
    return "\n\n".join(_finding(finding, summary) for finding in summary.findings)


def document(title: str, notes: Iterable[str], made: Iterable[Table]) -> str:
    return "\n\n".join([f"### {_text(title)}", *map(_text, notes), *map(_table, made)])


def _blocks(summary: Summary) -> Iterator[str]:
    yield findings(summary)
    if not summary.findings:
        yield f"### {_prose(verdict.no_finding(summary))}"
    if summary.opportunities:
        yield _text(verdict.plan(summary))
    yield from (_finding(one, summary) for one in summary.opportunities)
    yield _text(verdict.coverage(summary))
    yield from map(_text, [*verdict.checks(summary), verdict.accounting(summary) or ""])
    yield from (_text(f"{roles.listed([one])}: {roles.described(one)}") for one in summary.roles)
    for stack in verdict.stacks(summary):
        yield f"**{stack.title}**"
        yield "\n".join(f"    {printable(frame)}" for frame in stack.frames)
    yield from map(_table, tables(summary))
    for title, notes in ("Incomplete", verdict.incomplete(summary)), ("Warnings", summary.warnings):
        if notes:
            yield f"**{title}**\n\n" + "\n".join(f"- {_prose(note)}" for note in notes)
    if session := summary.session:
        yield f"Session {_code(session.id)} ({_text(session.status)}), at {_code(session.url)}"


def _finding(finding: Finding, summary: Summary) -> str:
    facts = {
        "Where": finding.location and _code(finding.location),
        "Role": _text(finding.role or ""),
        "Node": _text(verdict.nodes(finding, summary) or ""),
        "Cost": verdict.cost(finding, summary),
        "Why": " ".join(map(_prose, finding.evidence)),
        "Next": _prose(finding.advice),
    }
    lines = [f"- **{label}:** {text}" for label, text in facts.items() if text]
    return "\n".join([f"### {_text(verdict.title(finding))}", "", *lines]).rstrip()


def _table(table: Table) -> str:
    rows = [
        [_text(header) for header in table.headers],
        [":--" if is_text else "--:" for is_text in table.is_text],
        *(map(_cell, row, table.is_text) for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"**{_text(table.title)}**\n\n{grid}\n\n{_text(table.note)}".rstrip()


def _cell(text: str, is_text: bool) -> str:
    is_name = is_text and text not in ("", NOT_MEASURED)
    return _code(text).replace("|", r"\|") if is_name else _text(text)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def _prose(text: str) -> str:
    """Escape a sentence, keeping the text between paired backticks as code."""
    pieces = re.split(r"(?<!`)`([^`]+)`(?!`)", text)
    return "".join((_code if index % 2 else _text)(piece) for index, piece in enumerate(pieces))
