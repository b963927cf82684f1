"""A GPU's kernels run slowly while its driver reports that it is holding the clocks down."""

from collections import Counter

from msgspec.structs import replace

from orch_analysis.across.job import Job
from orch_analysis.across.wording import capitalised
from orch_analysis.verdict.comparison import WORK, Comparison
from orch_analysis.verdict.excess import against, on_ranks
from orch_analysis.verdict.rules.slow_gpu import slow_devices
from orch_analysis.verdict.suspect import Suspect, contrast, waiting, who

MIN_THROTTLED_PCT = 20
ADVICE = (
    "Check that GPU's cooling and power with `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER`, "
    "and move the job off the node if it persists."
)


def find(view: Comparison) -> Suspect | None:
    slow = slow_devices(view)
    if slow is None:
        return None
    reasons = throttle_reasons(view.job)
    # A busy GPU is often at its power cap. A reason that the healthy ranks share explains nothing.
    common = Counter(reason for rank in view.ranks(slow.peers) for reason in reasons.get(rank, {}))
    own = {
        position: {
            r: pct for r, pct in reasons.get(rank, {}).items() if common[r] <= len(slow.peers) / 2
        }
        for position, rank in zip(slow.culprits, view.ranks(slow.culprits), strict=True)
    }
    culprits = [position for position, found in own.items() if found]
    if not culprits:
        return None
    excess = replace(against(view, WORK, on_ranks(view, culprits)), peers=slow.peers)
    held = ", ".join(f"{reason} for {pct:.0f}%" for reason, pct in own[culprits[0]].items())
    return Suspect(
        cause="gpu_throttle",
        excess=excess,
        title=f"{capitalised(who(view, excess))}: the GPU is throttled, and the job waits for it.",
        evidence=[
            contrast(view, excess, "the work"),
            f"NVML reports {held} of the window on rank {view.digests[culprits[0]].rank}.",
            *waiting(view, excess),
        ],
        advice=ADVICE,
    )


def throttle_reasons(job: Job) -> dict[int, dict[str, float]]:
    return {
        rank: {r: pct for r, pct in (gpu.throttled_pct or {}).items() if pct >= MIN_THROTTLED_PCT}
        for node in job.nodes.values()
        for gpu in node.gpus
        for rank in gpu.ranks
    }
