"""The job's own code, outside the loader, the model and the optimizer, takes the time."""

import numpy as np

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import Comparison, only, share_out
from orch_analysis.verdict.excess import alike, stragglers, usual_mean
from orch_analysis.verdict.suspect import Suspect, accuse

ACTIVITY = "code outside the model"
ADVICE = (
    "Take logging, metrics and saving off the training thread, or run them less often. "
    "Ranks wait for the slowest in every step."
)
# Past both of these on every rank, the loop itself is the bottleneck.
MIN_ALIKE_SHARE = 0.25
MIN_ALIKE_MS = 8.0


def find_stragglers(view: Comparison) -> Suspect | None:
    excess = stragglers(view, [Phase.PYTHON])
    return accuse(view, excess, "python", ACTIVITY, ADVICE) if excess else None


def find_alike(view: Comparison) -> Suspect | None:
    """Counts only the interpreter's time: operators outside a module may well be the model."""
    busy = np.maximum(view.in_operators, view.device[:, :, Phase.PYTHON])
    interpreting = (view.net[:, :, Phase.PYTHON] - busy).clip(min=0)
    least_ms = max(MIN_ALIKE_SHARE * view.step_ms, MIN_ALIKE_MS)
    if np.quantile(usual_mean(interpreting), 0.1) < least_ms:
        return None
    excess = alike(view, Phase.PYTHON, share_out(interpreting, only(view.time, [Phase.PYTHON])))
    return accuse(view, excess, "python", ACTIVITY, ADVICE)
