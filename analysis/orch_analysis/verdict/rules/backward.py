"""Some ranks' backward pass is slow, and their forward pass is not."""

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import Comparison
from orch_analysis.verdict.excess import stragglers
from orch_analysis.verdict.suspect import Suspect, accuse

ADVICE = (
    "Look for what only the slow ranks run in backward: a gradient hook, a custom autograd "
    "function, or recomputation."
)


def find(view: Comparison) -> Suspect | None:
    excess = stragglers(view, [Phase.BACKWARD], may_rotate=False)
    return accuse(view, excess, "backward", "the backward pass", ADVICE) if excess else None
