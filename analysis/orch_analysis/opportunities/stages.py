"""Applies a proposal to a whole job, through one rank's work for each of its pipeline's stages."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from orch_analysis.ledger.cells import Cells, Fix
from orch_analysis.ledger.ledger import Ledger, only, ratio
from orch_analysis.opportunities.base import Proposal, Work
from orch_analysis.reduce.digest import KERNELS, KERNELS_OF, Operation, Part, Phase
from orch_analysis.spans import Floats

# What is over this, under tracing, is other work of the host's.
_MOST_MS_A_LAUNCH = 0.06


class Stages(NamedTuple):
    ledger: Ledger
    work: dict[int, Work]
    proposal: Proposal | None = None
    """The change that led here, as it is on the stage that gains most by it."""
    operation: Operation | None = None
    """What that change shortens most."""

    @classmethod
    def of(cls, ledger: Ledger) -> Self:
        first: dict[int, int] = {}
        for position, digest in enumerate(ledger.digests):
            if digest.has("work") and digest.has("device"):
                first.setdefault(int(ledger.roles[position]), position)
        return cls(ledger, {role: Work.of(ledger, at) for role, at in first.items()})

    def after(self, propose: Callable[[Work], Proposal | None]) -> Self | None:
        """Return the work that is left by a change, or None if that shortens no stage's."""
        found = {role: one for role, work in self.work.items() if (one := propose(work))}
        gains = [
            (old.time_ns - new.time_ns, role, old)
            for role, one in found.items()
            for old, new in zip(self.work[role].operations, one.left.operations, strict=True)
        ]
        gain_ns, role, operation = max(gains, key=lambda gain: gain[0], default=(0, 0, None))
        left = self.work | {role: one.left for role, one in found.items()}
        return type(self)(self.ledger, left, found[role], operation) if gain_ns > 0 else None

    def cells_since(self, before: Self, own: Floats | None = None) -> Cells:
        """Return what has been saved since `before`, as a share of the lanes' work in `own`.

        The host's time in a phase goes with its launches.
        """
        ledger = self.ledger
        shares = np.zeros((len(ledger.digests), 1, len(Part)))
        most_ms = np.full_like(shares, np.inf)
        for role, work in self.work.items():
            was, now, ranks = _by_part(before.work[role]), _by_part(work), ledger.roles == role
            # Kernels that no operator on record launched stay as they are.
            kernels_ms = only(ledger.time[ranks].min(axis=0).mean(axis=0), KERNELS)
            shares[ranks] = ratio(was - now, np.maximum(was, kernels_ms))
            most_ms[ranks, :, : len(Phase)] = _MOST_MS_A_LAUNCH * (was - now)[: len(Phase)]
        removed = np.minimum(shares * (ledger.own if own is None else own), most_ms)
        ends_waits = self.proposal and self.proposal.ends_waits
        return Cells(
            baseline="ideal",
            parts=KERNELS,
            struck=np.broadcast_to(shares.sum(axis=2) > 0, ledger.time.shape[:2]),
            excess=only(removed, KERNELS),
            fix=Fix(removed, frozenset({"no_sync"} if ends_waits else ()), removed),
            is_proven=False,
        )


def _by_part(work: Work) -> Floats:
    """Return the kernels' milliseconds, and in the host's parts the count of their launches."""
    found = np.zeros(len(Part))
    for one in work.operations:
        found[KERNELS_OF[one.phase]] += one.time_ns / 1e6
        found[one.phase] += one.launches
    return found
