"""A loader's workers set the job's pace, though tracing slows the steps enough to hide it."""

import numpy as np

from orch_analysis.across.wording import ms
from orch_analysis.rank.digest import Phase, RankDigest
from orch_analysis.stacks.code import loader_is_idle
from orch_analysis.stacks.digest import weights_of
from orch_analysis.summary import Finding
from orch_analysis.verdict.comparison import Comparison, only
from orch_analysis.verdict.excess import against, alike, on_ranks
from orch_analysis.verdict.prediction import Predictor
from orch_analysis.verdict.replay import Replay
from orch_analysis.verdict.suspect import describe_line, sampled_line, who

MIN_BUSY_SHARE = 0.5
# Of an unprofiled step: the time that the workers need for its batches, and the gain from a fix.
MIN_PACE_SHARE = 0.85
MIN_GAIN_SHARE = 0.1
ADVICE = "Raise the loader's `num_workers`, or do less for each sample."


def find(view: Comparison) -> list[Finding]:
    busy = np.array(list(map(busy_share, view.digests)))
    if busy.max() < MIN_BUSY_SHARE or not (replay := Replay(view)).is_exact:
        return []
    stalls = only(view.time, [Phase.DATA_LOADING])
    predictor = Predictor(view, replay, stalls)
    now_ms, needed_ms = predictor.unprofiled_ms, busy * view.step_ms
    fixed_ms = predictor.bounded_ms(predictor.calm_ms(stalls), stalls)
    if needed_ms.max() < MIN_PACE_SHARE * now_ms or fixed_ms > (1 - MIN_GAIN_SHARE) * now_ms:
        return []
    # How far the ranks would crowd each other at the new pace is unknown, so take the middle.
    fixed_ms = (fixed_ms + predictor.bounded_ms(predictor.replayed_ms(stalls), stalls)) / 2
    culprits = np.flatnonzero(busy >= 0.7 * busy.max()).tolist()
    excess = alike(view, Phase.DATA_LOADING)
    if culprits != view.everyone:
        excess = against(view, [Phase.DATA_LOADING], on_ranks(view, culprits))
    if view.may_be_victims(excess.slow, now_ms - fixed_ms):
        return []
    line = sampled_line(view, excess)
    evidence = (
        f"The workers need {ms(needed_ms.max())} for one step's batches, "
        f"and a step took {ms(now_ms)} before the capture."
    )
    return [
        Finding(
            cause="data_loading",
            cost_ms=round(now_ms - fixed_ms, 2),
            ranks=view.ranks(culprits),
            location=line.location if line else None,
            predicted_step_ms=round(fixed_ms, 2),
            title=f"The loader's workers on {who(view, excess)} set the job's pace.",
            evidence=[evidence, *describe_line(line)],
            advice=ADVICE,
        )
    ]


def busy_share(digest: RankDigest) -> float:
    if digest.stacks is None or not digest.stacks.loader_count or not digest.history_ms:
        return 0.0
    weights = weights_of(digest.stacks, "loader")
    idle_ns = sum(time_ns for stack, time_ns in weights.items() if loader_is_idle(stack))
    # Samples of the interpreter lock's holder alone never show a worker idle.
    timed = bool(digest.stacks.steps)
    return 1 - idle_ns / weights.total() if timed and weights else 0.0
