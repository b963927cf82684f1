"""Deletes the sessions that are too old, or too many."""

import time
from collections import Counter

from orch.errors import InputError
from orch.sdk.sessions import Sessions
from orch_storage.manifest import Manifest


def prune(
    stored: Sessions, job: str | None, older_than_s: float | None, keep: int | None, dry_run: bool
) -> list[Manifest]:
    """Newest first. With both rules, a session goes only if neither of them keeps it."""
    if older_than_s is None and keep is None:
        raise InputError("Say what to prune: --older-than 30d, --keep 20, or both.")
    if not ((older_than_s or 0) >= 0 and (keep or 0) >= 0):
        raise InputError("The age and the number to keep must be 0 or more.")
    made_before_ns = time.time_ns() - (older_than_s or 0) * 1e9
    newer: Counter[tuple[str, str]] = Counter()
    doomed = []
    for manifest in stored.search(job, None, None, None, None):
        if not manifest.is_final:
            continue
        newer[manifest.scope, manifest.job] += 1
        is_surplus = newer[manifest.scope, manifest.job] > (keep or 0)
        if is_surplus and (older_than_s is None or manifest.created_ns < made_before_ns):
            doomed.append(manifest)
    # Oldest first, so that a prune that is cut short leaves the newest.
    for manifest in () if dry_run else reversed(doomed):
        stored.delete(manifest)
    return doomed
