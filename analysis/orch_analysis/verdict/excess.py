"""Finds the ranks that spend longer in some phases than their peers do, beyond the noise."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from orch_analysis.rank.digest import Phase
from orch_analysis.spans import Floats, Mask
from orch_analysis.verdict.comparison import WORK, Comparison, only, share_out, total

# A steady excess must be this share of a step, and this many standard errors.
MIN_STEP_SHARE = 0.05
MIN_STANDARD_ERRORS = 3.5
# With too few steps to measure the noise, only a gross excess counts.
FEW_STEPS = 3
FEW_STEPS_SHARE = 0.25
# Equal work takes unequal time: cores share caches and clocks much more than GPUs do.
HOST_ALLOWANCE = 0.3
GPU_ALLOWANCE = 0.1
MORE_OPERATORS = 1.2
MIN_HOST_MS = 2.0
# An excess that comes and goes must be this share of a step when it comes.
BURST_STEP_SHARE = 0.15
BURST_ALLOWANCE_FACTOR = 2
MAX_SHARE_SPREAD = 0.3

Pattern = Literal["steady", "bursts", "rotating", "alike"]


class Excess(Struct, kw_only=True):
    pattern: Pattern
    """Some ranks in every step, or in some steps; a different rank each time; or all alike."""
    phases: Sequence[Phase]
    culprits: list[int]
    peers: list[int]
    """Positions in the comparison."""
    slow: Mask
    """By rank and step."""
    ms: Floats
    """By rank, step and phase."""
    slow_ms: float
    usual_ms: float | None
    """Time in these phases in a slow step, and in a healthy one."""

    def in_phase(self, phase: Phase) -> float:
        return float(self.ms[:, :, phase][self.slow].mean())


def stragglers(
    view: Comparison, phases: Sequence[Phase], *, may_rotate: bool = True
) -> Excess | None:
    if len(view.digests) < 2:
        return None
    slow = np.logical_and(*(_slow_steps(view, total(t, phases)) for t in (view.time, view.net)))
    rotating = _rotating(view, phases, slow) if may_rotate else None
    return rotating or _steady(view, phases) or _bursts(view, phases, slow)


def against(
    view: Comparison, phases: Sequence[Phase], slow: Mask, pattern: Pattern = "steady"
) -> Excess:
    """What the slow steps take over the other ranks' same steps."""
    columns = [view.time[~slow[:, s], s] for s in range(len(view.steps))]
    overall = np.median(view.time[~slow], axis=0)
    usual = np.array([np.median(column, axis=0) if len(column) else overall for column in columns])
    over = only(view.time - usual, phases) * slow[:, :, None]
    culprits = slow.any(axis=1)
    return Excess(
        pattern=pattern,
        phases=phases,
        culprits=np.flatnonzero(culprits).tolist(),
        peers=np.flatnonzero(~culprits).tolist(),
        slow=slow,
        ms=share_out(over.sum(axis=2), over.clip(min=0)),
        slow_ms=float(total(view.time, phases)[slow].mean()),
        usual_ms=float(total(view.time, phases)[~slow].mean()),
    )


def on_ranks(view: Comparison, positions: Sequence[int]) -> Mask:
    slow = np.zeros(view.time.shape[:2], dtype=bool)
    slow[list(positions)] = True
    return slow


def alike(view: Comparison, phase: Phase, ms: Floats | None = None) -> Excess:
    """All ranks' time in a phase, or the part of it in `ms`, as excess."""
    return Excess(
        pattern="alike",
        phases=[phase],
        culprits=view.everyone,
        peers=[],
        slow=on_ranks(view, view.everyone),
        ms=only(view.time, [phase]) if ms is None else ms,
        slow_ms=float(view.time[:, :, phase].mean()),
        usual_ms=None,
    )


def usual_mean(by_step: Floats) -> Floats:
    """Each rank's mean over steps, in which one stall counts as no more than the next longest."""
    ordered = np.sort(by_step, axis=1)
    if ordered.shape[1] >= FEW_STEPS:
        ordered[:, -1] = ordered[:, -2]
    mean: Floats = ordered.mean(axis=1)
    return mean


def _least_ms(view: Comparison, usual: Floats, step_share: float, factor: float = 1) -> Floats:
    """`factor` scales the allowance for equal work taking unequal time."""
    if len(view.steps) < FEW_STEPS:
        step_share = FEW_STEPS_SHARE
    allowance = GPU_ALLOWANCE * max(factor, 1) if view.on_gpu else HOST_ALLOWANCE * factor
    floor_ms = 0 if view.on_gpu else MIN_HOST_MS * max(factor, 1)
    return np.maximum(usual * allowance, max(step_share * view.step_ms, floor_ms))


