"""Finds the times at which a GPU ran another process's work."""

import numpy as np

from orch_analysis.reduce.digest import Steps
from orch_analysis.reduce.events import Events
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import NEVER, NO_SPANS, Spans, changes, rows_where

# An H100's slice is 2.5 ms. Kernels of varied input differ too, but not many kinds by one amount.
_LEAST_SLICE_NS, _FAR_LONGER, _KINDS_INTERRUPTED, _SLICE_SPREAD = 1_000_000, 10, 4, 0.25


def interruptions(events: Events, steps: Steps) -> Spans:
    """Return the times that the GPU gave to another process, as far as kernels' times show them.

    Processes take turns in slices of one length, which fall inside any kernel. So several kinds of
    kernel take far longer than their equals in other steps, and all by about the same time.
    """
    step = step_at(steps, events.start[events.compute])
    rows, step = events.compute[step >= 0], step[step >= 0]
    time_ns, names = events.end[rows] - events.start[rows], events.trace.name[rows]
    if len(np.unique(names[time_ns >= _LEAST_SLICE_NS])) < _KINDS_INTERRUPTED:
        return NO_SPANS
    # A kernel's equals have its name and size, and as many like them come before them in a step.
    kind = np.unique(names * 2.0**32 + events.trace.blocks[rows], return_inverse=True)[1]
    order = np.lexsort((step, kind))
    firsts = changes(kind[order]) | changes(step[order])
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - rows_where(firsts)[firsts.cumsum() - 1]
    equals = np.unique(kind * len(rows) + place, return_inverse=True)[1]
    usual_ns = np.full(len(rows), NEVER)
    np.minimum.at(usual_ns, equals, time_ns)
    extra_ns = time_ns - usual_ns[equals]
    is_clear = extra_ns >= np.maximum(_LEAST_SLICE_NS, _FAR_LONGER * usual_ns[equals])
    if len(np.unique(names[is_clear])) < _KINDS_INTERRUPTED:
        return NO_SPANS
    low_ns, slice_ns, high_ns = np.quantile(extra_ns[is_clear], [0.25, 0.5, 0.75])
    if high_ns - low_ns > _SLICE_SPREAD * slice_ns:
        return NO_SPANS
    # A kernel that is longer than a slice never runs alone, and loses the share that others do.
    is_long = usual_ns[equals] >= slice_ns
    share = extra_ns[~is_long & (extra_ns >= slice_ns / 2)].sum() / max(time_ns[~is_long].sum(), 1)
    extra_ns[is_long] = np.maximum(extra_ns, time_ns * share)[is_long]
    hit, gaps = extra_ns >= slice_ns / 2, events.gpu_gaps(slice_ns / 2)
    end_ns = events.end[rows[hit]]
    return Spans.union(np.append(end_ns - extra_ns[hit], gaps.start), np.append(end_ns, gaps.end))
