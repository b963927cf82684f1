from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli import values
from orch.cli.output import JsonFlag, describe, emit, print_table
from orch.cli.values import AddressFlag, StoreFlag

if TYPE_CHECKING:
    from orch import Session


def command(
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Only this job's.")] = None,
    status: Annotated[str | None, typer.Option(help="Such as complete or partial.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A date, or 2h ago: 2h.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Likewise.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many at most.")] = 20,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List stored sessions, newest first, with their verdicts."""
    from orch import Client

    found = Client(address, store=store).sessions(
        job=job,
        status=status,
        since=values.moment("--since", since),
        until=values.moment("--until", until),
        limit=limit,
    )
    document = {"sessions": [describe(session) for session in found]}
    emit(document, as_json, (lambda: _print(found)) if found else "No sessions were found.")


def _print(sessions: list["Session"]) -> None:
    print_table(
        ("Session", "Job", "Status", "Verdict"),
        ((s.id, s.job, s.status, s.verdict or s.reason) for s in sessions),
    )
