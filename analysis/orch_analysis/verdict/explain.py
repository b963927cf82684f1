"""Puts a named loss into words: its title, its line or operator, and the evidence."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from statistics import median

import numpy as np

from orch_analysis.pooling import pooled
from orch_analysis.reduce.digest import Part, RankDigest
from orch_analysis.schema.findings import Finding
from orch_analysis.spans import Mask
from orch_analysis.stacks.code import framework_of
from orch_analysis.stacks.line import Line, Pick, name_line
from orch_analysis.verdict.causes.registry import CAUSES
from orch_analysis.verdict.ledger import HOST_PHASES, Ledger, total
from orch_analysis.verdict.loss import Loss, is_intermittent, is_on_device, main_part, struck_steps
from orch_analysis.wording import capitalised, ms, name_ranks


def explain(ledger: Ledger, loss: Loss, share: float) -> Finding:
    """Return the finding without its prices. `share` is its cost as a share of a step."""
    cause = CAUSES[loss.cause or ""]
    resource = cause.resource(loss)
    line = _line(ledger, loss) if resource == "host" and cause.has_line else None
    operator, held = _operator(ledger, loss)
    since_step, every_steps = _timing(ledger, loss)
    stacks = ledger.digests[int(loss.culprits.argmax())].stacks
    evidence = [*_contrast(ledger, loss), *cause.evidence(ledger, loss), *_waiting(ledger, loss)]
    remedy = cause.advice_for(framework_of(stacks.frames) if stacks else None)
    if cause.name == "host_bound" and operator:
        remedy = f"Speed up what runs in {operator}, or take it off the training thread."
    return Finding(
        cause=cause.name,
        cost_ms=None,
        ranks=ledger.ranks[loss.culprits].tolist(),
        location=line.location if line else None,
        title=_title(ledger, loss, share),
        evidence=[*evidence, *loss.evidence, *held, *_describe(line)],
        advice=remedy,
        resource=resource,
        operator=operator,
        confidence="high" if loss.is_proven and len(ledger.steps) > 1 else "low",
        since_step=since_step,
        every_steps=every_steps,
    )


def _who(ledger: Ledger, loss: Loss) -> str:
    """Name the culprits, and their node if they are exactly one node's ranks."""
    culprits = loss.culprits
    if culprits.all() and len(culprits) > 1:
        return "every rank"
    named = name_ranks(ledger.ranks[culprits].tolist())
    nodes = np.array([digest.node or "" for digest in ledger.digests])
    node = nodes[culprits][0]
    is_one_node = node and culprits.sum() > 1 and ((nodes == node) == culprits).all()
    return f"{named} (all of node {node})" if is_one_node else named


def _title(ledger: Ledger, loss: Loss, share: float) -> str:
    cause, who = CAUSES[loss.cause or ""], _who(ledger, loss)
    if loss.pattern == "turns":
        return f"Ranks take turns to hold up the job in {cause.activity}: no one rank is at fault."
    if loss.pattern == "stall":
        lost_ms, count = loss.excess.sum(axis=2).max(axis=0).sum(), loss.struck.any(axis=0).sum()
        steps = f"{count} steps" if count > 1 else "one step"
        return f"{capitalised(who)} stalled for {ms(lost_ms)} in {steps}, in {cause.activity}."
    if cause.title:
        title = cause.title.format(who=who, share=f"{share:.0%}")
    elif loss.pattern == "all":
        title = f"{capitalised(who)}: {share:.0%} of each step is lost to {cause.activity}."
    else:
        when = " in some steps" if is_intermittent(loss) else ""
        title = f"The job waits for {who}{when}: {cause.activity} is slow there."
    return title if ledger.has_steps else title.replace("each step", "the time")


