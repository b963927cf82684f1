"""Python's garbage collector stops a rank, and with it all the others."""

import numpy as np

from orch_analysis.across.wording import ms
from orch_analysis.rank.digest import Phase, RankDigest
from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import WORK, Comparison, only
from orch_analysis.verdict.excess import (
    FEW_STEPS,
    MIN_HOST_MS,
    Excess,
    alike,
    on_ranks,
    stragglers,
    usual_mean,
)
from orch_analysis.verdict.suspect import Suspect, accuse

MIN_STEP_SHARE = 0.04
# Code that spends this share of its time collecting is slow because it makes garbage.
CHURN_SHARE = 0.25
ADVICE = (
    "Call `gc.freeze()` after start-up and make fewer short-lived objects, or call `gc.disable()` "
    "and collect on all ranks in the same step, every few hundred steps."
)


def find(view: Comparison) -> Suspect | None:
    paused = view.time[:, :, Phase.GC]
    means = paused.mean(axis=1)
    least_ms = max(MIN_STEP_SHARE * view.step_ms, MIN_HOST_MS / 2)
    # In a large job, one long pause on a different rank in each step is enough.
    if paused.max(axis=0).mean() < least_ms:
        return None
    recurs = np.array(list(map(_recurs, view.digests, paused, [least_ms] * len(paused))))
    struck = (paused.max(axis=1) >= least_ms) & (means >= means.max() / 4)
    is_constant = (paused.max(axis=0) >= least_ms).sum() >= max(FEW_STEPS, len(view.steps) / 2)
    if is_constant and struck.sum() > 2 and not recurs[struck].any():
        culprits = view.everyone
    elif not (culprits := np.flatnonzero(struck & recurs).tolist()):
        return None

    excess = alike(view, Phase.GC)
    if len(culprits) < len(paused):
        excess = Excess(
            pattern="steady",
            phases=[Phase.GC],
            culprits=culprits,
            peers=sorted(set(view.everyone) - set(culprits)),
            slow=(slow := on_ranks(view, culprits)),
            ms=only(view.time, [Phase.GC]) * slow[:, :, None],
            slow_ms=float(paused[slow].mean()),
            usual_ms=float(paused[~slow].mean()),
        )
    longest = f"The longest pause in one step was {ms(paused[culprits].max())}."
    suspect = accuse(view, excess, "gc", "garbage collection", ADVICE, longest)
    _add_churn(view, suspect)
    return suspect


def _recurs(digest: RankDigest, paused_ms: Floats, least_ms: float) -> bool:
    """A healthy job has a rare full collection too. It counts if the rank's history has more."""
    if usual_mean(paused_ms[None])[0] >= least_ms * 0.75:
        return True
    agent = digest.agent
    if agent is None or len(agent.boundaries) < 2:
        return False
    start_ns, end_ns = agent.boundaries[0].time_ns, agent.boundaries[-1].time_ns
    pauses_ms = sorted(p.duration_ns / 1e6 for p in agent.gc_pauses)
    long_ms = [pause_ms for pause_ms in pauses_ms if pause_ms >= paused_ms.max() / 3]
    return len(long_ms) > 2 and sum(long_ms[:-1]) >= MIN_STEP_SHARE * (end_ns - start_ns) / 1e6


def _add_churn(view: Comparison, suspect: Suspect) -> None:
    """Making the garbage is the same fault as collecting it, so it is no second finding."""
    excess = suspect.excess
    for phase in WORK[:-1]:
        making = stragglers(view, [phase])
        if not making or making.culprits != excess.culprits:
            continue
        if excess.ms.sum() >= CHURN_SHARE * making.ms.sum() and _collects_often(view, excess):
            excess.ms += making.ms
            extra_ms = making.ms.sum(axis=2)[excess.slow].mean()
            suspect.evidence.append(f"The code that makes the garbage takes {ms(extra_ms)} more.")


def _collects_often(view: Comparison, excess: Excess) -> bool:
    """Allocation sets off many young collections; a call to `gc.collect()` sets off none."""
    return view.digests[excess.culprits[0]].young_collections > len(view.steps)
