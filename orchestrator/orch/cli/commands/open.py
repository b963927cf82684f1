from pathlib import Path
from typing import TYPE_CHECKING

from orch.cli.output import JsonFlag, emit, note
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag

if TYPE_CHECKING:
    from orch import Session


def command(
    session: SessionArgument = "latest",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Open a session's report in the browser, and print its path."""
    import webbrowser

    from orch import Client

    found = Client(address, store=store).session(session)
    path = _local_report(found)
    opened = webbrowser.open(path.as_uri())
    if not opened:
        note("No browser was found here. Copy this file, or use `orch link` for a URL.")
    emit({"id": found.id, "path": str(path), "opened": opened}, as_json, str(path))


def _local_report(session: "Session") -> Path:
    """A copy, unless the store is here: a link may name a host that only the cluster knows."""
    import tempfile

    from orch_storage import layout

    report = session.read(layout.REPORT)
    path = Path(session.url) / layout.REPORT
    if not path.is_file():
        path = Path(tempfile.mkdtemp(prefix="orch-")) / f"{session.id}.html"
        path.write_bytes(report)
    return path
