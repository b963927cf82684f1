"""Marks the sessions that someone still has to finish, so that none is searched for."""

import time

from pydantic import BaseModel, ValidationError

from orch_storage import layout
from orch_storage.errors import NotFoundError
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

    @property
    def has_expired(self) -> bool:
        return self.owner is None or time.time_ns() - self.renewed_ns > _EXPIRES_AFTER_S * 1e9


def hold(store: Store, prefix: str, owner: str | None) -> None:
    lease = Lease(prefix=prefix, owner=owner, renewed_ns=time.time_ns())
    store.write(f"{layout.OPEN_SESSIONS}/{lease.session_id}", lease.model_dump_json().encode())


def drop(store: Store, session_id: str) -> None:
    store.delete(f"{layout.OPEN_SESSIONS}/{session_id}")


def held(store: Store) -> list[Lease]:
    found = []
    for name in store.names(layout.OPEN_SESSIONS):
        try:
            found.append(Lease.model_validate_json(store.read(f"{layout.OPEN_SESSIONS}/{name}")))
        except (NotFoundError, ValidationError):
            continue
    return found
