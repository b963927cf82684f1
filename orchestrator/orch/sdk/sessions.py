"""Stored sessions, whether read from the store itself or through a controller."""

from datetime import datetime
from pathlib import Path
from typing import Protocol

from orch_storage.manifest import Artifact, Manifest


class Sessions(Protocol):
    def find(self, reference: str) -> Manifest: ...

    def reload(self, manifest: Manifest) -> Manifest: ...

    def is_abandoned(self, manifest: Manifest) -> bool:
        """It is not over, and no controller is left to finish it."""

    def search(
        self,
        job: str | None,
        status: str | None,
        since: datetime | None,
        until: datetime | None,
        limit: int | None,
    ) -> list[Manifest]: ...

    def url(self, manifest: Manifest) -> str: ...

    def fetch(self, manifest: Manifest, artifact: Artifact, target: Path) -> None:
        """`target` appears only once it is whole and matches its checksum."""

    def link(self, manifest: Manifest, artifact: Artifact, expires_s: int) -> str: ...

    def merge(self, manifest: Manifest) -> Manifest: ...

    def delete(self, manifest: Manifest) -> None: ...
