"""The cells of a window's ledger that hold a loss, and the change that would remove it."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.ledger.baselines import Expect
from orch_analysis.ledger.ledger import Ledger, Parts, only, share_out, total
from orch_analysis.reduce.digest import DEVICE_PARTS, Part
from orch_analysis.spans import Floats, Mask

Baseline = Literal["peers", "turns", "steps", "ideal"]
"""Other ranks; those that were quicker in each step; the rank's other steps; or no time at all."""
Remedy = Literal[
    "no_sync", "no_frees", "no_waits", "no_transfers", "no_repeats", "no_bubble", "no_rivals"
]
"""A change to what the lanes wait for."""


@dataclass(frozen=True)
class Fix:
    """What to replay differently. Fixes add up."""

    removed: Floats | float = 0.0
    """Work to take off each lane, by rank, step and part. Negative where work is added."""
    remedies: frozenset[Remedy] = frozenset()
    uncalled: Floats | float = 0.0
    """The part of `removed` that is whole operators, whose cost of tracing goes with them."""

    def __add__(self, other: "Fix") -> "Fix":
        remedies = self.remedies | other.remedies
        return Fix(self.removed + other.removed, remedies, self.uncalled + other.uncalled)


@dataclass(kw_only=True, eq=False)
class Cells:
    baseline: Baseline
    parts: Parts
    struck: Mask
    """By rank and step."""
    excess: Floats
    """The part of `Ledger.time` that is lost."""
    fix: Fix
    other_fix: Fix | None = None
    """Another way to go about it, whose outcome a prediction's range covers."""
    cause: str | None = None
    """Set where the way in which it was measured says what it is."""
    pattern: str | None = None
    """Which of its cause's measurements found it, where there are several."""
    floor: float = limits.LARGE
    """Against the ideal: the least share of a step that its fix must save."""
    is_proven: bool = True
    """False if it passed for its size alone, or if its price rests on an assumption."""
    evidence: list[str] = field(default_factory=list)

    @property
    def culprits(self) -> Mask:
        everyone = self.baseline == "turns"
        return np.asarray(self.struck.any(axis=1) | everyone)

    @property
    def by_part(self) -> Floats:
        """The mean excess where it struck."""
        means: Floats = self.excess[self.struck].mean(axis=0)
        return means

    @property
    def removed(self) -> Floats:
        return np.broadcast_to(self.fix.removed, self.excess.shape)

    @property
    def main_part(self) -> Part:
        return max(self.parts, key=self.by_part.__getitem__)

    @property
    def is_on_device(self) -> bool:
        return bool(total(self.by_part, DEVICE_PARTS) > self.by_part.sum() / 2)

    @property
    def step_losses_ms(self) -> Floats:
        """By step: the excess on the rank that has most."""
        losses_ms: Floats = self.excess.sum(axis=2).max(axis=0)
        return losses_ms

    @property
    def struck_steps(self) -> list[int]:
        """The steps, as columns, in which the loss is at least a third of its usual size."""
        by_step = self.step_losses_ms
        if not by_step.any():
            return list(range(len(by_step)))
        # Weighing each step by its loss finds the size of a typical strike, however rare they are.
        typical_ms = (by_step**2).sum() / by_step.sum()
        return np.flatnonzero(by_step >= typical_ms / 3).tolist()

    @property
    def is_intermittent(self) -> bool:
        return self.baseline != "turns" and len(self.struck_steps) <= self.struck.shape[1] / 2

    def share(self, share: float) -> "Cells":
        """Return that share of the loss, in the same cells."""
        fix = Fix(self.removed * share, self.fix.remedies)
        return replace(self, excess=self.excess * share, fix=fix, other_fix=None)


def over_baseline(
    ledger: Ledger, expect: Expect, parts: Parts, struck: Mask, baseline: Baseline
) -> Cells:
    """Return all that these cells hold over what is expected of them."""

    def over(table: Floats) -> Floats:
        differences = only(table - expect(table), parts) * struck[:, :, None]
        gains, summed = differences.clip(min=0), total(differences, parts)
        # Steps that were quicker by chance count too, or noise would pass for loss.
        amount = summed.clip(min=0)
        amount *= (summed.sum(axis=1) / amount.sum(axis=1).clip(1e-12)).clip(0, 1)[:, None]
        return share_out(amount, gains)

    excess = over(ledger.time)
    # A slow host shows only once the GPU's backlog has drained, and the fix removes all of it.
    removed = np.maximum(over(ledger.own), excess) if ledger.on_gpu else excess
    return Cells(baseline=baseline, parts=parts, struck=struck, excess=excess, fix=Fix(removed))


def spread_evenly(cells: Cells) -> Fix:
    """Return a fix that shares the excess among all ranks."""
    return Fix(cells.removed - cells.removed.mean(axis=0))
