"""A GPU is slower at everything, even at work that does not depend on the batch."""

from orch_analysis.across.wording import capitalised
from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import PASSES, WORK, Comparison, total
from orch_analysis.verdict.excess import Excess, stragglers
from orch_analysis.verdict.suspect import Suspect, accuse, is_device_time, who

ADVICE = (
    "Check that GPU's clocks, temperature and errors with `nvidia-smi -q`, and whether another "
    "process uses it. Move the job off it to confirm."
)


def slow_devices(view: Comparison) -> Excess | None:
    excess = stragglers(view, WORK) if view.on_gpu else None
    return excess if excess and excess.peers and is_device_time(view, excess) else None


def find(view: Comparison) -> Suspect | None:
    excess = slow_devices(view)
    if excess is None:
        return None
    passes, update = (_slowdown(view, excess, *phases) for phases in (PASSES, [Phase.OPTIMIZER]))
    if passes <= 0 or not passes / 2 <= update <= passes * 2:
        return None
    also = f"The optimizer's kernels, which no batch affects, take {update:.0%} longer too."
    suspect = accuse(view, excess, "slow_gpu", "the work", ADVICE, also)
    suspect.title = f"{capitalised(who(view, excess))}: the GPU is slow, and the job waits for it."
    return suspect


def _slowdown(view: Comparison, excess: Excess, *phases: Phase) -> float:
    device = total(view.device, phases)
    usual_ms = device[~excess.slow].mean()
    return float(device[excess.slow].mean() / usual_ms - 1) if usual_ms else 0.0
