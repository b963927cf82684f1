"""Chooses which ranks of a large job to replay: the replicas of the model that set its pace.

A replica that is never the last to arrive changes no step time, before a fix or after it.
"""

from collections.abc import Sequence

import numpy as np

from orch_analysis.align.operations import UNMATCHED
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import WORK, Ledger, total
from orch_analysis.spans import Ints

MAX_RANKS = 256


def replayed_ranks(ledger: Ledger, uneven: Sequence[Cells], rest: Ledger) -> Ints:
    """Return the positions in the ledger of all ranks, or of about `MAX_RANKS` of them.

    Those are whole replicas: the ones that lose most to each `uneven` loss, and the busiest in
    `rest`, which is what the fixes leave.
    """
    if len(ledger.ranks) <= MAX_RANKS:
        return np.arange(len(ledger.ranks))
    replica = _replicas(ledger)
    sizes = np.bincount(replica)
    # By rank, step and measure.
    times_ms = np.stack([total(rest.time, WORK), *(one.excess.sum(axis=2) for one in uneven)], 2)
    worst = np.argsort(-times_ms, axis=0, kind="stable")[:MAX_RANKS]
    wanted = worst[np.take_along_axis(times_ms, worst, axis=0) > 0].tolist() or [0]
    chosen: set[int] = set()
    for place, one in enumerate(replica[wanted].tolist()):
        if place > len(uneven) and sizes[list(chosen)].sum() >= MAX_RANKS:
            break
        chosen.add(one)
    return np.flatnonzero(np.isin(replica, list(chosen)))


def _replicas(ledger: Ledger) -> Ints:
    """Return a label for each rank, which is shared by the ranks of one replica.

    Ranks are joined by their operations of the first step: pairs first, and then ever larger
    groups, unless those would make a replica too large to replay.
    """
    table = ledger.job.operations
    is_wanted = (table.step == ledger.steps[0]) & (table.match != UNMATCHED)
    rows = np.flatnonzero(is_wanted & np.isin(table.rank, ledger.ranks))
    position, match = np.searchsorted(ledger.ranks, table.rank[rows]), table.match[rows]
    members = np.bincount(match)[match]
    replica = np.arange(len(ledger.ranks))
    for size in np.flatnonzero(np.bincount(members)[: MAX_RANKS + 1]).tolist():
        joined = _joined(replica, position[members == size], match[members == size])
        if np.bincount(joined).max() <= MAX_RANKS:
            replica = joined
    return replica


def _joined(label: Ints, position: Ints, match: Ints) -> Ints:
    """Return the labels once the members of each match have the lowest one among them."""
    while True:
        lowest = np.full(match.max() + 1, len(label))
        np.minimum.at(lowest, match, label[position])
        if (lowest[match] == label[position]).all():
            return label
        renamed = np.arange(len(label))
        np.minimum.at(renamed, label[position], lowest[match])
        label = renamed[renamed][label]
