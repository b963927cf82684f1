"""Reports a loop that goes on while `GradScaler` skips every update."""

from collections.abc import Mapping

from orch_analysis.schema.findings import Finding
from orch_analysis.wording import name_ranks

# A scaler that begins at 2**16 halves its way down in fewer steps than this.
_LEAST_SKIPPED = 32


def skipped_updates(counts: Mapping[int, tuple[int, int]]) -> Finding | None:
    """Return the finding, from each rank's step and how many updates in a row it has skipped."""
    stuck = {
        rank: step - count for rank, (step, count) in counts.items() if count >= _LEAST_SKIPPED
    }
    if not stuck:
        return None
    since = min(stuck.values())
    return Finding(
        cause="skipped_updates",
        cost_ms=None,
        ranks=sorted(stuck),
        title=f"The loop runs on {name_ranks(stuck)}, but no update has been made since "
        f"step {since:,}.",
        evidence=[
            f"GradScaler has found an infinite or NaN gradient in each of the last "
            f"{max(counts[rank][1] for rank in stuck):,} steps, and skipped the optimizer."
        ],
        advice="Check that the gradients are cleared in every step, and whether the loss or the "
        "weights have become NaN. If they have, go back to a checkpoint.",
        confidence="high",
        since_step=since,
    )
