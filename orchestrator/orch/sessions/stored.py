"""Finds, copies, merges and deletes the sessions in a store."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor

from orch.errors import InputError
from orch_analysis.wording import some_of
from orch_storage import layout, leases
from orch_storage.archive import Archive, SessionFolder
from orch_storage.manifest import Manifest

# How far back to look for a profile that has ended by itself. Each costs a read.
_RECENT = 100


class LocalSessions:
    """Sessions read straight from a store. The SDK's `RemoteSessions` has the same methods."""

    def __init__(self, archive: Archive, tasks: Executor | None = None) -> None:
        self._archive, self._tasks = archive, tasks
        # Reading is the archive's work. Only a change must first check the session's lease.
        self.find, self.reload, self.search = archive.find, archive.reload, archive.search
        self.url, self.fetch, self.link = archive.url, archive.fetch, archive.link

    def is_abandoned(self, manifest: Manifest) -> bool:
        """Return whether the session is not over, and no controller is left to finish it."""
        return not self._is_held(manifest) and not self.reload(manifest).is_final

    def merge(self, manifest: Manifest) -> Manifest:
        from orch.sessions.merge import merge_again

        self._refuse_if_running(manifest)
        if manifest.kind != "profile" or manifest.state == "cancelled":
            raise InputError(f"Session {manifest.id} holds no capture to merge.")
        if isinstance(self._archive, SessionFolder) and _lacks_ranks(manifest):
            raise InputError(
                "This copy holds only some ranks, and a merge would replace the whole job's "
                "summary. Use `orch analyze` on it, or download the other ranks."
            )
        with ThreadPoolExecutor() as threads:
            merge_again(self._archive, manifest, self._tasks or threads)
        return manifest

    def delete(self, manifest: Manifest) -> None:
        self._refuse_if_running(manifest)
        self._archive.delete(manifest)

    def _is_held(self, manifest: Manifest) -> bool:
        held = [] if manifest.is_final else leases.held(self._archive.store)
        return any(lease.session_id == manifest.id and not lease.has_expired() for lease in held)

    def _refuse_if_running(self, manifest: Manifest) -> None:
        if self._is_held(manifest):
            raise InputError(
                f"Session {manifest.id} is still {manifest.state}. Wait, or cancel it."
            )


def current(search: Callable[..., list[Manifest]]) -> Manifest:
    """Return the open session that a person means by naming none, or else their last profile."""
    for status in ("running", "queued"):
        found = search(status=status, limit=_RECENT)
        match list(filter(_is_by_hand, found)) or found:
            case [only]:
                return only
            case [_, *_] as several:
                named = some_of([f"{manifest.id} of {manifest.job}" for manifest in several])
                raise InputError(f"Several sessions are {status}: {named}. Name one by its id.")
    for manifest in search(limit=_RECENT):
        if manifest.kind == "profile" and _is_by_hand(manifest):
            return manifest
    raise InputError("No session is running. `orch profile --detach` starts one.")


def _is_by_hand(manifest: Manifest) -> bool:
    return manifest.incident is None and manifest.schedule is None


def surplus(
    manifests: Iterable[Manifest], *, keep: int, older_than_s: float | None = None
) -> list[Manifest]:
    """Return the finished sessions to delete, from manifests that come newest first.

    A session goes if it is past the `keep` newest of its like, and also past the age if one is
    given.
    """
    newer: Counter[object] = Counter()
    found = []
    for manifest in (manifest for manifest in manifests if manifest.is_final):
        newer[like := _like(manifest)] += 1
        is_old = older_than_s is None or time.time_ns() - manifest.created_ns > older_than_s * 1e9
        if is_old and newer[like] > keep:
            found.append(manifest)
    return found


def _like(manifest: Manifest) -> object:
    """Return what sessions must share for a newer one to stand in for an older one.

    Neither a crash loop's reports nor a row of failed attempts may displace a job's only profile.
    """
    has_results = manifest.state in ("complete", "partial")
    return manifest.scope, manifest.job, manifest.kind, manifest.incident is None, has_results


def _lacks_ranks(manifest: Manifest) -> bool:
    copied = {layout.rank_of(artifact.key) for artifact in manifest.artifacts}
    return any(result.status == "ok" and result.rank not in copied for result in manifest.ranks)
