"""The sessions in a store. Whatever is read from one is checked against its manifest."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote

from orch_analysis.schema.service import FINAL_STATES
from orch_storage import layout
from orch_storage.errors import CorruptError, ForbiddenError, NotFoundError, TooNewError
from orch_storage.files import whole_file
from orch_storage.index import Index
from orch_storage.layout import Scopes
from orch_storage.manifest import Artifact, Manifest, NodeOutcome, parse_manifest
from orch_storage.store import Store

log = logging.getLogger(__name__)

LATEST = "latest"
_START_OF_ID = re.compile(r"[0-9a-f-]{1,23}")
_MOST_NAMED = 5


class Archive:
    """With `scopes`, it finds only the sessions in those."""

    def __init__(self, store: Store, scopes: Scopes = None, index: Index | None = None) -> None:
        self.store, self.scopes, self.index = store, scopes, index or Index(store)
        self._last_indexed: str | None = None

    def within(self, scopes: Scopes) -> "Archive":
        return Archive(self.store, scopes, self.index)

    def url(self, manifest: Manifest) -> str:
        return self.store.url_of(self._key(manifest, "")).rstrip("/")

    def save(self, manifest: Manifest) -> None:
        data = manifest.model_dump_json(indent=1).encode()
        self.store.write(self._key(manifest, layout.MANIFEST), data)
        self._index(manifest)

    def load(self, prefix: str) -> Manifest:
        key = f"{prefix}/{layout.MANIFEST}".lstrip("/")
        return parse_manifest(self.store.read(key), self.store.url_of(key)).found_at(prefix)

    def reload(self, manifest: Manifest) -> Manifest:
        return self.load(self._key(manifest, "").rstrip("/"))

    def find(self, reference: str) -> Manifest:
        """Return the session that an id, the start of exactly one id, or `latest` names."""
        if reference == LATEST:
            found = self._first(self._visible(self.index.newest()))
        elif _START_OF_ID.fullmatch(reference):
            found = self._only(reference, self.index.starting_with(reference))
            found = found or self._only(reference, self.index.scan())
        else:
            found = None
        if found is None:
            raise NotFoundError(
                f"No session {reference!r} is in {self.store.url}. `orch sessions` lists them."
            )
        return found

    def search(
        self,
        *,
        job: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        before: str | None = None,
        matching: str | None = None,
    ) -> list[Manifest]:
        """Return the matching sessions, newest first. Dates are checked on ids, to save reads.

        `before` is an id, such as the last of a page. `matching` is any part of a job's name.
        """
        if job is not None:
            prefixes: Iterable[str] = self.index.of_job(job)
        else:
            prefixes = self.index.newest() if limit else self.index.scan()
        first, end = (
            layout.id_floor(since) if since else "",
            min(layout.id_floor(until) if until else "~", before or "~"),
        )
        recent = itertools.takewhile(lambda prefix: layout.id_of(prefix) >= first, prefixes)
        wanted: Iterable[str] = (
            prefix for prefix in self._visible(recent) if layout.id_of(prefix) < end
        )
        if status is not None and status not in FINAL_STATES:
            wanted = self._leased(wanted)
        wanted = (prefix for prefix in wanted if layout.holds(prefix.split("/")[1], matching))
        found = (m for m in self._readable(wanted) if status is None or m.state == status)
        return list(itertools.islice(found, limit and min(limit, sys.maxsize)))

    def put(self, manifest: Manifest, key: str, data: bytes) -> Artifact:
        self.store.write(self._key(manifest, key), data)
        return Artifact.of_bytes(key, data)

    def put_file(self, manifest: Manifest, key: str, path: Path) -> Artifact:
        self.store.upload(self._key(manifest, key), path)
        return Artifact.of_file(key, path)

    def read(self, manifest: Manifest, artifact: Artifact) -> bytes:
        data = self.store.read(self._key(manifest, artifact.key), artifact.size)
        _verify(manifest, artifact, Artifact.of_bytes(artifact.key, data))
        return data

    def fetch(self, manifest: Manifest, artifact: Artifact, target: Path) -> None:
        with checked_file(manifest, artifact, target) as part:
            self.store.download(self._key(manifest, artifact.key), part, artifact.size)

    def outcome(self, manifest: Manifest, node: str) -> NodeOutcome:
        """Read a node's outcome, unchecked, since the manifest learns the checksums from it."""
        key = self._key(manifest, layout.outcome_key(node))
        return NodeOutcome.model_validate_json(self.store.read(key))

    def link(self, manifest: Manifest, artifact: Artifact, expires_s: int) -> str:
        return self.store.link(self._key(manifest, artifact.key), expires_s)

    def delete(self, manifest: Manifest) -> None:
        """Delete a session, the manifest last, so that an interrupted delete can be run again."""
        self.store.delete_folder(manifest.prefix, last=layout.MANIFEST)
        self.store.delete(layout.lease_key(manifest.id))
        self.index.remove(manifest.prefix)

    def _index(self, manifest: Manifest) -> None:
        if manifest.id != self._last_indexed:
            self._last_indexed = manifest.id
            self.index.add(manifest.prefix)

    def _key(self, manifest: Manifest, key: str) -> str:
        return f"{manifest.prefix}/{key}"

    def _visible(self, prefixes: Iterable[str]) -> Iterator[str]:
        return (prefix for prefix in prefixes if layout.is_folder_within(prefix, self.scopes))

    def _leased(self, prefixes: Iterable[str]) -> Iterator[str]:
        """Yield the sessions that have a lease, as each open one has, to spare reading the rest."""
        keys = {f"{layout.OPEN_SESSIONS}/{n}" for n in self.store.names(layout.OPEN_SESSIONS)}
        found = (prefix for prefix in prefixes if layout.lease_key(layout.id_of(prefix)) in keys)
        return itertools.islice(found, len(keys))

    def _only(self, reference: str, prefixes: Iterable[str]) -> Manifest | None:
        alike = (p for p in self._visible(prefixes) if layout.id_of(p).startswith(reference))
        found = list(itertools.islice(alike, _MOST_NAMED))
        if len(ids := list(dict.fromkeys(map(layout.id_of, found)))) > 1:
            raise NotFoundError(
                f"Several sessions start with {reference!r}, such as {', '.join(ids)}. "
                "Give more of the id."
            )
        return self._first(found)

    def _first(self, prefixes: Iterable[str]) -> Manifest | None:
        for prefix in prefixes:
            # A folder has no manifest while a hang or an analysis is still being stored in it.
            with contextlib.suppress(NotFoundError):
                return self._load_or_stand_in(prefix)
        return None

    def _readable(self, prefixes: Iterable[str]) -> Iterator[Manifest]:
        """Yield the manifests, less any that is newer or forbidden, which `find` would explain."""
        for prefix in prefixes:
            try:
                yield self._load_or_stand_in(prefix)
            except NotFoundError:
                continue
            except (ForbiddenError, TooNewError) as error:
                log.warning("Session %s is left out. %s", layout.id_of(prefix), error)

    def _load_or_stand_in(self, prefix: str) -> Manifest:
        """Return a damaged manifest as a failed session, so that it can be listed and deleted."""
        try:
            return self.load(prefix)
        except CorruptError as error:
            scope, job, session_id = map(unquote, prefix.split("/"))
            created_ns = 0
            with contextlib.suppress(ValueError):
                created = datetime.strptime(f"{session_id[:15]}Z", "%Y%m%d-%H%M%S%z")
                created_ns = min(max(int(created.timestamp()) * 10**9, 0), 2**62)
            return Manifest(
                id=session_id,
                kind="analysis",
                scope=scope,
                job=job,
                state="failed",
                reason=str(error),
                created_ns=created_ns,
            ).found_at(prefix)


class SessionFolder(Archive):
    """One session at a folder or URL of its own, such as a download."""

    def find(self, reference: str = LATEST) -> Manifest:
        return self.load("")

    def delete(self, manifest: Manifest) -> None:
        raise NotFoundError(f"Name the session by its id ({manifest.id}) to delete it.")

    def _index(self, manifest: Manifest) -> None:
        """Do nothing, since this folder is no store."""

    def _key(self, manifest: Manifest, key: str) -> str:
        return key


@contextlib.contextmanager
def checked_file(manifest: Manifest, artifact: Artifact, target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` only if it matches the checksum."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(target) as part:
        yield part
        _verify(manifest, artifact, Artifact.of_file(artifact.key, part))


def _verify(manifest: Manifest, expected: Artifact, found: Artifact) -> None:
    if found != expected:
        raise CorruptError(
            f"{expected.key} of session {manifest.id} is corrupt: it does not match the checksum "
            "in the manifest. Restore it from a copy, or profile again."
        )
