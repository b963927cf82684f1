"""Names the lines of a loss in a window, from the samples of its ranks and steps."""

from itertools import chain

import numpy as np

from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.pooling import pooled
from orch_analysis.reduce.digest import Part
from orch_analysis.spans import Mask
from orch_analysis.stacks.line import Line
from orch_analysis.stacks.picks import Contrast, Pick


def lines_in_phase(ledger: Ledger, cells: Cells) -> list[Line]:
    """Return the lines of the phase that holds most of the loss, the clearest first."""
    part, struck = cells.main_part, _struck(cells)
    if cells.is_on_device:
        return []
    contrast, has_peers = contrast_of(ledger, cells), not struck.all()
    lost_ms = float(cells.excess[:, :, part][struck].mean())
    if part == Part.DATA_LOADING:
        return contrast.in_loading(lost_ms)
    if part == Part.GC:
        # Samples blur at the edges of a short pause, so subtract peers where there are any.
        return contrast.in_activity(None) if has_peers else contrast.during("gc")
    waits = ledger.time[:, :, Part.COMMUNICATION]
    waited_ms = float(waits[struck].mean() - waits[~struck].mean()) if has_peers else 0
    # The line that calls backward holds all of that pass's samples, and its waits too.
    found = contrast.in_activity(part.name.lower(), lost_ms * (part != Part.BACKWARD), waited_ms)
    # A trace and a stack can disagree on the phase of code between two modules.
    return found or (contrast.in_activity(None, lost_ms) if has_peers and not ledger.on_gpu else [])


def contrast_of(ledger: Ledger, cells: Cells) -> Contrast:
    """Return the samples of the struck cells, beside those of all the others."""
    struck = _struck(cells)
    culprits: list[Pick] = []
    peers: list[Pick] = []
    # The ideal has no peers: ranks that are not struck may only have another loss.
    others = ~cells.culprits & (cells.baseline != "ideal")
    sides = (pooled(np.flatnonzero(side).tolist()) for side in (cells.culprits, others))
    for position in sorted(chain(*sides)):
        if (stacks := ledger.digests[position].stacks) is None:
            continue
        # Loader workers run ahead, so what made a step slow was not sampled during that step.
        by_workers = cells.main_part == Part.DATA_LOADING and stacks.loader_count
        own = struck[position]
        if by_workers or ledger.sampling_error_ms:
            own = np.full_like(own, cells.culprits[position])
        for picks, columns in (culprits, own), (peers, ~own):
            if columns.any():
                steps = ledger.own_steps(position, np.flatnonzero(columns))
                picks.append(Pick(stacks, None if columns.all() else steps))
    return Contrast(culprits, peers)


def _struck(cells: Cells) -> Mask:
    steps = np.arange(cells.struck.shape[1])
    return cells.struck & (np.isin(steps, cells.struck_steps) | (not cells.is_intermittent))
