"""One stage of a pipeline has more to compute than the others."""

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import PASSES, Comparison
from orch_analysis.verdict.excess import Excess, against, stragglers
from orch_analysis.verdict.suspect import Suspect, accuse, who

ADVICE = (
    "Move layers from that stage to its neighbours. "
    "The first and last stages also carry the embedding and the loss."
)


def find(view: Comparison) -> Suspect | None:
    stage_of = view.job.stages
    excess = _slow_passes(view) if stage_of else None
    if excess is None:
        return None
    heavy, light = (
        {stage_of.get(r) for r in view.ranks(s)} for s in (excess.culprits, excess.peers)
    )
    # If another replica of the same stage keeps up, the fault is the rank's and not the stage's.
    if None in heavy or heavy & light:
        return None
    suspect = accuse(view, excess, "stage_imbalance", "the model", ADVICE)
    # More layers mean more to update, too.
    update = against(view, [Phase.OPTIMIZER], excess.slow).ms
    if update.sum() < excess.ms.sum() / 2:
        excess.ms += update
    suspect.title = f"The pipeline waits for its heaviest stage, on {who(view, excess)}."
    return suspect


def _slow_passes(view: Comparison) -> Excess | None:
    """A stage that is a little heavier may stand out in only one of them."""
    for phases in (PASSES, [Phase.BACKWARD], [Phase.FORWARD]):
        if excess := stragglers(view, phases):
            return against(view, PASSES, excess.slow) if excess.pattern == "steady" else None
    return None
