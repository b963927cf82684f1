from typing import Annotated

import typer

from orch.cli import values
from orch.cli.output import JsonFlag, finish_with_summary
from orch.cli.values import AddressFlag, StoreFlag
from orch.errors import InputError


def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Flight-recorder dumps: files, folders or URLs."),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="A running job, as `orch jobs` lists it.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="One of several runs with that name.")
    ] = None,
    patience: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="How long a stall must last. Default: by the job's pace."
        ),
    ] = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Name the ranks that a hung job is waiting for, and the line that they are on."""
    import orch

    if paths and not (job or run or patience):
        finish_with_summary(orch.analyze_hang(*paths), as_json)
    if paths or not (job or run):
        raise InputError("Give either --job NAME for a running job, or only a PATH with dumps.")
    with orch.Client(address, store=store) as client:
        session = client.hang(job, run=run, patience_s=values.seconds("--patience", patience))
        summary = session.summary
    finish_with_summary(summary, as_json)
