"""Python collects garbage."""

import numpy as np

from orch_analysis.causes.base import Cause, all_of, everywhere
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger, only, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import Part, RankDigest
from orch_analysis.window.significance import MIN_SAMPLES


def _rare_collections(ledger: Ledger) -> Cells | None:
    """Find full collections that recur in a rank's history. A healthy job has the odd one too."""
    longest_ms = total(ledger.time, [Part.GC]).max(axis=1)
    recurs = np.array(list(map(_collects_often, ledger.digests, longest_ms)))
    if not recurs.any():
        return None
    excess, removed = (
        only(t, [Part.GC]) * recurs[:, None, None] for t in (ledger.time, ledger.own)
    )
    cells = everywhere(ledger, [Part.GC], excess, removed)
    cells.struck &= recurs[:, None]
    cells.floor = limits.FLOOR
    return cells


def _collects_often(digest: RankDigest, longest_ms: float) -> bool:
    agent = digest.agent if longest_ms >= limits.HOST_JITTER_MS else None
    if agent is None or len(agent.boundaries) < 2:
        return False
    seen_ms = (agent.boundaries[-1].time_ns - agent.boundaries[0].time_ns) / 1e6
    pauses_ms = sorted(pause.duration_ns / 1e6 for pause in agent.gc_pauses)
    alike_ms = [pause_ms for pause_ms in pauses_ms if pause_ms >= longest_ms / 3]
    return len(alike_ms) >= MIN_SAMPLES and sum(alike_ms[:-1]) >= limits.FLOOR * seen_ms


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if ledger and loss.cells and loss.line and not is_set_off_by_garbage(ledger, loss.cells):
        return "If that line calls `gc.collect()`, remove it, or call it every few hundred steps."
    return None


def is_set_off_by_garbage(ledger: Ledger, cells: Cells) -> bool:
    """Allocation sets off many young collections, and a call to `gc.collect()` sets off none."""
    return ledger.digests[int(cells.culprits.argmax())].young_collections > len(ledger.steps)


GC = Cause(
    name="gc",
    activity="garbage collection",
    advice="Call `gc.freeze()` after start-up and make fewer short-lived objects, or call "
    "`gc.disable()` and collect on all ranks in the same step, every few hundred steps.",
    advice_from=_advice,
    finders=[all_of(Part.GC), _rare_collections],
    is_measurable=lambda ledger: all(digest.has("agent") for digest in ledger.digests),
)