def _contrast(ledger: Ledger, loss: Loss) -> list[str]:
    if not loss.excess.any() or loss.cause in ("precision", "cpu_contention"):
        return []
    activity = capitalised(CAUSES[loss.cause or ""].activity)
    time = total(ledger.time, loss.parts)
    taken_ms = float(time[loss.struck].mean())
    on_host = ledger.on_gpu and not is_on_device(loss)
    takes = f"{activity} {'leaves the GPU idle for' if on_host else 'takes'} {ms(taken_ms)}"
    if loss.pattern == "stall":
        first, *later = (ledger.steps[column] for column in np.flatnonzero(loss.struck.any(axis=0)))
        steps = f"step {first}" + f" and {len(later)} more" * bool(later)
        usual_ms = float(np.median(time[loss.culprits]))
        return [f"The work takes {ms(taken_ms)} in {steps}, against {ms(usual_ms)} otherwise."]
    if loss.pattern == "all" or loss.struck.all():
        whole = "a profiled step of" if ledger.has_steps else "a window of"
        return [f"{takes}, in {whole} {ms(ledger.step_ms)}."]
    usual_ms = float(time[~loss.struck].mean())
    if loss.pattern == "turns":
        slowest = len(set(time.argmax(axis=0).tolist()))
        return [
            f"{takes} on a step's slow ranks, against {ms(usual_ms)} on the rest. "
            f"In {len(ledger.steps)} steps, {slowest} different ranks were the slowest."
        ]
    each = " a step" * ledger.has_steps
    return [f"{takes}{each} on {_who(ledger, loss)}, against {ms(usual_ms)} on the others."]


def _waiting(ledger: Ledger, loss: Loss) -> Iterator[str]:
    def wait_ms(side: Mask) -> float:
        waits = ledger.job.waits_ms
        known = [np.nanmean(waits[r]) for r in pooled(ledger.ranks[side].tolist()) if r in waits]
        return float(np.median(known)) if known else np.nan

    if (theirs := wait_ms(~loss.culprits)) > (own := wait_ms(loss.culprits)):
        yield f"The others wait {ms(theirs)} a step for ranks to arrive, against {ms(own)} there."


def _timing(ledger: Ledger, loss: Loss) -> tuple[int | None, int | None]:
    """Return the step at which the loss began, if within the window, and its period."""
    columns = struck_steps(loss)
    if loss.pattern == "turns" or len(columns) == len(ledger.steps):
        return None, None
    steps = [ledger.steps[column] for column in columns]
    gaps = set(np.diff(steps).tolist())
    if len(gaps) == 1 and (period := gaps.pop()) > 1:
        return None, period if len(steps) > 2 or loss.pattern == "stall" else None
    lasts = len(columns) > 2 and columns == list(range(columns[0], len(ledger.steps)))
    return (steps[0] if (lasts and columns[0] > 1) or loss.pattern == "stall" else None), None


def _operator(ledger: Ledger, loss: Loss) -> tuple[str | None, list[str]]:
    """Return the operator or named range that holds most of the loss, and a sentence on it."""
    cause = loss.cause or ""
    if any(cause in digest.holders_ns for digest in ledger.digests):
        name, gap_ms = _largest_gap(ledger, loss, lambda digest: digest.holders_ns.get(cause, {}))
        if cause != "host_bound":
            return name, [f"{name} accounts for more of it than any other call."] if name else []
        if gap_ms < loss.by_part.sum() / 2:
            return None, []
        return name, [f"For {ms(gap_ms)} of that, the host is inside {name} and launches nothing."]
    if is_on_device(loss):
        name, gap_ms = _largest_gap(ledger, loss, lambda digest: digest.launched_ns)
        if name is None or loss.pattern != "ranks":
            return None, []
        return name, [f"Kernels launched by {name} take {ms(gap_ms)} more a step."]
    if loss.pattern in ("all", "turns") or main_part(loss) not in HOST_PHASES:
        return None, []
    # With no healthy rank to subtract, an operator that runs in every step may be the usual work.
    most = len(ledger.steps) if loss.culprits.all() else np.inf
    name, gap_ms = _largest_gap(
        ledger, loss, lambda d: {row.name: row.self_ns for row in d.operators if row.count < most}
    )
    if not 0.5 < gap_ms / loss.excess[loss.culprits].sum(axis=2).mean() < 2:
        return None, []
    return name, [f"{ms(gap_ms)} a step of the excess is inside {name}."]


