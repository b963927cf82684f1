"""Leases mark the unfinished sessions, so that a controller finds them without a search."""

import contextlib
import time

from pydantic import BaseModel, ValidationError

from orch_storage import layout
from orch_storage.errors import ForbiddenError, NotFoundError
from orch_storage.store import Store

RENEW_EVERY_S = 10
_EXPIRES_AFTER_S = 60


class Lease(BaseModel):
    schema_version: int = 1
    prefix: str
    owner: str | None
    """The controller that runs the session. None asks any controller to finish it."""
    renewed_ns: int

    @property
    def session_id(self) -> str:
        return self.prefix.rpartition("/")[2]

    def has_expired(self, now_ns: int | None = None) -> bool:
        return self.owner is None or _or_now(now_ns) - self.renewed_ns > _EXPIRES_AFTER_S * 1e9


def hold(store: Store, prefix: str, owner: str | None, now_ns: int | None = None) -> None:
    """Take or renew the lease of the session at `prefix`."""
    lease = Lease(prefix=prefix, owner=owner, renewed_ns=_or_now(now_ns))
    store.write(layout.lease_key(lease.session_id), lease.model_dump_json().encode())


def drop(store: Store, session_id: str) -> None:
    try:
        store.delete(layout.lease_key(session_id))
    except ForbiddenError:
        # An empty file is no lease.
        store.write(layout.lease_key(session_id), b"")


def held(store: Store) -> list[Lease]:
    """Return every lease that can be read, expired or not."""
    found = []
    for name in store.names(layout.OPEN_SESSIONS, with_empty=False):
        with contextlib.suppress(NotFoundError, ValidationError):
            found.append(Lease.model_validate_json(store.read(layout.lease_key(name))))
    return found


def _or_now(now_ns: int | None) -> int:
    return time.time_ns() if now_ns is None else now_ns