def _is_not_core_speed(view: Comparison, gaps: Floats, healthy: Mask) -> Mask:
    """Whether a rank sleeps for about as long as it lags, or runs clearly more operators."""
    asleep = np.median(np.nan_to_num(total(view.net, WORK) - view.cpu), axis=1)
    calls = np.array([sum(row.count for row in digest.operators) for digest in view.digests])
    sleeps = np.abs(asleep - asleep[healthy].min() - gaps) < gaps / 3
    does_more = calls > MORE_OPERATORS * calls[healthy].max()
    return np.asarray(sleeps | does_more)


def _scatter(values: Floats, axis: int | None = None) -> Floats:
    """A standard deviation that outliers do not inflate."""
    centre = np.median(values, axis=axis, keepdims=True)
    return np.asarray(1.4826 * np.median(np.abs(values - centre), axis=axis))


def _steady(view: Comparison, phases: Sequence[Phase]) -> Excess | None:
    # Waiting for a core is blind to phases, so a real excess shows with and without it.
    gaps = np.minimum(*(_steady_gaps(view, total(t, phases)) for t in (view.time, view.net)))
    culprits = np.flatnonzero(gaps > gaps.max() / 4).tolist()
    return against(view, phases, on_ranks(view, culprits)) if culprits else None


def _steady_gaps(view: Comparison, time: Floats) -> Floats:
    """Each rank's usual lead over the healthy ranks, or 0 if that could be noise."""
    typical = np.median(time, axis=1)
    # Most ranks may be slow, so start from the quickest quarter.
    fair = _fair_yardsticks(view, typical)
    quick = np.sort(typical[fair])[(fair.sum() - 1) // 4]
    healthy = fair & (typical <= quick + _least_ms(view, quick, MIN_STEP_SHARE, 0.5))
    usual = np.median(time[healthy], axis=0)
    gaps = np.median(time - usual, axis=1)
    error = 1.25 * _scatter(time - usual, axis=1) / np.sqrt(time.shape[1])
    low, high = (_least_ms(view, np.median(usual), MIN_STEP_SHARE, factor) for factor in (0.5, 1))
    least = np.where(_is_not_core_speed(view, gaps, healthy), low, high)
    if view.is_blind_to_cores:
        # Losing a core comes and goes, so only a lead that is nearly always there counts.
        gaps = gaps * (np.quantile(time - usual, 0.1, axis=1) >= least / 2)
    always = (time - usual).min(axis=1) >= least
    return np.where(always | (gaps >= np.maximum(least, MIN_STANDARD_ERRORS * error)), gaps, 0.0)


def _fair_yardsticks(view: Comparison, typical: Floats) -> Mask:
    """A rank that is late for another reason has the cores to itself, and so computes faster."""
    fair = np.ones(len(typical), dtype=bool)
    latest = np.median(total(view.time, WORK), axis=1).argmax()
    if not view.on_gpu and len(typical) > 2 and latest == typical.argmin():
        fair[latest] = False
    return fair


def _rotating(view: Comparison, phases: Sequence[Phase], slow: Mask) -> Excess | None:
    slow_steps, counts = int(slow.any(axis=0).sum()), slow.sum(axis=1)
    is_frequent = slow_steps >= max(FEW_STEPS, len(view.steps) / 3)
    is_shared = slow_steps - counts.max() >= max(2, slow_steps / 6)
    is_widespread = (counts > 0).sum() > min(len(counts), slow_steps) / 2
    if not (is_frequent and is_shared and is_widespread):
        return None
    found = against(view, phases, slow, "rotating")
    # A larger batch grows the same phases each time, while a stall lands in any one of them.
    hits = only(view.net - np.median(view.net[~slow], axis=0), phases)[slow].clip(min=0)
    shares = hits[:, max(phases, key=found.in_phase)] / np.maximum(hits.sum(axis=1), 1e-9)
    if np.ptp(np.quantile(shares, [0.2, 0.8])) > MAX_SHARE_SPREAD:
        return None
    found.culprits, found.peers = view.everyone, []
    return found


def _bursts(view: Comparison, phases: Sequence[Phase], slow: Mask) -> Excess | None:
    counts = slow.sum(axis=1)
    slow = slow & (counts >= max(2, len(view.steps) / 12, counts.max() / 2))[:, None]
    return against(view, phases, slow, "bursts") if slow.any() else None


def _slow_steps(view: Comparison, time: Floats) -> Mask:
    usual = np.sort(time, axis=0)[(len(time) - 1) // 2]
    factor = BURST_ALLOWANCE_FACTOR * (1.5 if view.is_blind_to_cores else 1)
    slow: Mask = time - usual >= _least_ms(view, usual, BURST_STEP_SHARE, factor)
    return slow
