"""Shows the SDK's results in a notebook: as one line, as HTML, and as Arrow tables.

The HTML is made from the Markdown that the commands print, so the two say the same. Imports are
lazy, since a `repr` must be quick.
"""

from collections.abc import Iterator
from textwrap import shorten
from typing import TYPE_CHECKING

from orch.present import verdict
from orch_analysis.schema.compare import Comparison
from orch_analysis.schema.history import JobHistory
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.summary import Summary
from orch_analysis.wording import counted, printable

if TYPE_CHECKING:
    import pyarrow as pa

Result = Summary | JobHistory | Comparison | GpuMemory

_HEADLINE_CHARACTERS = 240
_ROWS = 8
# Jupyter would otherwise typeset whatever lies between two dollar signs in a name.
_FRAME = (
    '<div class="tex2jax_ignore mathjax_ignore" style="max-height:40em;overflow:auto">\n{}</div>'
)


def headline(result: Result) -> str:
    """Return the verdict in one line."""
    more = 0 if isinstance(result, Comparison) else max(len(result.findings) - 1, 0)
    line = shorten(printable(_title(result)), _HEADLINE_CHARACTERS)
    return line + f" And {counted(more, 'more finding')}." * bool(more)


def as_html(result: Result) -> str:
    from markdown_it import MarkdownIt

    # The Markdown is escaped already. With only these rules, no text can become a tag or a link.
    rules = ["backticks", "code", "emphasis", "escape", "heading", "list", "table"]
    return _FRAME.format(MarkdownIt("zero").enable(rules).render("\n\n".join(_blocks(result))))


def table_names(result: Result) -> list[str]:
    from orch.present import arrow

    return arrow.table_names(result)


def table(result: Result, name: str) -> "pa.Table":
    from orch.present import arrow

    return arrow.table(result, name)


def _title(result: Result) -> str:
    if isinstance(result, Comparison):
        return result.title + f" The gate: {result.gate}." * bool(result.gate)
    if result.findings:
        return verdict.title(result.findings[0])
    if isinstance(result, JobHistory):
        from orch.present.history import no_finding

        return no_finding(result)
    if isinstance(result, GpuMemory):
        return verdict.memory_headline(result) if result.ranks else "No GPU memory was read."
    return verdict.no_finding(result)


def _blocks(result: Result) -> Iterator[str]:
    from orch.present import comparison, history, markdown, memory

    if isinstance(result, Comparison):
        yield comparison.comparison_markdown(result)
        return
    if isinstance(result, Summary):
        yield markdown.as_markdown(result)
        return
    if isinstance(result, JobHistory):
        step_ms = sum(share.ms for share in result.accounting) or None
        heading, notes, tables = "The whole run", [history.coverage(result)], []
    else:
        step_ms = None
        heading, notes = "GPU memory", []
        tables = [t for t in (memory.parts(result, _ROWS), memory.lines(result, _ROWS)) if t.rows]
    yield markdown.findings(Summary(findings=result.findings, step_ms=step_ms))
    title = heading if result.findings else _title(result)
    yield markdown.document(title, [*notes, *result.warnings], tables)
