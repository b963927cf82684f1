"""`orch compare`."""

from typing import Annotated

import typer

import orch
from orch.cli import values
from orch.cli.attaching import AttachFlag, report_path
from orch.cli.output import JsonFlag, emit, terminal
from orch.cli.values import AddressFlag, StoreFlag, switch, value
from orch.errors import InputError

_EXIT_STATUS = {None: 0, "passed": 0, "failed": 4, "undecided": 5}
_SIDE = "A session, a folder of traces, or steps of a history, as in train@1000-2000."


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help=_SIDE)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The same.")],
    more_base: Annotated[
        list[str] | None, value("RUN", "Another run of the base. Repeatable.", "--base")
    ] = None,
    more_candidate: Annotated[
        list[str] | None, value("RUN", "Another run of the candidate. Repeatable.", "--candidate")
    ] = None,
    max_regression: Annotated[
        str | None, value("PERCENT", "Exit with 4 if it is slower by more, and 5 if it may be.")
    ] = None,
    markdown: Annotated[bool, switch("--markdown", "As Markdown, for a pull request.")] = False,
    report: Annotated[str | None, value("FILE", "Also write an HTML report.", "--report")] = None,
    attach: AttachFlag = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run is slower or faster than another, and what changed."""
    from orch.present.comparison import comparison_markdown, print_comparison

    if markdown and as_json:
        raise InputError("Give --markdown or --json, not both.")
    with report_path(report, attach) as page:
        found = orch.compare(
            [base, *(more_base or [])],
            [candidate, *(more_candidate or [])],
            max_regression_pct=values.percent("--max-regression", max_regression),
            report=page,
            store=store,
            address=address,
        )
        if attach:
            orch.attach(found, attach, report=page)
    shown = comparison_markdown(found) if markdown else lambda: print_comparison(terminal(), found)
    emit(found, as_json, shown)
    raise typer.Exit(_EXIT_STATUS[found.gate])
