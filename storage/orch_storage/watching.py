"""What `orch up` keeps about jobs beside their sessions: histories, incidents, and which to watch.

A file that is damaged, or from a newer orch, is skipped and kept.
"""

import contextlib
import gzip
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Literal, TypeVar

import msgspec

from orch_analysis.schema.findings import Finding
from orch_analysis.schema.watch import Incident, KeptHistories, WatchedJob
from orch_storage import layout
from orch_storage.errors import NotFoundError
from orch_storage.layout import Scopes, is_within
from orch_storage.store import Store

T = TypeVar("T")

_READS_AT_ONCE = 16


class StoredIncident(Incident, kw_only=True):
    """An incident, with all that another controller needs to carry on with it."""

    schema_version: Literal[1] = 1
    seen_step: int
    """The job's step when it was opened. What began by then is the same trouble."""
    first_finding: Finding
    """What was known when it was opened."""
    is_announced: bool = False
    capture_cost_s: float | None = None
    """What its automatic capture cost the job. None if it had none."""
    stops_captures: bool = False
    was_ms: float | None = None
    """For a slowdown: the step time before it."""
    crashed_ns: int | None = None
    rendezvous: str | None = None
    crashes: int = 1
    """These three are of a crash, or of the latest and all of a loop of crashes."""

    def public(self) -> Incident:
        return Incident(**{name: getattr(self, name) for name in Incident.__struct_fields__})


def save_incident(store: Store, incident: StoredIncident) -> None:
    data = msgspec.json.format(msgspec.json.encode(incident), indent=1)
    store.write(layout.incident_key(incident.id, incident.job), data)


def load_incidents(
    store: Store,
    job: str | None,
    limit: int | None,
    until: datetime | None = None,
    scopes: Scopes = None,
) -> list[StoredIncident]:
    """Return the newest incidents first. Few more than those are read."""
    names = reversed(store.names(layout.INCIDENTS))
    keys = [f"{layout.INCIDENTS}/{n}" for n in names if not until or n < layout.id_floor(until)]
    wanted = [key for key in keys if job is None or layout.is_incident_of(key, job)]
    found: list[StoredIncident] = []
    while wanted and (limit is None or len(found) < limit):
        batch, wanted = wanted[:limit], wanted[limit:] if limit else []
        found += [
            one for one in _load(store, batch, StoredIncident) if is_within(one.scope, scopes)
        ]
    return found[:limit]


def incidents_before(
    store: Store, before: str | None, job: str | None = None, matching: str | None = None
) -> Iterator[StoredIncident]:
    """Yield the incidents that are older than an id, or all, newest first, reading a few at a time.

    `matching` is any part of a job's name.
    """
    keys = [
        key
        for name in reversed(store.names(layout.INCIDENTS))
        if (found := layout.SESSION_ID.match(name)) and (not before or found[0] < before)
        if layout.holds(name[found.end() + 1 :].removesuffix(".json"), matching)
        if (key := f"{layout.INCIDENTS}/{name}") and (not job or layout.is_incident_of(key, job))
    ]
    for start in range(0, len(keys), _READS_AT_ONCE):
        yield from _load(store, keys[start : start + _READS_AT_ONCE], StoredIncident)


def save_choice(store: Store, choice: WatchedJob) -> None:
    store.write(layout.watch_key(choice.job, choice.scope), msgspec.json.encode(choice))


def delete_choice(store: Store, job: str, scope: str | None) -> None:
    store.delete(layout.watch_key(job, scope))


def load_choices(store: Store) -> list[WatchedJob]:
    keys = (f"{layout.WATCHES}/{name}" for name in store.names(layout.WATCHES))
    return _load(store, keys, WatchedJob)


def save_histories(store: Store, key: str, histories: KeptHistories) -> None:
    store.write(key, gzip.compress(msgspec.json.encode(histories), compresslevel=3))


def load_histories(store: Store, folder: str, limit: int | None = None) -> list[KeptHistories]:
    """Return the files of one launch, or the first `limit` of them, the latest last."""
    keys = [f"{folder}/{name}" for name in store.names(folder) if name.endswith(".json.gz")]
    return sorted(_load(store, keys[:limit], KeptHistories), key=lambda kept: kept.saved_ns)


def history_folders(store: Store, job: str | None = None, scopes: Scopes = None) -> list[str]:
    """Return the folder of each launch that has histories, newest first."""
    root, names = layout.HISTORIES, store.names
    jobs = [
        f"{root}/{scope}/{name}"
        for scope in names(root)
        if layout.is_folder_within(scope, scopes)
        for name in (names(f"{root}/{scope}") if job is None else [layout.segment(job)])
    ]
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        listed = zip(jobs, pool.map(names, jobs), strict=True)
        folders = [f"{parent}/{launch}" for parent, launches in listed for launch in launches]
    return sorted(folders, key=layout.launch_of, reverse=True)


def _load(store: Store, keys: Iterable[str], kind: type[T]) -> list[T]:
    def load(key: str) -> T | None:
        damaged = msgspec.DecodeError, UnicodeError, gzip.BadGzipFile, EOFError, zlib.error
        with contextlib.suppress(NotFoundError, *damaged):
            data = store.read(key)
            data = gzip.decompress(data) if key.endswith(".gz") else data
            return msgspec.json.decode(data, type=kind)
        return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return [found for found in pool.map(load, keys) if found is not None]
