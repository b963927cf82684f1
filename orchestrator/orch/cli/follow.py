"""Follows a session until it ends."""

from orch.cli import output
from orch.sdk.session import Session


def follow(session: Session, *, to_verdict: bool = False) -> None:
    """Follow a session to its end or its verdict. Ctrl-C cancels it."""
    try:
        # Loaded while the session gets under way.
        from orch.cli.progress import display

        with display() as show:
            (session.wait_for_verdict if to_verdict else session.wait)(on_progress=show)
    except KeyboardInterrupt:
        output.note("Cancelling. The job goes on as before.")
        session.cancel()
        raise
