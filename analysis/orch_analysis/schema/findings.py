"""A finding and a share of a step, which summaries, histories and incidents all hold.

A stored format: add fields with defaults, and never rename or remove one.
"""

from typing import Literal

from msgspec import Struct

Resource = Literal["host", "device", "network"]


class Finding(Struct, kw_only=True):
    """One cause of lost time, with the ranks that it affects and what a fix would save."""

    cause: str
    cost_ms: float | None
    """What it adds to each step. None where there are no steps, as in a hang."""
    ranks: list[int]
    """Ascending; every rank when all are affected, and none if they may not be on record."""
    location: str | None = None
    """The deepest frame of the user's own code, as `data.py:52 in decode`."""
    predicted_step_ms: float | None = None
    """The unprofiled step time once this is fixed."""
    title: str = ""
    """The finding in one plain sentence."""
    evidence: list[str] = []
    advice: str = ""
    resource: Resource | None = None
    """Whose time it is."""
    operator: str | None = None
    """The operator, kernel or named range that holds the time."""
    confidence: Literal["high", "low"] | None = None
    """Low if there were too few steps to test it, or if its cost rests on an assumption."""
    predicted_range_ms: tuple[float, float] | None = None
    since_step: int | None = None
    """The step at which it began, if that is on record."""
    every_steps: int | None = None
    """Its period, if it recurs. `cost_ms` is then the mean over all steps."""
    bytes: int | None = None
    """For memory: how much the cause holds."""
    role: str | None = None
    """The role of its ranks. None where the job has only one."""


class Share(Struct, kw_only=True):
    """One entry in the breakdown of a step's time."""

    name: str
    ms: float
