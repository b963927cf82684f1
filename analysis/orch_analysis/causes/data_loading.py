"""The job waits for its next batch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orch_analysis.causes.base import Cause, everywhere
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger, only, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import Part, RankDigest
from orch_analysis.window.significance import capped
from orch_analysis.wording import ms


def _loading(ledger: Ledger) -> Cells | None:
    """Find time lost to loaders. Busy workers set the pace even if tracing hides the wait."""
    excess = only(ledger.time, [Part.DATA_LOADING])
    stalls_ms = capped(total(ledger.net, [Part.DATA_LOADING])).mean(axis=1)
    # On a GPU, tracing can hide most of a wait.
    least_share = limits.FLOOR if ledger.on_gpu else limits.LARGE / 2
    least_ms = max(least_share * ledger.step_ms, 4 * ledger.sampling_error_ms)
    busy = ledger.loader_ms / ledger.step_ms
    if stalls_ms.max() < least_ms and busy.max() < 0.5:
        return None
    removed = only(ledger.own, [Part.DATA_LOADING])
    cells = everywhere(ledger, [Part.DATA_LOADING], excess, removed)
    # Of ranks whose workers are equally busy, the first to run dry does all the stalling.
    if busy.max() >= 0.5:
        cells.struck &= (busy >= 0.7 * busy.max())[:, None]
    elif np.median(stalls_ms) < stalls_ms.max() / 3:
        cells.struck &= (stalls_ms >= stalls_ms.max() / 3)[:, None]
    cells.floor = limits.FLOOR if ledger.has_saturated_loader.any() else limits.LARGE
    return cells


def _with_saturated(ledger: Ledger, cells: Cells) -> Cells:
    """Add every rank whose loader is at its limit: the first to run dry does all the stalling."""
    saturated = ledger.has_saturated_loader
    if not (saturated & ~cells.culprits).any():
        return cells
    struck = cells.struck | saturated[:, None]
    return replace(cells, struck=struck, baseline="ideal" if struck.all() else cells.baseline)


def _too_few_cores(ledger: Ledger, digest: RankDigest) -> tuple[str, float] | None:
    """Return the setting that leaves a rank fewer cores than its workers and its node have."""
    node, workers = (
        ledger.job.nodes.get(digest.node or ""),
        digest.stacks and digest.stacks.loader_count,
    )
    for name in "CPU affinity", "CPU quota":
        cores = float(digest.setup.get(name, "none").replace("none", "inf"))
        if workers and cores <= workers and node and cores < (node.cpu_count or 0):
            return name, cores
    return None


def _loader(ledger: Ledger, cells: Cells) -> Iterator[str]:
    culprit = ledger.digests[int(cells.culprits.argmax())]
    if any("SingleProcessDataLoaderIter" in row.name for row in culprit.operators):
        yield "The loader has no workers: it runs on the training thread."
    elif needed_ms := ledger.loader_ms[cells.culprits].max():
        yield f"The loader's workers need {ms(needed_ms)} for one step's batches."
    if limit := _too_few_cores(ledger, culprit):
        yield f"Its {limit[0]} gives the rank and all its workers {limit[1]:g} of the node's cores."


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    digest = ledger.job.digests.get(loss.ranks[0]) if ledger and loss.ranks else None
    if ledger and digest and (limit := _too_few_cores(ledger, digest)):
        where = {
            "CPU affinity": "look for `sched_setaffinity`, `taskset` or `KMP_AFFINITY`",
            "CPU quota": "that is the container's CPU limit",
        }
        return f"More workers cannot help. Widen the {limit[0]}: {where[limit[0]]}."
    if loss.cells is None and loss.pattern == "recurring":
        return (
            "If these steps begin epochs, set `persistent_workers=True`. Otherwise raise "
            "{workers}, or fetch that data ahead."
        )
    return None


DATA_LOADING = Cause(
    name="data_loading",
    activity="data loading",
    advice="Raise {workers}, or do less for each sample.",
    advice_from=_advice,
    finders=[_loading],
    is_measurable=lambda _: True,
    refined=_with_saturated,
    evidence=_loader,
)
