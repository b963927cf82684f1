"""Commands that list, fetch and delete stored sessions."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

import typer

import orch
from orch.cli import values
from orch.cli.output import (
    JsonFlag,
    VerboseFlag,
    describe,
    emit,
    finish_with_summary,
    note,
    terminal,
)
from orch.cli.values import AddressFlag, SessionArgument, StoreFlag, switch, value
from orch.collector import collector_paused
from orch_analysis.wording import counted, ms


def sessions(
    job: Annotated[str | None, value("NAME", "Only this job's.")] = None,
    status: Annotated[str | None, typer.Option(help="Such as complete or partial.")] = None,
    since: Annotated[str | None, value("WHEN", "A date, or 2h ago: 2h.")] = None,
    until: Annotated[str | None, value("WHEN", "Likewise.")] = None,
    limit: Annotated[int, value("N", "How many at most.")] = 20,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List stored sessions, newest first, with their verdicts."""
    found = orch.Client(address, store=store).sessions(
        job=job,
        status=status,
        since=values.moment("--since", since),
        until=values.moment("--until", until),
        limit=limit,
    )
    rows = [
        (
            s.id,
            s.job,
            f"{s.created.astimezone():%b %d %H:%M %Z}",
            s.step_ms and ms(s.step_ms),
            s.status,
            s.verdict or s.reason,
        )
        for s in found
    ]

    def show() -> None:
        terminal().listing(("Session", "Job", "Time", "Step", "Status", "Verdict"), rows)

    document = {"sessions": [describe(session) for session in found]}
    emit(document, as_json, show if found else "No sessions were found.")


def open_report(
    session: SessionArgument = "latest",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Open a session's report in the browser, and print its path."""
    import webbrowser

    found = orch.Client(address, store=store).session(session)
    path = _local_report(found)
    opened = webbrowser.open(path.as_uri())
    if not opened:
        note("No browser was found here. Copy this file, or use `orch link` for a URL.")
    emit({"id": found.id, "path": str(path), "opened": opened}, as_json, str(path))


def _local_report(session: "orch.Session") -> Path:
    """Return the report's path, copying it if the store is remote.

    A link would not do, since it may name a host that only the cluster can reach.
    """
    import tempfile

    from orch_storage import layout

    report = session.read(layout.REPORT)
    path = Path(session.url) / layout.REPORT
    if not path.is_file():
        path = Path(tempfile.mkdtemp(prefix="orch-")) / f"{session.id}.html"
        path.write_bytes(report)
    return path


def link(
    session: SessionArgument = "latest",
    file: Annotated[str, value("KEY", "Such as timeline.json.gz.")] = "report.html",
    expires: Annotated[str, value("TIME", "7d at most.")] = "1d",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a link to a session's report that needs no credentials."""
    expires_s = int(values.seconds("--expires", expires) or 0)
    found = orch.Client(address, store=store).session(session)
    url = found.link(file, expires_s)
    emit({"id": found.id, "url": url, **_lifetime(url, expires_s)}, as_json, url)


def _lifetime(url: str, asked_s: int) -> dict[str, object]:
    """Return when a signed link ends, and say so if its credentials end it sooner."""
    query = dict(parse_qsl(urlsplit(url).query))
    if "X-Amz-Date" not in query:
        return {"expires": None, "is_temporary": False}
    lasts_s, is_temporary = int(query["X-Amz-Expires"]), "X-Amz-Security-Token" in query
    ends = datetime.fromisoformat(query["X-Amz-Date"]) + timedelta(seconds=lasts_s)
    if lasts_s < asked_s:
        note(f"It ends at {ends.astimezone():%Y-%m-%d %H:%M}, with the credentials that signed it.")
    elif is_temporary:
        note("Temporary credentials signed it, and it ends with them, which may be sooner.")
    return {"expires": ends, "is_temporary": is_temporary}


def download(
    session: SessionArgument = "latest",
    output: Annotated[
        Path | None, value("FOLDER", "By default, orch-ID.", "--output", "-o")
    ] = None,
    ranks: Annotated[str, value("LIST", "Whose raw files to take, such as 0,8-15.")] = "all",
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a session into a folder, which `orch show` and `orch analyze` open."""
    found = orch.Client(address, store=store).session(session)
    # A folder named by the bare id would from then on hide the stored session of that id.
    folder = found.download(output or f"orch-{found.id}", ranks).absolute()
    emit({"id": found.id, "path": str(folder)}, as_json, str(folder))


def merge(
    session: SessionArgument = "latest",
    store: StoreFlag = None,
    address: AddressFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a session's summary, report and timeline again from its stored files."""
    with collector_paused():
        summary = orch.Client(address, store=store).session(session).merge().summary
    finish_with_summary(summary, as_json, verbose=verbose)


def delete(
    sessions: Annotated[
        list[str],
        typer.Argument(metavar="SESSION...", help="Ids, unique starts of them, or `latest`."),
    ],
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete sessions that are over, with all their files."""
    client = orch.Client(address, store=store)
    # All are found first, so that a mistyped name deletes nothing and `latest` does not move.
    found = {session.id: session for session in map(client.session, sessions)}
    for session in found.values():
        session.delete()
        note(f"Deleted {session.id} of {session.job}.")
    emit({"sessions": [describe(session) for session in found.values()]}, as_json, lambda: None)


def prune(
    older_than: Annotated[str | None, value("AGE", "Such as 30d.")] = None,
    keep: Annotated[int | None, value("N", "Spare each job's newest N of each kind.")] = None,
    job: Annotated[str | None, value("NAME", "Only this job's.")] = None,
    only: Annotated[
        Literal["sessions", "histories"] | None,
        value("WHAT", "Only `sessions`, or only jobs' `histories`."),
    ] = None,
    dry_run: Annotated[bool, switch("--dry-run", "Only list what would go.")] = False,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete old sessions and jobs' records, by age or by count, but none that is running."""
    older_than_s = values.seconds("--older-than", older_than)
    client = orch.Client(address, store=store)
    rules: dict[str, Any] = {"older_than_s": older_than_s, "keep": keep, "job": job}
    pruned = [] if only == "histories" else client.prune(**rules, dry_run=dry_run)
    runs = [] if only == "sessions" else client.prune_histories(**rules, dry_run=dry_run)
    lines = [f"{session.id}  {session.job}" for session in pruned] + runs
    sessions, records = counted(len(pruned), "session"), counted(len(runs), "record")
    what = records if only == "histories" else sessions + f" and {records}" * bool(runs)
    lines.append(f"{'Would delete' if dry_run else 'Deleted'} {what}.")
    document = {"dry_run": dry_run, "sessions": list(map(describe, pruned)), "histories": runs}
    emit(document, as_json, "\n".join(lines))
