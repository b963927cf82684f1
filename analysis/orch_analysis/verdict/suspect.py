"""What a rule hands back, and the evidence that most rules share."""

from collections import Counter
from statistics import median

import numpy as np
from msgspec import Struct

from orch_analysis.across.wording import capitalised, ms, name_ranks
from orch_analysis.rank.digest import Phase
from orch_analysis.stacks.line import Pick, name_line
from orch_analysis.stacks.model import Line
from orch_analysis.verdict.comparison import Comparison, total
from orch_analysis.verdict.excess import Excess


class Suspect(Struct, kw_only=True):
    """It becomes a finding if a replay shows that its excess costs the job time."""

    cause: str
    excess: Excess
    title: str
    evidence: list[str]
    advice: str
    location: str | None = None
    frees_cores: bool = False
    """Whether its fix leaves no rank waiting for a core."""


def accuse(
    view: Comparison, excess: Excess, cause: str, activity: str, advice: str, *extra: str
) -> Suspect:
    """A suspect whose fault is time in `activity`, such as "the forward pass"."""
    on_device = is_device_time(view, excess)
    line = None if on_device else sampled_line(view, excess)
    evidence = [contrast(view, excess, activity), *waiting(view, excess), *extra]
    evidence += launcher(view, excess) if on_device else describe_line(line)
    return Suspect(
        cause=cause,
        excess=excess,
        title=_title(view, excess, activity),
        evidence=evidence,
        advice=advice,
        location=line.location if line else None,
    )


def who(view: Comparison, excess: Excess) -> str:
    """The culprits, and their node if they are exactly one node's ranks."""
    named = name_ranks(view.ranks(excess.culprits))
    nodes = {view.digests[position].node for position in excess.culprits}
    others = {view.digests[position].node for position in excess.peers}
    if len(nodes) == 1 and len(excess.culprits) > 1 and others and not nodes & (others | {None}):
        return f"{named} (all of node {nodes.pop()})"
    return named


def _title(view: Comparison, excess: Excess, activity: str) -> str:
    if excess.pattern == "alike":
        subject = "Every rank" if len(excess.culprits) > 1 else capitalised(who(view, excess))
        return f"{subject} spends {excess.slow_ms / view.step_ms:.0%} of each step in {activity}."
    if excess.pattern == "rotating":
        return f"Ranks take turns to hold up the job in {activity}."
    when = " in some steps" if excess.pattern == "bursts" else ""
    return f"The job waits for {who(view, excess)}{when}: {activity} is slow there."


def contrast(view: Comparison, excess: Excess, activity: str) -> str:
    takes = f"{capitalised(activity)} takes {ms(excess.slow_ms)}"
    if excess.usual_ms is None:
        return f"{takes} of a {ms(view.step_ms)} step."
    if excess.pattern == "steady":
        return (
            f"{takes} a step on {who(view, excess)}, against {ms(excess.usual_ms)} on the others."
        )
    struck = name_ranks(view.ranks(np.flatnonzero(excess.slow.any(axis=1)).tolist()))
    return (
        f"{takes} in {excess.slow.any(axis=0).sum()} of {len(view.steps)} steps "
        f"(on {struck}), against {ms(excess.usual_ms)} otherwise."
    )


def waiting(view: Comparison, excess: Excess) -> list[str]:
    waits = [
        [np.nanmean(view.job.waits_ms[r]) for r in view.ranks(side) if r in view.job.waits_ms]
        for side in (excess.peers, excess.culprits)
    ]
    if not all(waits):
        return []
    theirs, own = (float(np.median(side)) for side in waits)
    if theirs <= own:
        return []
    return [f"The others wait {ms(theirs)} a step for ranks to arrive, against {ms(own)} there."]


def is_device_time(view: Comparison, excess: Excess) -> bool:
    """Whether the excess is the GPU working longer, as opposed to waiting for the host."""
    device = total(view.device, excess.phases)
    usual_ms = 0.0 if excess.usual_ms is None else device[~excess.slow].mean()
    return bool(
        device[excess.slow].mean() - usual_ms > (excess.slow_ms - (excess.usual_ms or 0)) / 2
    )


def launcher(view: Comparison, excess: Excess) -> list[str]:
    """A sampler would blame the next synchronisation, so name the operator that did the launch."""

    def per_step(position: int) -> Counter[str]:
        digest = view.digests[position]
        count = len(digest.steps.numbers) if digest.steps else 1
        return Counter({name: ns // count for name, ns in digest.launched_ns.items()})

    slow, healthy = (list(map(per_step, side)) for side in (excess.culprits, excess.peers))
    gaps_ns = {
        name: median(own[name] for own in slow) - median([own[name] for own in healthy] or [0])
        for name in slow[0]
    }
    if not gaps_ns or max(gaps_ns.values()) <= 0:
        return ["The time is the GPU's, not the host's."]
    name = max(gaps_ns, key=gaps_ns.__getitem__)
    amount = ms(gaps_ns[name] / 1e6) + (" more" if healthy else "")
    return [f"The time is the GPU's: kernels launched by {name} take {amount} a step."]


def sampled_line(view: Comparison, excess: Excess) -> Line | None:
    culprits, peers = [], []
    for position, digest in enumerate(view.digests):
        slow = excess.slow[position]
        if digest.stacks and slow.any():
            culprits.append(Pick(digest.stacks, view.own_steps(position, np.flatnonzero(slow))))
        if digest.stacks and not slow.all():
            peers.append(Pick(digest.stacks, view.own_steps(position, np.flatnonzero(~slow))))
    if not culprits:
        return None
    phase = max(excess.phases, key=excess.in_phase)
    if phase == Phase.DATA_LOADING:
        # Workers run ahead, so what made a step slow was not sampled during that step.
        whole = [[view.digests[p].stacks for p in side] for side in (excess.culprits, excess.peers)]
        if any(pick.digest.loader_count for pick in culprits):
            culprits, peers = ([Pick(stacks) for stacks in side if stacks] for side in whole)
        return name_line(culprits, peers, loading=True)
    if phase == Phase.GC:
        # Samples blur at the edges of a short pause, so subtract peers where there are any.
        return name_line(culprits, peers, labels=None if peers else [phase.label])
    waits = view.time[:, :, Phase.COMMUNICATION]
    waited_ms = float(waits[excess.slow].mean() - waits[~excess.slow].mean()) if peers else 0
    return name_line(culprits, peers, activity_name=phase.label, waited_ms=waited_ms) or (
        name_line(culprits, peers) if peers else None
    )


def describe_line(line: Line | None) -> list[str]:
    if line is None:
        return []
    where = " in the loader's workers" if line.role == "loader" else ""
    inside = f", inside {line.leaf}" if line.leaf != line.location else ""
    return [
        f"Stack samples{where} put {line.share:.0%} of the excess at {line.location}{inside} "
        f"({line.samples} samples)."
    ]
