from pathlib import Path
from typing import Annotated

import typer

from orch.cli.output import JsonFlag, emit
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag


def command(
    session: SessionArgument = "latest",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="By default, orch-ID."),
    ] = None,
    ranks: Annotated[
        str, typer.Option(metavar="LIST", help="Whose raw files to take, such as 0,8-15.")
    ] = "all",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a session into a folder, which `orch show` and `orch analyze` open."""
    from orch import Client

    found = Client(address, store=store).session(session)
    # Not the bare id, which from then on would name this copy and not the stored session.
    folder = found.download(output or f"orch-{found.id}", ranks).absolute()
    emit({"id": found.id, "path": str(folder)}, as_json, str(folder))
