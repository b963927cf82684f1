"""The result of `orch compare`, and a stretch of a run's history as the service hands it over.

These are public: add fields with defaults, and never rename one. Times are for a mean step.
"""

from typing import Literal

from msgspec import Struct

from orch_analysis.schema.findings import Finding, Resource
from orch_analysis.views import Viewable

Result = Literal["regression", "improvement", "same", "inconclusive"]
Gate = Literal["passed", "failed", "undecided"]
Presence = Literal["appeared", "gone"]


class Change(Struct, kw_only=True):
    """One part of the difference. What it does not name is spread over many, or not known."""

    delta_ms: float
    phase: str
    operator: str | None = None
    location: str | None = None
    module: str | None = None
    kernel: str | None = None
    collective: str | None = None
    resource: Resource | None = None
    ranks: list[int] = []
    presence: Presence | None = None
    """Set if only one side has what it names."""


class Count(Struct, kw_only=True):
    """A number of calls or bytes in one rank's step, which noise does not change."""

    name: str
    base: float
    candidate: float


class Difference(Struct, kw_only=True):
    """A version, a setting or hardware that is not the same on both sides."""

    name: str
    base: str
    candidate: str


class SideSummary(Struct, kw_only=True):
    sources: list[str]
    """One for each run."""
    step_ms: float
    steps: int
    is_profiled: bool
    """Whether the steps that were judged ran under a profiler."""


class Comparison(Viewable, Struct, kw_only=True):
    result: Result
    change_pct: float
    interval_pct: tuple[float, float]
    """A 95% interval for `change_pct`."""
    title: str
    advice: str | None = None
    """If it is inconclusive, or the gate undecided, how much more would settle it."""
    max_regression_pct: float | None = None
    exceeds_limit: bool = False
    """Whether the whole interval lies above `max_regression_pct`."""
    gate: Gate | None = None
    """`passed` only if the whole interval lies within the limit. None if no limit was given."""
    base: SideSummary
    candidate: SideSummary
    changes: list[Change] = []
    """They add up to the difference in `step_ms`. Those that did most to make it come first."""
    counts: list[Count] = []
    differences: list[Difference] = []
    warnings: list[str] = []


class Stretch(Struct, kw_only=True):
    """Consecutive unprofiled steps of one run, from its history."""

    world_size: int | None
    nodes: list[str]
    blocks: list[tuple[int, float]]
    """A number of steps and their mean ms, in order, without stalls and `recurring`."""
    recurring: list[Finding]
    computing: float
    """The share of a step for which the host computes, where no GPU sets the pace."""
    samples: dict[int, list[tuple[str, tuple[str, str, int | None] | None, bool, int]]]
    """By rank: a cause, a function with its file and line, whether it may be a wait, a count."""
