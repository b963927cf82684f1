"""Some ranks' forward pass is slow, and their backward pass is not."""

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import Comparison
from orch_analysis.verdict.excess import stragglers
from orch_analysis.verdict.suspect import Suspect, accuse

ADVICE = (
    "Look for what only the slow ranks run in the model: a branch on the rank or on the data, "
    "a hook, logging, or a recompilation."
)


def find(view: Comparison) -> Suspect | None:
    excess = stragglers(view, [Phase.FORWARD], may_rotate=False)
    return accuse(view, excess, "forward", "the forward pass", ADVICE) if excess else None
