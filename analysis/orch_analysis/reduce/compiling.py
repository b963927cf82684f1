"""Tells which of a trace's calls torch.compile ran, broke up or gave up on, and which ran again."""

import re
from typing import get_args

import numpy as np

from orch_analysis.read.trace.model import ABSENT
from orch_analysis.reduce.digest import Compiling, Phase, Timeline
from orch_analysis.reduce.events import Tag
from orch_analysis.reduce.operators import CallTree
from orch_analysis.reduce.phases import label_at, spans_of
from orch_analysis.spans import NEVER, Ints, Mask, Spans, in_order

STATES: tuple[Compiling, ...] = get_args(Compiling)

_REGION = re.compile("^Torch-Compiled Region")
_GRAPH = re.compile("^Torch-Compiled Region|^CompiledFunction")
_LOOKUP = re.compile("^TorchDynamo Cache Lookup")
# No backward formula calls one of these.
_ONLY_IN_FORWARD = re.compile(
    r"^aten::(?:linear|conv[123]d|scaled_dot_product_attention|layer_norm|batch_norm|gelu|silu)$"
)


def compiling_of(tree: CallTree, calls: Ints, phases: Timeline) -> tuple[Ints, Ints]:
    """Return each call's index in `STATES`, and a number for the compiled graph that it is in."""
    events, state = tree.events, np.zeros(len(calls), dtype=np.int64)
    if not any(_GRAPH.match(name) or _LOOKUP.match(name) for name in events.trace.names):
        return state, state
    times = events.start[calls]
    graphs, regions, lookups = (
        events.by_start(events.with_name(events.host, names))
        for names in (_GRAPH, _REGION, _LOOKUP)
    )
    state[events.spans(graphs).covers(times)] = STATES.index("compiled")
    # After a break, the rest of the function is a region of its own inside the first.
    outer, inner = events.spans(regions), events.start[regions]
    is_broken = inner.searchsorted(outer.end) - inner.searchsorted(outer.start) > 1
    broken = Spans(outer.start[is_broken], outer.end[is_broken])
    state[events.with_backward(broken).covers(times)] = STATES.index("broken")
    # Code that looks for its graph and finds none runs eagerly, up to whatever is marked next.
    begins = np.append(events.start[graphs], NEVER)
    others = events.operators[~np.isin(events.operators, lookups, kind="table")]
    operators = in_order(events.start[others], NEVER)
    after = events.end[lookups]
    missed = after[operators[operators.searchsorted(after)] < begins[begins.searchsorted(after)]]
    ends = in_order(
        begins, spans_of(phases, Phase.BACKWARD, Phase.OPTIMIZER, Phase.DATA_LOADING).start
    )
    eager = Spans.union(missed, np.minimum(ends[ends.searchsorted(missed)], phases.edges[-1]))
    state[events.with_backward(eager).covers(times) & (state == 0)] = STATES.index("given up")
    return state, begins.searchsorted(times, side="right")


def is_recomputed(tree: CallTree, calls: Ints, phases: Timeline) -> Mask:
    """Return which calls are forward work that activation checkpointing repeats in backward.

    Backward's own operators run with gradients off, and so have no sequence number.
    """
    events = tree.events
    forward_only = events.start[events.with_name(events.operators, _ONLY_IN_FORWARD)]
    if not events.spans(events.tagged(Tag.BACKWARD)).covers(forward_only).any():
        return np.zeros(len(calls), dtype=bool)
    is_numbered = events.trace.sequence[tree.outermost_operators(calls)] != ABSENT
    return np.asarray(is_numbered & (label_at(phases, events.start[calls]) == Phase.BACKWARD))
