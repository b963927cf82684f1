from orch.cli.output import JsonFlag, describe, emit
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag


def command(
    session: SessionArgument,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """End a queued or running session, and drop what it recorded."""
    from orch import Client

    ended = Client(address, store=store).session(session).cancel()
    emit({"session": describe(ended)}, as_json, f"Session {ended.id} is {ended.status}.")
