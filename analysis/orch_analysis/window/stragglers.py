"""Finds the ranks that take longer than their peers: always the same ones, or each in turn."""

from collections.abc import Iterator
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from orch_analysis.ledger import baselines, limits
from orch_analysis.ledger.cells import Cells, over_baseline
from orch_analysis.ledger.ledger import (
    HOST_PARTS,
    HOST_PHASES,
    PASSES,
    Ledger,
    Parts,
    total,
)
from orch_analysis.reduce.digest import DEVICE_PARTS, KERNELS, Part
from orch_analysis.spans import Floats, Ints, Mask
from orch_analysis.window.significance import MIN_SAMPLES, capped, scatter, scores, threshold

# The sets of parts that are compared.
CANDIDATES: tuple[Parts, ...] = (
    *((part,) for part in (*HOST_PARTS, Part.COPY)),
    *((part,) for part in KERNELS),
    KERNELS,
    PASSES,
    HOST_PHASES,
)


class Lead(NamedTuple):
    """How far each rank is ahead of its baseline in some parts."""

    parts: Parts
    baseline: baselines.Expect
    mean_ms: Floats
    is_proven: Mask
    is_large: Mask
    least_ms: float
    """The smallest lead that would have been proven."""


def smallest_lead_ms(ledger: Ledger) -> float | None:
    """Return the least that one rank could lose in one part of each step, and be found."""
    leads = leads_over_peers(ledger, np.zeros(len(ledger.digests), dtype=bool))
    return max((lead.least_ms for lead in leads if len(lead.parts) == 1), default=None)


def _tolerance_ms(ledger: Ledger, parts: Parts, usual_ms: float) -> float:
    """Return how much longer equal work may take. Sleep does not depend on a core's speed."""
    if parts[0] in DEVICE_PARTS:
        return limits.GPU_TOLERANCE * usual_ms
    tolerance_ms = limits.CPU_TOLERANCE * usual_ms * float(np.median(ledger.computing))
    return max(tolerance_ms, 0 if ledger.on_gpu else limits.HOST_JITTER_MS)


def leads_over_peers(ledger: Ledger, blamed: Mask) -> Iterator[Lead]:
    """Compare each rank with the replicas of its stage, and then with all ranks."""
    if len(ledger.digests) < 2:
        return
    has_replicas = 1 < len(np.unique(ledger.roles)) < len(ledger.roles)
    all_alike = 0 * ledger.roles
    for roles in (ledger.roles, all_alike) if has_replicas else (all_alike,):
        for parts in CANDIDATES:
            # Only the ends of a pipeline load data.
            is_by_design = parts[0] == Part.DATA_LOADING and ledger.roles.any() and not roles.any()
            if total(ledger.time, parts).any():
                floor = limits.LARGE if is_by_design else limits.FLOOR
                yield _lead(ledger, parts, roles, blamed, floor * ledger.step_ms)


def _healthy(
    ledger: Ledger, parts: Parts, typical_ms: Floats, peers: Mask, blamed: Mask, floor_ms: float
) -> Mask:
    """Return the peers that are about as quick as the quickest quarter: most may be slow."""
    # A rank that is late for another reason has its node's cores to itself, and runs faster.
    fair = peers & ~blamed if (peers & ~blamed).sum() > 1 else peers
    quick_ms = float(np.quantile(typical_ms[fair], 0.25, method="lower"))
    margin_ms = max(_tolerance_ms(ledger, parts, quick_ms), floor_ms) / 2
    return np.asarray(fair & (typical_ms <= quick_ms + margin_ms))


def _lead(ledger: Ledger, parts: Parts, roles: Ints, blamed: Mask, floor_ms: float) -> Lead:
    time, net = total(ledger.time, parts), total(ledger.net, parts)
    typical = capped(net).mean(axis=1)
    healthy = np.zeros(len(roles), dtype=bool)
    for role in np.unique(roles):
        healthy |= _healthy(ledger, parts, typical, roles == role, blamed, floor_ms)
    baseline = baselines.from_peers(healthy, roles)
    # Waiting for a core is known only by step, so a real lead shows both with and without it.
    leads = [table - baseline(table) for table in ((time, net) if ledger.core.any() else (time,))]
    mean_ms = np.min([capped(lead).mean(axis=1) for lead in leads], axis=0)
    score = np.min([scores(lead, healthy) for lead in leads], axis=0)

    usual_ms = float(baseline(net).mean())
    tolerance_ms = np.full(len(roles), _tolerance_ms(ledger, parts, usual_ms))
    if not ledger.on_gpu:
        # Beside a rank that is late or starved, the others crowd onto the cores that are left.
        most_ms = _tolerance_ms(ledger, parts, usual_ms * (3 if blamed[healthy].all() else 1))
        # A slower core does not explain time asleep.
        asleep = (total(ledger.net, HOST_PARTS) - ledger.cpu).mean(axis=1).clip(min=0)
        awake_ms = mean_ms - (asleep - np.median(asleep[healthy]))
        tolerance_ms = np.where(awake_ms < mean_ms / 2, tolerance_ms / 2, most_ms)
        tolerance_ms = tolerance_ms.clip(min=limits.HOST_JITTER_MS)
    needed = threshold(2 * len(CANDIDATES) * len(roles))
    # With no test, a lead must also be far outside what chance gives the other ranks.
    between_ranks_ms = scatter(typical) if len(roles) > MIN_SAMPLES else 0
    chance_ms = needed * max(between_ranks_ms, ledger.sampling_error_ms)
    large_ms = np.maximum(tolerance_ms, max(limits.LARGE * ledger.step_ms, chance_ms))
    least_ms = float(large_ms.max())
    if len(ledger.steps) >= MIN_SAMPLES:
        noise_ms = needed * float(leads[0].std(axis=1, ddof=1).max()) / sqrt(len(ledger.steps))
        least_ms = min(least_ms, max(floor_ms, float(tolerance_ms.max()), noise_ms))
    is_proven = (score >= needed) & (mean_ms >= np.maximum(tolerance_ms, floor_ms))
    return Lead(parts, baseline, mean_ms, is_proven, mean_ms >= large_ms, least_ms)


