from typing import Annotated

import typer

from orch.cli import values
from orch.cli.output import JsonFlag, emit
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag


def command(
    session: SessionArgument = "latest",
    file: Annotated[
        str, typer.Option(metavar="KEY", help="Such as timeline.json.gz.")
    ] = "report.html",
    expires: Annotated[str, typer.Option(metavar="TIME", help="7d at most.")] = "1d",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a link to a session's report that needs no credentials."""
    from orch import Client

    expires_s = int(values.seconds("--expires", expires) or 0)
    found = Client(address, store=store).session(session)
    url = found.link(file, expires_s)
    emit({"id": found.id, "url": url}, as_json, url)
