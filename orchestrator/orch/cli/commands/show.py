from orch.cli.output import JsonFlag, finish_with_summary
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag


def command(
    session: SessionArgument = "latest",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a stored session's summary."""
    from orch import Client

    finish_with_summary(Client(address, store=store).session(session).summary, as_json)
