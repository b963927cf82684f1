from typing import Annotated

import typer

from orch.cli.output import JsonFlag, describe, emit, note
from orch.cli.values import AddressFlag, StoreFlag


def command(
    sessions: Annotated[
        list[str],
        typer.Argument(metavar="SESSION...", help="Ids, unique starts of them, or `latest`."),
    ],
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete sessions that are over, with all their files."""
    from orch import Client

    client = Client(address, store=store)
    # All are found first, so that a mistyped name deletes nothing and `latest` does not move.
    found = {session.id: session for session in map(client.session, sessions)}
    for session in found.values():
        session.delete()
        note(f"Deleted {session.id} of {session.job}.")
    emit({"sessions": [describe(session) for session in found.values()]}, as_json, lambda: None)
