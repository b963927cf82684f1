"""The live page's lists of sessions and incidents, a page at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Struct
from pydantic import ValidationError

from orch.sessions.queue import spec_of
from orch.triggers.watch import Watcher
from orch_analysis.history.run import moment
from orch_analysis.schema.watch import Incident
from orch_storage import layout, watching
from orch_storage.archive import Archive
from orch_storage.layout import is_within
from orch_storage.manifest import Manifest

T = TypeVar("T")

PAGE_SIZE = 20


class Page(Struct, Generic[T]):
    items: list[T]
    has_more: bool


class SessionBrief(Struct, kw_only=True):
    """What a row shows of a session, since a large job's manifest is a megabyte."""

    id: str
    job: str
    scope: str
    run: str | None
    kind: str
    created: datetime
    status: str
    step_ms: float | None
    verdict: str | None
    """Its report's headline. None for a session with no finding that an earlier release stored."""
    reason: str | None
    has_report: bool
    can_be_compared: bool


def page_of(items: Iterable[T]) -> Page[T]:
    found = list(islice(items, PAGE_SIZE + 1))
    return Page(found[:PAGE_SIZE], len(found) > PAGE_SIZE)


def kind_of(manifest: Manifest) -> str:
    """Return the manifest's kind, or `metrics` for a profile that locks no rank."""
    with contextlib.suppress(ValidationError):
        if manifest.kind == "profile" and not spec_of(manifest).locks_ranks:
            return "metrics"
    return manifest.kind


def brief(manifest: Manifest) -> SessionBrief:
    has_report = any(artifact.key == layout.REPORT for artifact in manifest.artifacts)
    return SessionBrief(
        id=manifest.id,
        job=manifest.job,
        scope=manifest.scope,
        run=manifest.run,
        kind=kind_of(manifest),
        created=moment(manifest.created_ns),
        status=manifest.state,
        step_ms=manifest.step_ms,
        verdict=manifest.verdict or manifest.headline,
        reason=manifest.reason,
        has_report=has_report,
        can_be_compared=has_report and manifest.kind == "profile",
    )


def incidents(
    watcher: Watcher, archive: Archive, job: str | None, matching: str | None, before: str
) -> Iterator[Incident]:
    """Yield the incidents that are older than an id, newest first.

    The newest come from the watcher, which knows them before the store does, and without it.
    """
    newest = watcher.incidents.search(job, PAGE_SIZE + 1, archive.scopes)
    for one in newest:
        if one.id < before and layout.holds(layout.segment(one.job), matching):
            yield one
    if len(newest) > PAGE_SIZE:
        older = watching.incidents_before(archive.store, min(before, newest[-1].id), job, matching)
        yield from (one.public() for one in older if is_within(one.scope, archive.scopes))
