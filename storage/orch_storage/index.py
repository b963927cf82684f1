"""Finds sessions' folders in a remote store with a number of requests that does not grow with it.

The index has an empty file for each session, named so that the newest is listed first. It is only a
cache: a session that was copied in, or stored before there was an index, is found by a scan, which
then mends it. A folder on disk is always scanned.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import msgspec
from msgspec import Struct

from orch_storage import layout
from orch_storage.errors import ForbiddenError, NotFoundError, StoreError
from orch_storage.store import Store

log = logging.getLogger(__name__)

_AT_ONCE = 16
_SCAN_AGAIN_S = 86_400


class _Scanned(Struct):
    time_ns: int


class Index:
    """Every method gives sessions as SCOPE/JOB/SESSION, newest first."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._scanning = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Index, (self._store,)

    def add(self, prefix: str) -> None:
        self._try(lambda: self._store.write(layout.index_key(prefix), b""))

    def remove(self, prefix: str) -> None:
        self._try(lambda: self._store.delete(layout.index_key(prefix)))

    def starting_with(self, start: str) -> Iterator[str]:
        """Yield the indexed sessions whose ids begin with that text."""
        if not self._store.is_local:
            with contextlib.suppress(NotFoundError):
                keys = self._store.keys(layout.INDEX, layout.inverted(start))
                yield from filter(None, map(layout.indexed_prefix, keys))

    def of_job(self, job: str) -> list[str]:
        return self._sessions(f"{scope}/{layout.segment(job)}" for scope in self._store.names(""))

    def newest(self) -> Iterator[str]:
        """Return every session lazily, from the index if that was mended lately."""
        scanned = None if self._store.is_local else self._last_scan()
        if scanned is None or time.time_ns() - scanned.time_ns > _SCAN_AGAIN_S * 1e9:
            return iter(self.scan())
        return self.starting_with("")

    def scan(self) -> list[str]:
        """Return every session, from a listing of each job's folder, and mend the index."""
        with self._scanning:
            began_ns, indexed = time.time_ns(), set(self.starting_with(""))
            unreadable: list[str] = []
            jobs = self._children(self._store.names(""), unreadable)
            found = self._sessions(jobs, unreadable)
            if not self._store.is_local and self._add_all(set(found) - indexed):
                for stale in () if unreadable else indexed - set(found):
                    self.remove(stale)
                self._note_scan(_Scanned(began_ns))
            return found

    def _sessions(self, jobs: Iterable[str], unreadable: list[str] | None = None) -> list[str]:
        found = self._children(jobs, unreadable)
        sessions = (prefix for prefix in found if layout.SESSION_ID.fullmatch(layout.id_of(prefix)))
        return sorted(sessions, key=layout.id_of, reverse=True)

    def _children(self, folders: Iterable[str], unreadable: list[str] | None = None) -> list[str]:
        def children(folder: str) -> list[str]:
            try:
                return [f"{folder}/{name}" for name in self._store.names(folder)]
            except ForbiddenError:
                log.warning("%s may not be read, and is left out.", self._store.url_of(folder))
                (unreadable if unreadable is not None else []).append(folder)
                return []

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(chain.from_iterable(pool.map(children, folders)))

    def _add_all(self, prefixes: Iterable[str]) -> bool:
        """Return whether all were added. A reader may have no right to write."""
        keys = map(layout.index_key, prefixes)
        with contextlib.suppress(StoreError), ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda key: self._store.write(key, b""), keys))
            return True
        return False

    def _last_scan(self) -> _Scanned | None:
        with contextlib.suppress(NotFoundError, msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(self._store.read(layout.LAST_SCAN), type=_Scanned)
        return None

    def _note_scan(self, scanned: _Scanned) -> None:
        self._try(lambda: self._store.write(layout.LAST_SCAN, msgspec.json.encode(scanned)))

    def _try(self, change: Callable[[], None]) -> None:
        if not self._store.is_local:
            with contextlib.suppress(StoreError):
                change()
