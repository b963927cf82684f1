"""Observes a job that has no trace: a coarse ledger of one step, from stack samples."""

from math import sqrt

import numpy as np

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.reduce.digest import Part


def sampled_ledger(job: AlignedRanks) -> Ledger | None:
    """Return a ledger whose one step is the mean step, or without steps the whole window."""
    sampled = [(d, own) for r, d in job.digests.items() if (own := job.outlines[r]).activities_ns]
    # A process that never runs a backward pass may be no training loop at all.
    if not any("backward" in outline.activities_ns for _, outline in sampled):
        return None
    on_gpu = any(node.gpus for node in job.nodes.values()) or any(
        d.lacks_kernels for d, _ in sampled
    )
    shares = np.zeros((len(sampled), 1, len(Part)))
    lengths_ms, counts = [], []
    for position, (digest, outline) in enumerate(sampled):
        window_ns, steps = sum(outline.activities_ns.values()), digest.steps
        for activity, time_ns in outline.activities_ns.items():
            shares[position, 0, _part_of(activity, on_gpu=on_gpu)] += time_ns / window_ns
        lengths_ms.append((np.mean(steps.end_ns - steps.start_ns) if steps else window_ns) / 1e6)
        counts.append(window_ns / 1e9 * outline.rate_hz)
    step_ms = float(np.median(lengths_ms))
    unknown = np.full((len(sampled), 1), np.nan)
    return Ledger(
        job=job,
        digests=[digest for digest, _ in sampled],
        steps=[0],
        rows=np.zeros((len(sampled), 1), dtype=np.int64),
        step_ms=step_ms,
        time=shares * step_ms,
        own=shares * step_ms,
        core=0 * shares,
        cpu=unknown,
        core_wait=unknown,
        # Of the difference between two ranks' shares, where it is largest.
        sampling_error_ms=step_ms * sqrt(0.5 / max(float(np.median(counts)), 1)),
    )


def _part_of(activity: str, *, on_gpu: bool) -> Part:
    """Return the part that an activity belongs to. What cannot be told from a wait counts as one.

    DDP's ranks wait for each other inside backward, and a host waits for its GPU at any line.
    """
    if activity == "backward" or (on_gpu and activity not in ("data_loading", "compilation")):
        return Part.COMMUNICATION
    return Part[activity.upper()]
