from orch.cli.output import JsonFlag, finish_with_summary
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag


def command(
    session: SessionArgument = "latest",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a session's summary, report and timeline again from its stored files."""
    from orch import Client

    finish_with_summary(Client(address, store=store).session(session).merge().summary, as_json)