def _largest_gap(
    ledger: Ledger, loss: Loss, times_ns: Callable[[RankDigest], dict[str, int]]
) -> tuple[str | None, float]:
    """Return the name whose time a step is furthest above the other ranks', and by how much."""

    def per_step(digest: RankDigest) -> Counter[str]:
        count = len(digest.steps.numbers) if digest.steps else 1
        return Counter({name: ns // count for name, ns in times_ns(digest).items()})

    slow, healthy = (
        [per_step(ledger.digests[position]) for position in pooled(np.flatnonzero(side).tolist())]
        for side in (loss.culprits, ~loss.culprits)
    )
    gaps_ns = {
        name: median(own[name] for own in slow) - median([own[name] for own in healthy] or [0])
        for name in slow[0]
    }
    if not gaps_ns or max(gaps_ns.values()) <= 0:
        return None, 0.0
    name = max(gaps_ns, key=gaps_ns.__getitem__)
    return name, gaps_ns[name] / 1e6


def _line(ledger: Ledger, loss: Loss) -> Line | None:
    struck, part = loss.struck.copy(), main_part(loss)
    if is_intermittent(loss):
        struck &= np.isin(np.arange(len(ledger.steps)), struck_steps(loss))
    culprits: list[Pick] = []
    peers: list[Pick] = []
    sides = (pooled(np.flatnonzero(side).tolist()) for side in (loss.culprits, ~loss.culprits))
    for position in sorted(chain(*sides)):
        stacks = ledger.digests[position].stacks
        # Loader workers run ahead, so what made a step slow was not sampled during that step.
        by_workers = part == Part.DATA_LOADING and stacks and stacks.loader_count
        whole = by_workers or ledger.sampling_error_ms
        own = np.full(len(ledger.steps), loss.culprits[position]) if whole else struck[position]
        for picks, columns in (culprits, own), (peers, ~own):
            if stacks and columns.any():
                steps = (
                    None
                    if whole or columns.all()
                    else ledger.own_steps(position, np.flatnonzero(columns))
                )
                picks.append(Pick(stacks, steps))
    if not culprits:
        return None
    lost_ms = float(loss.excess[:, :, part][struck].mean())
    if loss.cause == "data_loading":
        # Where workers load, the training thread's time is only a wait for them.
        has_workers = any(pick.digest.loader_count for pick in culprits)
        return name_line(culprits, peers, loading=True, lost_ms=0 if has_workers else lost_ms)
    if part == Part.GC:
        # Samples blur at the edges of a short pause, so subtract peers where there are any.
        return name_line(culprits, peers, labels=None if peers else ["gc"])
    waits = ledger.time[:, :, Part.COMMUNICATION]
    waited_ms = float(waits[struck].mean() - waits[~struck].mean()) if not struck.all() else 0
    activity = part.name.lower()
    # The line that calls backward holds all of that pass's samples, and its waits too.
    lost_ms *= part != Part.BACKWARD
    return name_line(
        culprits, peers, activity_name=activity, waited_ms=waited_ms, lost_ms=lost_ms
    ) or (name_line(culprits, peers) if peers and not ledger.on_gpu else None)


def _describe(line: Line | None) -> list[str]:
    if line is None:
        return []
    where = " in the loader's workers" if line.role == "loader" else ""
    inside = f", inside {line.leaf}" if not line.location.endswith(line.leaf) else ""
    return [
        f"Stack samples{where} put {line.share:.0%} of the excess at {line.location}{inside} "
        f"({line.samples} samples)."
    ]
