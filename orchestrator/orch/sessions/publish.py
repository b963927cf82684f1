"""Writes a session's summary, report and manifest, whichever way the session came about."""

import getpass
import logging
import platform
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import msgspec

from orch.present.pages import render_report
from orch.present.verdict import no_finding, status_of
from orch_analysis.schema.summary import SessionInfo, Summary
from orch_analysis.wording import numbered
from orch_storage import layout
from orch_storage.archive import Archive
from orch_storage.manifest import Manifest, RankResult

log = logging.getLogger(__name__)


def new_manifest(
    kind: Literal["profile", "hang", "analysis"],
    scope: str | None,
    job: str,
    created_ns: int | None = None,
) -> Manifest:
    """Return the manifest of a new session. With no scope, it is the current user's."""
    created_ns = created_ns or time.time_ns()
    return Manifest(
        id=layout.new_session_id(datetime.fromtimestamp(created_ns / 1e9, UTC)),
        kind=kind,
        scope=scope or getpass.getuser(),
        job=job,
        created_ns=created_ns,
        versions={"orch": version("orch-profiler"), "python": platform.python_version()},
    )


def put_files(archive: Archive, manifest: Manifest, files: Mapping[str, Path | bytes]) -> None:
    """Store files under the session, and list them in its manifest."""
    for key, data in files.items():
        if isinstance(data, Path):
            manifest.add([archive.put_file(manifest, key, data)])
        else:
            manifest.add([archive.put(manifest, key, data)])


def conclude(archive: Archive, manifest: Manifest, summary: Summary) -> None:
    """Give the manifest its final state and verdict, and the summary its session."""
    manifest.state = status_of(summary)
    manifest.finished_ns = manifest.finished_ns or time.time_ns()
    manifest.verdict = summary.findings[0].title if summary.findings else None
    manifest.headline = None if summary.findings else no_finding(summary)
    manifest.step_ms = summary.unprofiled_step_ms or summary.step_ms
    manifest.reason = _reason(summary)
    manifest.ranks = manifest.ranks or [
        RankResult(rank=rank.rank, node=rank.node, status=rank.status, reason=rank.reason)
        for rank in summary.ranks
    ]
    summary.session = SessionInfo(
        id=manifest.id, job=manifest.job, status=manifest.state, url=archive.url(manifest)
    )


def _reason(summary: Summary) -> str | None:
    """Return the first problem, with every rank that has it."""
    problems = {r.rank: (r.status, r.reason) for r in summary.ranks if r.status != "ok"}
    if not problems:
        return None
    status, reason = first = next(iter(problems.values()))
    ranks = [rank for rank, problem in problems.items() if problem == first]
    return f"{numbered('Rank', ranks)} {'are' if ranks[1:] else 'is'} {status}: {reason}."


def publish_verdict(archive: Archive, manifest: Manifest, summary: Summary) -> None:
    """Store the summary ahead of the session's other results, and leave its state as it is."""
    conclude(archive, concluded := manifest.model_copy(), summary)
    manifest.verdict, manifest.step_ms = concluded.verdict, concluded.step_ms
    _save_with_summary(archive, manifest, summary)


def publish(
    archive: Archive,
    manifest: Manifest,
    summary: Summary,
    render: Callable[[], bytes] | None = None,
) -> None:
    """Store the report, the summary and last the manifest, so that a finished session is whole.

    `render` makes the report, once the summary is concluded. By default it draws only the summary.
    """
    conclude(archive, manifest, summary)
    try:
        report = render() if render else render_report(summary, None, manifest)
    # The verdict is worth more than its picture.
    except Exception as error:
        log.debug("session %s has no report", manifest.id, exc_info=True)
        summary.warnings.append(f"The session has no report. {error}")
        manifest.artifacts = [a for a in manifest.artifacts if a.key != layout.REPORT]
    else:
        put_files(archive, manifest, {layout.REPORT: report})
    _save_with_summary(archive, manifest, summary)


def _save_with_summary(archive: Archive, manifest: Manifest, summary: Summary) -> None:
    document = msgspec.json.format(msgspec.json.encode(summary), indent=1)
    put_files(archive, manifest, {layout.SUMMARY: document})
    archive.save(manifest)
