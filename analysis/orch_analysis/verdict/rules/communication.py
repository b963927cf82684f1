"""With every rank on time, the job still spends most of a step moving data."""

import numpy as np

from orch_analysis.across.wording import ms
from orch_analysis.rank.digest import Phase
from orch_analysis.summary import Finding
from orch_analysis.verdict.comparison import Comparison

# The share of a step, and the time, past which transfer is a finding. Short steps are bound by
# latency that no setting removes, and gloo's transfers are CPU work that overlap cannot hide.
GPU_LIMITS = 0.4, 20.0
HOST_LIMITS = 0.7, 150.0
ADVICE = (
    "Check that the collectives use the fast interconnect (`NCCL_DEBUG=INFO`). Then send less: "
    "accumulate gradients over more batches, or reduce them in a 16-bit type."
)


def find(view: Comparison) -> list[Finding]:
    """No replay prices this one: how much of a transfer can be avoided is not in the trace."""
    ranks, waits = view.ranks(view.everyone), view.job.waits_ms
    if not view.job.is_whole or not set(ranks) <= waits.keys():
        return []
    waited = np.array([waits[rank][rows] for rank, rows in zip(ranks, view.rows, strict=True)])
    transfer = view.time[:, :, Phase.COMMUNICATION] - waited
    transfer = transfer[:, ~np.isnan(transfer).any(axis=0)]
    share, least_ms = GPU_LIMITS if view.on_gpu else HOST_LIMITS
    transfer_ms = float(np.median(transfer.min(axis=0))) if transfer.size else 0.0
    if transfer_ms < max(share * view.step_ms, least_ms):
        return []
    evidence = (
        f"After the last rank has arrived, transfers take {ms(transfer_ms)} of a "
        f"{ms(view.step_ms)} step with no work beside them."
    )
    return [
        Finding(
            cause="communication",
            cost_ms=round(transfer_ms, 2),
            ranks=ranks,
            title=f"Every rank spends {transfer_ms / view.step_ms:.0%} of each step moving data.",
            evidence=[evidence],
            advice=ADVICE,
        )
    ]
