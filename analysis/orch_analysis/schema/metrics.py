"""The node, GPU and process metrics of a summary.

A stored format: add fields with defaults, and never rename or remove one.
"""

from msgspec import Struct

from orch_analysis.schema.records import BusyProcess, GpuProcess, HardwareError


class MetricStats(Struct):
    """One metric over the window."""

    mean: float
    min: float
    max: float


class GpuSummary(Struct, kw_only=True):
    uuid: str
    name: str | None
    ranks: list[int]
    metrics: dict[str, MetricStats | None]
    energy_wh: float | None
    energy_wh_per_step: float | None = None
    throttled_pct: dict[str, float] | None
    """For each reason seen, the share of the window in which it held the clocks down."""
    unavailable: dict[str, str]
    other_processes: list[GpuProcess] | None = None


class NodeSummary(Struct, kw_only=True):
    node: str
    cpu_count: int | None
    duration_s: float
    metrics: dict[str, MetricStats | None]
    """By column, from every sampler that keeps a table for the whole node."""
    gpus: list[GpuSummary]
    busiest: list[BusyProcess]
    hardware: list[HardwareError] = []


class ProcessSummary(Struct, kw_only=True):
    """One rank's process over the window. Percentages are of one core."""

    cpu_pct: float | None
    runqueue_wait_pct: float | None
    """The share of time for which the training thread was ready to run and had no core."""
    rss_bytes: int | None
