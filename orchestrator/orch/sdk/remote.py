"""Sessions read through a controller, with no credentials for its store."""

from datetime import datetime
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import msgspec

from orch.errors import InputError
from orch.sdk.http import Http
from orch_storage.archive import checked_file
from orch_storage.manifest import Artifact, Manifest, parse_manifest

_MERGE_TIMEOUT_S = 900


class RemoteSessions:
    def __init__(self, http: Http) -> None:
        self._http = http

    def find(self, reference: str) -> Manifest:
        return _parse(self._http.send("GET", f"/sessions/{quote(reference, safe='')}"))

    def reload(self, manifest: Manifest) -> Manifest:
        return self.find(manifest.id)

    def is_abandoned(self, manifest: Manifest) -> bool:
        """A controller finishes whatever it finds abandoned in its store."""
        return False

    def search(
        self,
        job: str | None,
        status: str | None,
        since: datetime | None,
        until: datetime | None,
        limit: int | None,
    ) -> list[Manifest]:
        filters = {
            "job": job,
            "status": status,
            "since": since.isoformat() if since else None,
            "until": until.isoformat() if until else None,
            "limit": limit,
        }
        params = {name: value for name, value in filters.items() if value is not None}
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


def _parse(data: bytes) -> Manifest:
    return parse_manifest(data, "The controller's manifest")
