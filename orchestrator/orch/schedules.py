"""Repeating sessions, as `orch schedules` lists them."""

from datetime import datetime

from msgspec import Struct


class Schedule(Struct, kw_only=True):
    id: str
    job: str | None
    every_s: float
    keep: int | None
    """How many of its sessions are kept. None keeps them all."""
    next_time: datetime
    last_session: str | None
    """The latest that the controller has started since it came up."""
    problem: str | None
    """Why its latest turn was skipped."""
