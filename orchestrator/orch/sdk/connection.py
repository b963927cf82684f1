"""Connects a client to its controller, and to the sessions that the controller stores."""

import threading
import weakref
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from orch.daemon import addresses
from orch.errors import InputError, require_linux
from orch.sdk.http import RESTART_TIMEOUT_S, Http
from orch.sessions.stored import LocalSessions
from orch.settings import Settings
from orch_storage.archive import Archive, checked_file
from orch_storage.manifest import Artifact, Manifest, parse_manifest
from orch_storage.store import Store, absolute_url

if TYPE_CHECKING:
    from orch.daemon.embedded import Embedded

LOCAL_JOBS = "Looking at this machine's jobs"
_MERGE_TIMEOUT_S = 900


class Connection:
    """Uses the controller in the settings, or else `orch up`'s, or else an embedded one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._embedded: Embedded | None = None
        self._http = _running_controller(settings)
        self.is_embedded = self._http is None

    @cached_property
    def archive(self) -> Archive:
        """The store that this machine is set up for, which a controller need not share."""
        return Archive(Store(self._settings.store_url))

    @cached_property
    def sessions(self) -> "Sessions":
        return (
            LocalSessions(self.archive) if self.is_embedded else RemoteSessions(self.controller())
        )

    def controller(self) -> Http:
        """Return the controller, starting the embedded one on first use or if it has died."""
        with self._lock:
            if self._embedded is not None and not self._embedded.is_running:
                self.close()
            if self._http is None:
                require_linux(LOCAL_JOBS)
                from orch.daemon.embedded import Embedded

                self._embedded = embedded = Embedded(self.archive.store.url)
                self._http = Http(embedded.address.url, embedded.address.token, embedded.why_ended)
                self._end_embedded = weakref.finalize(self, embedded.close)
            return self._http

    def controller_of(self, session_id: str) -> Http | None:
        """Return the controller that may be running a session, without starting one."""
        if address := addresses.recall(session_id):
            return Http(address.url, address.token)
        addresses.forget(session_id)
        return self._http

    def detach(self, session_id: str) -> None:
        if self._embedded is not None:
            self._embedded.linger()
            addresses.remember(session_id, self._embedded.address)

    def close(self) -> None:
        if self._embedded is not None:
            self._end_embedded()
            self._embedded, self._http = None, None


class RemoteSessions:
    """Reads sessions through a controller, so that the client needs no store credentials."""

    def __init__(self, http: Http) -> None:
        self._http = http

    def find(self, reference: str) -> Manifest:
        return _parse(self._http.send("GET", f"/sessions/{quote(reference, safe='')}"))

    def reload(self, manifest: Manifest) -> Manifest:
        return self.find(manifest.id)

    def is_abandoned(self, manifest: Manifest) -> bool:
        """Return False, since a controller finishes whatever it finds abandoned in its store."""
        return False

    def search(self, **filters: str | int | datetime | None) -> list[Manifest]:
        """Return the manifests that match the filters of `Archive.search`."""
        params = {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in filters.items()
            if value is not None
        }
        found = self._http.ask("GET", "/sessions", list[msgspec.Raw], params=params)
        return [_parse(bytes(raw)) for raw in found]

    def url(self, manifest: Manifest) -> str:
        return f"{self._store_url}/{manifest.prefix}"

    def fetch(self, manifest: Manifest, artifact: Artifact, target: Path) -> None:
        path = f"/sessions/{manifest.id}/files/{quote(artifact.key)}"
        with (
            checked_file(manifest, artifact, target) as part,
            self._http.stream("GET", path) as response,
            part.open("wb") as file,
        ):
            file.writelines(response.iter_bytes())

    def link(self, manifest: Manifest, artifact: Artifact, expires_s: int) -> str:
        path = f"/sessions/{manifest.id}/links/{quote(artifact.key)}"
        url = self._http.ask("GET", path, dict[str, str], params={"expires_s": expires_s})["url"]
        if url.startswith("file:") and not Path(self.url(manifest)).is_dir():
            raise InputError(
                "The controller keeps its sessions in a folder of its own, so there is no link "
                "to give. Use `orch open` or `orch download`, or give it an S3 store."
            )
        return url

    def merge(self, manifest: Manifest) -> Manifest:
        path = f"/sessions/{manifest.id}/merge"
        return _parse(self._http.send("POST", path, timeout=_MERGE_TIMEOUT_S))

    def delete(self, manifest: Manifest) -> None:
        self._http.send("DELETE", f"/sessions/{manifest.id}")

    @cached_property
    def _store_url(self) -> str:
        return self._http.ask("GET", "/store", dict[str, str])["url"]


Sessions = LocalSessions | RemoteSessions


def _parse(data: bytes) -> Manifest:
    return parse_manifest(data, "The controller's manifest")


def _running_controller(settings: Settings) -> Http | None:
    if settings.address:
        return Http(
            settings.address, settings.token, patience_s=RESTART_TIMEOUT_S, trusted=settings.tls_ca
        )
    up = addresses.recall(addresses.UP)
    # Results must go where the user said, so a controller with another store is passed over.
    if up is None or (settings.store and absolute_url(settings.store) != up.store_url):
        return None
    return Http(
        up.url, up.token, patience_s=RESTART_TIMEOUT_S, trusted=up.certificate, is_pinned=True
    )