def on_ranks(ledger: Ledger, leads: list[Lead], *, proven: bool) -> Cells | None:
    """Return the largest lead as a loss, with the other ranks whose lead is like it."""
    passing = [
        (lead, lead.mean_ms * (lead.is_proven if proven else lead.is_large)) for lead in leads
    ]
    passing = [(lead, ms) for lead, ms in passing if ms.any()]
    if not passing:
        return None
    # A GPU can run dry in any phase of a slow host's. On cores, a narrow lead is the clearer one.
    lead, ms = max(passing, key=lambda p: (ledger.on_gpu or p[0].parts != HOST_PHASES, p[1].max()))
    culprits = (ms > ms.max() / 3) & _alike(ledger, lead, int(ms.argmax()))
    struck = np.repeat(culprits[:, None], len(ledger.steps), axis=1)
    parts = _grown_parts(ledger, lead.baseline, lead.parts, struck)
    cells = over_baseline(ledger, lead.baseline, parts, struck, "peers")
    cells.is_proven = proven
    return cells


def _alike(ledger: Ledger, lead: Lead, leader: int) -> Mask:
    """Return the ranks whose lead lies in the same parts as the leader's, and so is one fault."""
    gaps = (ledger.net - lead.baseline(ledger.net)).mean(axis=1)[:, list(lead.parts)].clip(min=0)
    lengths = np.linalg.norm(gaps, axis=1)
    # As vectors over the parts, they are within 45 degrees of each other.
    return np.asarray(gaps @ gaps[leader] >= lengths * lengths[leader] / sqrt(2))


def _grown_parts(ledger: Ledger, baseline: baselines.Expect, parts: Parts, struck: Mask) -> Parts:
    """Return the parts that one fault accounts for: a bigger batch lengthens several."""
    usual = baseline(ledger.net)[struck].mean(axis=0)
    gaps = (ledger.net[struck].mean(axis=0) - usual).clip(min=0)
    if parts[0] in KERNELS:
        return [part for part in KERNELS if gaps[part] > 0] or parts
    if parts[0] not in HOST_PHASES:
        return parts
    growth = gaps / usual.clip(1e-9)
    main = max(parts, key=gaps.__getitem__)
    if parts == HOST_PHASES:
        return [part for part in parts if gaps[part] >= gaps[main] / 4]
    alike = [part for part in HOST_PHASES if 0.4 <= growth[part] / max(growth[main], 1e-9) <= 2.5]
    return alike if set(PASSES) <= set(alike) else [main]


def in_turns(ledger: Ledger) -> Cells | None:
    """Find a loss for which some rank is slow in most steps, but not always the same one."""
    ranks, steps = ledger.time.shape[:2]
    if ranks < 2 or steps < MIN_SAMPLES or ledger.roles.any():
        return None
    baseline = baselines.from_quicker_half
    found: list[tuple[float, Parts, Mask, bool]] = []
    for parts in CANDIDATES[:-1]:
        net = total(ledger.net, parts)
        lead = np.minimum(*(t - baseline(t) for t in (net, total(ledger.time, parts))))
        # The slowest of many ranks is further from the rest by chance.
        chance_ms = _tolerance_ms(ledger, parts, float(baseline(net).mean())) * sqrt(2 * log(ranks))
        worst = lead.max(axis=0)
        struck = lead > max(chance_ms, float(np.median(worst)) / 2)
        beyond = worst[None] - chance_ms
        mean_ms = float(capped(worst).mean())
        is_shared = struck.sum(axis=1).max() < struck.any(axis=0).sum()
        is_proven = scores(beyond)[0] >= threshold(len(CANDIDATES))
        is_clear = is_proven and mean_ms >= limits.FLOOR * ledger.step_ms
        is_large = capped(beyond).mean() >= limits.LARGE * ledger.step_ms and np.median(beyond) > 0
        if is_shared and (is_clear or is_large):
            found.append((mean_ms, parts, struck, bool(is_clear)))
    if not found:
        return None
    _, parts, struck, is_proven = max(found, key=lambda one: one[0])
    parts = _grown_parts(ledger, baseline, parts, struck)
    cells = over_baseline(ledger, baseline, parts, np.ones_like(struck), "turns")
    cells.struck, cells.is_proven = struck, is_proven
    return cells
