"""Running jobs, as `orch jobs` lists them."""

from msgspec import Struct


class Job(Struct, kw_only=True):
    """One run of a job: a scope, a rendezvous and a restart count."""

    name: str
    run: str
    """Tells this run from others of the same name."""
    scope: str
    aliases: list[str]
    ranks: list[int]
    world_size: int | None
    nodes: list[str]
    has_agent: bool
    step: int | None
    step_ms: float | None
    seconds_since_step: float | None
