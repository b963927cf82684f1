"""A rank is ready to run, and something else has its core."""

import numpy as np

from orch_analysis.across.wording import capitalised, ms
from orch_analysis.records import BusyProcess
from orch_analysis.spans import Floats
from orch_analysis.verdict.comparison import WORK, Comparison, total
from orch_analysis.verdict.excess import MIN_HOST_MS, Excess, on_ranks
from orch_analysis.verdict.suspect import Suspect, waiting, who

MIN_STEP_SHARE = 0.12
# A stretch is the time spent waiting for a core over the time spent running.
MIN_STRETCH = 0.4
MIN_STRETCH_RATIO = 1.7
MIN_RIVAL_CORES = 0.25
ADVICE = (
    "Stop or move the competing process, or give the ranks cores of their own. "
    "Check CPU affinity and the container's CPU limit too."
)


def find(view: Comparison) -> Suspect | None:
    """Ranks that outnumber the cores delay each other. That alone is no finding against any."""
    if np.isnan(view.core_wait).any():
        return None
    stretch = np.median(view.core_wait / np.maximum(view.cpu, 1e-3), axis=1)
    own = np.array([_own_stretch(view, position) for position in view.everyone])
    calm = np.sort(stretch)[(len(stretch) - 1) // 2]
    usual = np.maximum(own, calm)
    culprits = _starved(view, stretch, usual, MIN_STRETCH_RATIO * calm)
    # With no rival in sight, as under a CPU limit, it must be plainer.
    if culprits and (
        _rivals(view, culprits) or (stretch - usual)[culprits].min() >= 1.5 * MIN_STRETCH
    ):
        return _accuse(view, culprits, 1 - np.minimum(calm / np.maximum(stretch, 1e-9), 1))
    culprits = _starved(view, stretch, own, 0)
    if len(culprits) == len(stretch) and _is_hogged(view):
        return _accuse(view, culprits, 1 - own / stretch)
    return None


def _starved(view: Comparison, stretch: Floats, usual: Floats, least: float) -> list[int]:
    lost_ms = np.median((view.time - view.net).sum(axis=2), axis=1)
    matters = lost_ms >= max(MIN_STEP_SHARE * view.step_ms, MIN_HOST_MS)
    return np.flatnonzero(matters & (stretch >= np.maximum(usual + MIN_STRETCH, least))).tolist()


def _accuse(view: Comparison, culprits: list[int], avoidable: Floats) -> Suspect:
    """`avoidable` is the share of each rank's wait that it would not have without the rival."""
    slow = on_ranks(view, culprits)
    peers = np.flatnonzero(~slow[:, 0]).tolist()
    excess = Excess(
        pattern="steady" if peers else "alike",
        phases=WORK,
        culprits=culprits,
        peers=peers,
        slow=slow,
        ms=(view.time - view.net) * (slow * avoidable[:, None])[:, :, None],
        slow_ms=float(total(view.time, WORK)[slow].mean()),
        usual_ms=None,
    )
    others = f", against {ms(view.core_wait[~slow].mean())} on the others" if peers else ""
    evidence = [
        f"The training thread waits {ms(view.core_wait[slow].mean())} a step for a core{others}.",
        *waiting(view, excess),
        *(
            f"{rival.name} (pid {rival.pid}) uses {rival.cpu_cores:.1f} cores on the node."
            for rival in _rivals(view, culprits)[:3]
        ),
    ]
    title = f"{capitalised(who(view, excess))} cannot get enough CPU."
    return Suspect(
        cause="cpu_contention",
        excess=excess,
        title=title,
        evidence=evidence,
        advice=ADVICE,
        frees_cores=not any(_own_stretch(view, position) for position in view.everyone),
    )


def _own_stretch(view: Comparison, position: int) -> float:
    """The most that the job's own ranks can make this one wait, by sharing its core."""
    name = view.digests[position].node
    node = view.job.nodes.get(name or "")
    if node is None or not node.cpu_count:
        return 0.0 if view.job.ranks_on[name] <= 2 else 1.0
    unseen = (view.job.world_size or 0) - len(view.job.digests) if len(view.job.nodes) == 1 else 0
    return float(-(-(view.job.ranks_on[name] + max(unseen, 0)) // node.cpu_count) - 1)


def _rivals(view: Comparison, culprits: list[int]) -> list[BusyProcess]:
    names = sorted({view.digests[position].node or "" for position in culprits})
    busiest = [p for name in names if name in view.job.nodes for p in view.job.nodes[name].busiest]
    found = [p for p in busiest if p.owner == "other" and p.cpu_cores >= MIN_RIVAL_CORES]
    return sorted(found, key=lambda process: -process.cpu_cores)


def _is_hogged(view: Comparison) -> bool:
    """Whether a few processes hold a third of the cores. A general load has no one to stop."""
    cores = sum(node.cpu_count or 0 for node in view.job.nodes.values())
    # Ranks that were not profiled look like strangers.
    rivals = _rivals(view, view.everyone) if view.job.is_whole else []
    return bool(rivals) and sum(rival.cpu_cores for rival in rivals) >= cores / 3
