"""Ranks are given unequal work, as by sequences of uneven length: both passes grow together."""

from orch_analysis.across.wording import ms
from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import PASSES, Comparison
from orch_analysis.verdict.excess import Excess, stragglers
from orch_analysis.verdict.suspect import Suspect, accuse, who

# Each pass must hold at least this share of the excess.
MIN_PASS_SHARE = 0.18
ADVICE = (
    "Balance batches by cost, not by count: bucket or pack sequences by length, "
    "so that every rank gets about the same number of tokens in each step."
)


def find(view: Comparison) -> Suspect | None:
    excess = stragglers(view, PASSES)
    if excess is None:
        return None
    gaps_ms = _gaps_ms(view.net, excess)
    if min(gaps_ms) < MIN_PASS_SHARE * sum(gaps_ms) and excess.pattern != "rotating":
        return None
    forward_ms, backward_ms = (max(gap_ms, 0) for gap_ms in _gaps_ms(view.time, excess))
    split = f"Forward takes {ms(forward_ms)} longer there, and backward {ms(backward_ms)}."
    suspect = accuse(view, excess, "work_imbalance", "the model", ADVICE, split)
    if excess.pattern == "rotating":
        suspect.title = "Work is uneven: a different rank has the most in each step."
    else:
        suspect.title = f"The job waits for {who(view, excess)}: both passes take longer there."
    return suspect


def _gaps_ms(table: Floats, excess: Excess) -> list[float]:
    """Quicker steps count too. Otherwise a pass that only jitters would seem to have grown."""
    gaps = table[excess.slow].mean(axis=0) - table[~excess.slow].mean(axis=0)
    return [float(gaps[phase]) for phase in PASSES]
