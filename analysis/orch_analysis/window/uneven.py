"""Finds the time that some ranks, or some steps, take over the others."""

import numpy as np

from orch_analysis.ledger import baselines, limits
from orch_analysis.ledger.cells import Cells, Fix, over_baseline
from orch_analysis.ledger.ledger import (
    HOST_PARTS,
    WORK,
    Ledger,
    ratio,
    share_out,
    total,
)
from orch_analysis.reduce.digest import Part
from orch_analysis.spans import Floats, Mask
from orch_analysis.window.stragglers import in_turns, leads_over_peers, on_ranks

_MAX_LOSSES = 8


def uneven_cells(ledger: Ledger) -> tuple[list[Cells], Ledger]:
    """Take out one loss after another, until none stands out. Returns them, and what is left."""
    found: list[Cells] = []
    blamed = np.zeros(len(ledger.digests), dtype=bool)
    cells = _core_waits(ledger)
    while len(found) < _MAX_LOSSES:
        if cells is None:
            leads = list(leads_over_peers(ledger, blamed))
            cells = (
                on_ranks(ledger, leads, proven=True)
                or in_turns(ledger)
                or _in_stalls(ledger)
                or on_ranks(ledger, leads, proven=False)
            )
        if cells is None:
            break
        found.append(cells)
        blamed |= cells.culprits
        is_core_wait = cells.cause == "cpu_contention"
        ledger = ledger.without(cells.excess, cells.removed, was_core_wait=is_core_wait)
        cells = None
    return found, ledger


def strikes_in(ledger: Ledger, strike_ms: float) -> Cells | None:
    """Find the steps in which some rank's work has a strike of about that size, if any has."""
    work = total(ledger.net, WORK)
    lead = work - work.min(axis=1, keepdims=True)
    struck = lead >= strike_ms / 2
    usual = ~struck.any(axis=0)
    if not (struck.any() and usual.any()) or lead[struck].mean() > limits.FREAK * strike_ms:
        return None
    return over_baseline(ledger, baselines.from_steps(usual), WORK, struck, "steps")


def _in_stalls(ledger: Ledger) -> Cells | None:
    """Find a few steps in which some ranks, or all, took far longer than in their others."""
    if len(ledger.steps) < 2:
        return None
    # Workers hand their batches over in turn, so a loader at its limit makes every few steps long.
    loading = ledger.net[:, :, Part.DATA_LOADING] * ledger.has_saturated_loader[:, None]
    work = total(ledger.net, WORK) - loading
    lead = work - np.quantile(work, 0.5, axis=1, method="lower", keepdims=True)
    usual_ms = np.quantile(ledger.time.sum(axis=2).max(axis=0), 0.5, method="lower")
    struck = lead >= np.maximum(usual_ms, lead.max(axis=0) / 3)
    lost_ms = (lead * struck).max(axis=0).sum()
    if lost_ms < max(limits.STALL_MS, limits.LARGE * ledger.step_ms * len(ledger.steps)):
        return None
    usual = ~struck.any(axis=0)
    if not usual.any():
        return None
    baseline = baselines.from_steps(usual)
    # A stall in another part, or a much smaller one on other ranks, is left for the next round.
    gaps = ((ledger.net - baseline(ledger.net)) * struck[:, :, None]).max(axis=0)[:, list(WORK)]
    struck &= gaps.argmax(axis=1) == gaps.sum(axis=0).argmax()
    by_rank = (lead * struck).sum(axis=1, keepdims=True)
    struck &= by_rank >= by_rank.max() / 3
    return over_baseline(ledger, baseline, WORK, struck, "steps") if struck.any() else None


def _core_waits(ledger: Ledger) -> Cells | None:
    """Find time spent waiting for a core, beyond what the job's own ranks explain."""
    if np.isnan(ledger.core_wait).any():
        return None
    # Time spent waiting for a core, for each unit of time spent running.
    wait_ratio = np.median(ledger.core_wait / ledger.cpu.clip(1e-3), axis=1)
    usual = np.array([ledger.job.crowding(digest.node) for digest in ledger.digests])
    typical = float(np.quantile(wait_ratio, 0.5, method="lower"))
    lost_ms = np.median(ledger.core.sum(axis=2), axis=1)

    def starved(expected: Floats) -> Mask:
        beyond = (1 + wait_ratio) > (1 + expected) * (1 + limits.CPU_TOLERANCE)
        least_ms = max(limits.LARGE * ledger.step_ms, limits.HOST_JITTER_MS)
        return np.asarray(beyond & (lost_ms * ratio(wait_ratio - expected, wait_ratio) >= least_ms))

    expected = np.maximum(usual, typical)
    culprits = starved(expected)
    if not culprits.any() and ledger.job.is_hogged() and starved(usual).all():
        expected, culprits = usual, starved(usual)
    if not culprits.any():
        return None
    avoidable = ratio(wait_ratio - (usual if culprits.all() else typical), wait_ratio)
    excess = share_out(ledger.core.sum(axis=2) * (avoidable * culprits)[:, None], ledger.core)
    return Cells(
        baseline="ideal" if culprits.all() else "peers",
        parts=HOST_PARTS,
        struck=np.repeat(culprits[:, None], len(ledger.steps), axis=1),
        excess=excess,
        fix=Fix(excess * ratio(ledger.own, ledger.time, 1), frozenset({"no_rivals"})),
        cause="cpu_contention",
    )
