"""Describes what a window shows of a loss: its size beside its baseline, and its operator."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

from orch_analysis.causes.registry import CAUSES
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import HOST_PHASES, Ledger, total
from orch_analysis.pooling import pooled
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.spans import Mask
from orch_analysis.wording import capitalised, ms, name_ranks


def evidence_of(ledger: Ledger, cells: Cells) -> list[str]:
    own = CAUSES[cells.cause or ""].evidence(ledger, cells)
    return [*_contrast(ledger, cells), *own, *_waiting(ledger, cells)]


def _contrast(ledger: Ledger, cells: Cells) -> list[str]:
    # Only where all of some parts is lost, or they are held against others, is their time telling.
    is_partial = cells.pattern or (cells.baseline == "ideal" and len(cells.parts) > 1)
    if (
        not cells.excess.any()
        or cells.cause == "cpu_contention"
        or (is_partial and cells.cause != "host_bound")
    ):
        return []
    activity = capitalised(CAUSES[cells.cause or ""].activity)
    time = total(ledger.time, cells.parts)
    taken_ms = float(time[cells.struck].mean())
    on_host = ledger.on_gpu and not cells.is_on_device
    takes = f"{activity} {'leaves the GPU idle for' if on_host else 'takes'} {ms(taken_ms)}"
    if cells.baseline == "steps":
        first, *later = (
            ledger.steps[column] for column in np.flatnonzero(cells.struck.any(axis=0))
        )
        steps = f"step {first}" + f" and {len(later)} more" * bool(later)
        usual_ms = float(np.median(time[cells.culprits]))
        return [f"The work takes {ms(taken_ms)} in {steps}, against {ms(usual_ms)} otherwise."]
    if cells.baseline == "ideal" or cells.struck.all():
        whole = "a profiled step of" if ledger.has_steps else "a window of"
        return [f"{takes}, in {whole} {ms(ledger.step_ms)}."]
    usual_ms = float(time[~cells.struck].mean())
    if cells.baseline == "turns":
        slowest = len(set(time.argmax(axis=0).tolist()))
        return [
            f"{takes} on a step's slow ranks, against {ms(usual_ms)} on the rest. "
            f"In {len(ledger.steps)} steps, {slowest} different ranks were the slowest."
        ]
    each = " a step" * ledger.has_steps
    return [
        f"{takes}{each} on {name_ranks(ledger.ranks[cells.culprits].tolist())}, "
        f"against {ms(usual_ms)} on the others."
    ]


def _waiting(ledger: Ledger, cells: Cells) -> Iterator[str]:
    def wait_ms(side: Mask) -> float:
        waits = ledger.job.waits_ms
        known = [np.nanmean(waits[r]) for r in pooled(ledger.ranks[side].tolist()) if r in waits]
        return float(np.median(known)) if known else np.nan

    if (theirs := wait_ms(~cells.culprits)) > (own := wait_ms(cells.culprits)):
        yield f"The others wait {ms(theirs)} a step for ranks to arrive, against {ms(own)} there."


def operator_of(ledger: Ledger, cells: Cells) -> tuple[str | None, list[str]]:
    """Return the operator or named range that holds most of the loss, and a sentence on it."""
    cause = cells.cause or ""
    if any(cause in digest.holders_ns for digest in ledger.digests):
        name, gap_ms = _largest_gap(ledger, cells, lambda digest: digest.holders_ns.get(cause, {}))
        if cause != "host_bound":
            return name, [f"{name} accounts for more of it than any other call."] if name else []
        if gap_ms < cells.by_part.sum() / 2:
            return None, []
        return name, [f"For {ms(gap_ms)} of that, the host is inside {name} and launches nothing."]
    if cells.is_on_device:
        name, gap_ms = _largest_gap(ledger, cells, lambda digest: digest.launched_ns)
        if name is None or cells.baseline != "peers":
            return None, []
        return name, [f"Kernels launched by {name} take {ms(gap_ms)} more a step."]
    if cells.baseline in ("ideal", "turns") or cells.main_part not in HOST_PHASES:
        return None, []
    # With no healthy rank to subtract, an operator that runs in every step may be the usual work.
    most = len(ledger.steps) if cells.culprits.all() else np.inf
    name, gap_ms = _largest_gap(
        ledger, cells, lambda d: {row.name: row.self_ns for row in d.operators if row.count < most}
    )
    if not 0.5 < gap_ms / cells.excess[cells.culprits].sum(axis=2).mean() < 2:
        return None, []
    return name, [f"{ms(gap_ms)} a step of the excess is inside {name}."]


def _largest_gap(
    ledger: Ledger, cells: Cells, times_ns: Callable[[RankDigest], dict[str, int]]
) -> tuple[str | None, float]:
    """Return the name whose time a step is furthest above the other ranks', and by how much."""

    def per_step(digest: RankDigest) -> Counter[str]:
        count = len(digest.steps.numbers) if digest.steps else 1
        return Counter({name: ns // count for name, ns in times_ns(digest).items()})

    slow, healthy = (
        [per_step(ledger.digests[position]) for position in pooled(np.flatnonzero(side).tolist())]
        for side in (cells.culprits, ~cells.culprits)
    )
    gaps_ns = {
        name: median(own[name] for own in slow) - median([own[name] for own in healthy] or [0])
        for name in slow[0]
    }
    if not gaps_ns or max(gaps_ns.values()) <= 0:
        return None, 0.0
    name = max(gaps_ns, key=gaps_ns.__getitem__)
    return name, gaps_ns[name] / 1e6
