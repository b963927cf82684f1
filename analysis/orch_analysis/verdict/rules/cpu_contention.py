"""A rank is ready to run, and something else has its core."""

import numpy as np

from orch_analysis.across.wording import capitalised, ms
from orch_analysis.records import BusyProcess
from orch_analysis.verdict.comparison import WORK, Comparison, total
from orch_analysis.verdict.excess import MIN_HOST_MS, Excess, on_ranks
from orch_analysis.verdict.suspect import Suspect, waiting, who

MIN_STEP_SHARE = 0.12
# Time spent waiting for a core, over time spent running.
MIN_STRETCH = 0.4
MIN_RIVAL_CORES = 0.3
ADVICE = (
    "Stop or move the competing process, or give the ranks cores of their own. "
    "Check CPU affinity and the container's CPU limit too."
)


def find(view: Comparison) -> Suspect | None:
    """Ranks that outnumber the cores delay each other. That alone is no finding against any."""
    if np.isnan(view.core_wait).any():
        return None
    lost = view.time - view.net
    lost_ms = np.median(lost.sum(axis=2), axis=1)
    stretch = np.median(view.core_wait / np.maximum(view.cpu, 1e-3), axis=1)
    beyond_own = stretch - np.array([_own_stretch(view, position) for position in view.everyone])
    starved = (beyond_own >= MIN_STRETCH) & (
        lost_ms >= max(MIN_STEP_SHARE * view.step_ms, MIN_HOST_MS)
    )
    if not starved.any():
        return None
    starved |= (stretch >= 0.6 * stretch[starved].max()) & (beyond_own > 0)
    culprits, peers = np.flatnonzero(starved).tolist(), np.flatnonzero(~starved).tolist()
    rivals = _rivals(view, culprits)
    stands_out = bool(peers) and stretch[culprits].min() > 2 * np.median(stretch[peers])
    if sum(rival.cpu_cores for rival in rivals) < MIN_RIVAL_CORES and not stands_out:
        return None

    slow = on_ranks(view, culprits)
    share = np.where(starved, beyond_own / np.maximum(stretch, 1e-9), 0)
    excess = Excess(
        pattern="steady" if peers else "alike",
        phases=WORK,
        culprits=culprits,
        peers=peers,
        slow=slow,
        ms=lost * share[:, None, None],
        slow_ms=float(total(view.time, WORK)[slow].mean()),
        usual_ms=None,
    )
    others = f", against {ms(view.core_wait[~slow].mean())} on the others" if peers else ""
    evidence = [
        f"The training thread waits {ms(view.core_wait[slow].mean())} a step for a core{others}.",
        *waiting(view, excess),
        *(f"{p.name} (pid {p.pid}) uses {p.cpu_cores:.1f} cores on the node." for p in rivals[:3]),
    ]
    title = f"{capitalised(who(view, excess))} cannot get enough CPU."
    return Suspect(
        cause="cpu_contention", excess=excess, title=title, evidence=evidence, advice=ADVICE
    )


def _own_stretch(view: Comparison, position: int) -> float:
    """The most that the job's own ranks can make this one wait, by sharing its core."""
    name = view.digests[position].node
    node = view.job.nodes.get(name or "")
    if node is None or not node.cpu_count:
        return float(view.job.ranks_on[name] - 1)
    unseen = (view.job.world_size or 0) - len(view.job.digests) if len(view.job.nodes) == 1 else 0
    return float(-(-(view.job.ranks_on[name] + max(unseen, 0)) // node.cpu_count) - 1)


def _rivals(view: Comparison, culprits: list[int]) -> list[BusyProcess]:
    names = sorted({view.digests[position].node or "" for position in culprits})
    nodes = [view.job.nodes[name] for name in names if name in view.job.nodes]
    found = [p for node in nodes for p in node.busiest if p.owner == "other" and p.cpu_cores >= 0.1]
    return sorted(found, key=lambda process: -process.cpu_cores)
