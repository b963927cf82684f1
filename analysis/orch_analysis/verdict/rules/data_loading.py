"""Training waits for its next batch, on some ranks or on all."""

import numpy as np

from orch_analysis.rank.digest import Phase
from orch_analysis.verdict.comparison import Comparison
from orch_analysis.verdict.excess import MIN_HOST_MS, Excess, alike, stragglers, usual_mean
from orch_analysis.verdict.rules.loader_capacity import busy_share
from orch_analysis.verdict.suspect import Suspect, accuse

# Any loader takes some time. Past this share of a step, a job is input-bound.
INPUT_BOUND_SHARE = 0.13
SATURATED_SHARE = 0.9


def find_stragglers(view: Comparison) -> Suspect | None:
    excess = stragglers(view, [Phase.DATA_LOADING])
    if excess is None:
        return None
    # Workers that cannot keep up deliver in bursts, and each rank's fall in different steps.
    means = usual_mean(view.time[:, :, Phase.DATA_LOADING])
    if _is_input_bound(view) and means.max() < 2 * means.min():
        return None
    if _peers_loaders_are_saturated(view, excess):
        return None
    return _accuse(view, excess, "Compare their storage and their samples with the others'. ")


def find_alike(view: Comparison) -> Suspect | None:
    return _accuse(view, alike(view, Phase.DATA_LOADING)) if _is_input_bound(view) else None


def _is_input_bound(view: Comparison) -> bool:
    stalls_ms = usual_mean(view.net[:, :, Phase.DATA_LOADING])
    # Samplers stretch the rest of a step on a crowded node, and a stall not at all.
    step_ms = np.median(np.append(view.history_ms[-4:], view.step_ms)).clip(max=view.step_ms)
    least_ms = max(INPUT_BOUND_SHARE * step_ms, 0 if view.on_gpu else 2 * MIN_HOST_MS)
    return bool(np.median(stalls_ms) >= least_ms and np.quantile(stalls_ms, 0.1) >= least_ms / 2)


def _peers_loaders_are_saturated(view: Comparison, excess: Excess) -> bool:
    """With every loader at its limit, the rank whose queue ran dry first does all the stalling."""
    shares = [busy_share(view.digests[position]) for position in excess.peers]
    return bool(np.median(shares or [0]) >= SATURATED_SHARE)


def _accuse(view: Comparison, excess: Excess, first_advice: str = "") -> Suspect:
    names = [row.name for position in excess.culprits for row in view.digests[position].operators]
    if any("SingleProcessDataLoaderIter" in name for name in names):
        advice = "The loader runs on the training thread: give it workers with `num_workers`."
    else:
        advice = "Raise the loader's `num_workers`, or do less for each sample."
    return accuse(view, excess, "data_loading", "data loading", first_advice + advice)
