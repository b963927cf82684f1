"""Some ranks' optimizer step is slow."""

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import Comparison
from orch_analysis.verdict.excess import stragglers
from orch_analysis.verdict.suspect import Suspect, accuse

ADVICE = (
    "Check that the slow ranks hold no more optimizer state than the others, and run the same "
    "implementation (fused or foreach) with no extra hook."
)


def find(view: Comparison) -> Suspect | None:
    excess = stragglers(view, [Phase.OPTIMIZER])
    return accuse(view, excess, "optimizer", "the optimizer step", ADVICE) if excess else None
