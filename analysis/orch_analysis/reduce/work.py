"""Adds up a mean step's operators, each with its time and with what it must compute and move."""

from typing import get_args

import numpy as np
from msgspec.structs import replace

from orch_analysis.peaks import Precision
from orch_analysis.read.trace.columns import Numbering
from orch_analysis.read.trace.model import ABSENT
from orch_analysis.reduce import kernels
from orch_analysis.reduce.compiling import STATES, compiling_of, is_recomputed
from orch_analysis.reduce.costs import Cost, cost_of, sort_of
from orch_analysis.reduce.digest import Operation, Sort, Steps, Timeline
from orch_analysis.reduce.events import Events
from orch_analysis.reduce.modules import Modules
from orch_analysis.reduce.operators import MAX_NAME_CHARS, CallTree
from orch_analysis.reduce.phases import label_at
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import Floats, Ints, Mask, changes, rows_where

MAX_OPERATIONS = 400
OTHERS = "(others)"
FIGURES = Operation.__struct_fields__[Operation.__struct_fields__.index("calls") :]

_SORTS: tuple[Sort, ...] = get_args(Sort)
_COUNTED = [_SORTS.index(sort) for sort in ("product", "convolution", "attention", "lookup")]
_FUSABLE = [_SORTS.index(sort) for sort in ("batch_norm", "pointwise")]
_PRECISIONS: dict[str, Precision] = {"half": "16-bit", "bfloat16": "16-bit", "double": "fp64"}
# A fused kernel reads and writes the tensors on either side, and what backward needs of it: about
# two of the narrowest type among its operators and two of the widest.
_FUSED_PASSES = 2
# With no shapes it is taken to last this many times as long as the longest of its operators.
_FUSED_OVER_LONGEST, _IN_A_ROW = 1.25, 4


def work_of(tree: CallTree, phases: Timeline, steps: Steps, modules: Modules) -> list[Operation]:
    """Return the operations, the longest first. `phases` and `steps` are the host's."""
    events, trace = tree.events, tree.events.trace
    if not (len(events.compute) or trace.input_table or trace.flops):
        return []
    sorts = np.array([_SORTS.index(sort_of(name)) for name in trace.names], np.int8)[trace.name]
    calls, sums = _timed_calls(tree, np.isin(sorts, _COUNTED), steps)
    if not len(calls):
        return []
    time_ns, launches, transposing_ns, fp32_ns, tf32_ns = sums
    costs, which = _costs(events, calls)
    phase, (state, graph) = label_at(phases, events.start[calls]), compiling_of(tree, calls, phases)
    flops, moved = (np.array([getattr(c, key) for c in costs])[which] for key in ("flops", "bytes"))
    for at in (
        rows_where((flops == 0) & np.isin(sorts[calls], _COUNTED)).tolist() if trace.flops else ()
    ):
        flops[at] = trace.flops.get(int(calls[at]), 0)
    # A parameter's gradient is stored by autograd itself, outside any compiled graph.
    sorts[calls[events.gradient_hooks.covers(events.start[calls])]] = _SORTS.index("other")
    tensors = np.array([(cost.elements, *cost.widths) for cost in costs], float)
    *fused, crosses = _fused(sorts[calls].astype(int), phase, graph, tensors[which], time_ns)
    state[(state == STATES.index("broken")) & ~crosses] = STATES.index("compiled")
    by_kernel = (fp32_ns > 0) + 2 * (tf32_ns > fp32_ns)
    keys = np.stack([which, phase, state, is_recomputed(tree, calls, phases), by_kernel.clip(0, 2)])
    _, first, group = np.unique(
        np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1),
        return_index=True,
        return_inverse=True,
    )
    figures = np.ones(len(calls)), launches, time_ns, transposing_ns, flops, moved, *fused
    totals = np.array([np.bincount(group, one) for one in figures]).T / len(steps.numbers)
    names = [*(module.name for module in modules.all), None]
    found = [
        _operation(events.name(row), costs[key[0]], key, names[module], own)
        for row, key, module, own in zip(
            calls[first].tolist(),
            keys.T[first].tolist(),
            modules.at(events.start[calls[first]]).tolist(),
            totals.tolist(),
            strict=True,
        )
    ]
    return _bounded(sorted(found, key=lambda one: -one.time_ns))


def _timed_calls(tree: CallTree, is_counted: Mask, steps: Steps) -> tuple[Ints, Floats]:
    """Return the calls that do the steps' work, in order, and five sums of their kernels.

    A product, convolution, attention or lookup owns all that it calls, unless that is one of them
    again, as under autocast. With no GPU, an operator's own time stands for a kernel.
    """
    events = tree.events
    if len(rows := events.compute):
        callers, time_ns = tree.launchers(rows), events.compute_ns
        names = (kernels.TRANSPOSES, kernels.FP32_MATRIX, kernels.TF32_MATRIX)
        by_name = [time_ns * events.named(rows, pattern) for pattern in names]
    else:
        callers = events.operators
        time_ns, by_name = tree.self_ns()[callers], [0 * callers] * 3
    owners, above = callers.copy(), callers.copy()
    while len(open_rows := rows_where(above != ABSENT)):
        is_found = is_counted[above[open_rows]]
        owners[open_rows[is_found]] = above[open_rows[is_found]]
        above[open_rows] = np.where(is_found, ABSENT, tree.parent[above[open_rows]])
    kept = (owners != ABSENT) & (step_at(steps, events.start[owners]) >= 0)
    calls, at = np.unique(owners[kept], return_inverse=True)
    columns = time_ns, kept, *by_name
    sums = np.array([np.bincount(at, column[kept], len(calls)) for column in columns])
    is_outer = is_counted[calls] & np.isin(calls, tree.parent[calls[is_counted[calls]]])
    order = rows_where(~is_outer)[events.start[calls[~is_outer]].argsort(kind="stable")]
    return calls[order], sums[:, order].astype(float, copy=False)


def _costs(events: Events, calls: Ints) -> tuple[list[Cost], Ints]:
    """Return the distinct costs, each of one name, and which is each call's."""
    trace, numbers = events.trace, Numbering[object]()
    variant = np.zeros(len(trace), dtype=np.int64)
    variant[list(trace.arguments)] = [numbers[one] + 1 for one in trace.arguments.values()]
    keys = np.stack([trace.name[calls], trace.inputs[calls] + 1, variant[calls]])
    flat = np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1)
    _, first, which = np.unique(flat, return_index=True, return_inverse=True)
    table = [*trace.input_table, None]
    return [
        cost_of(events.name(row), table[trace.inputs[row]], trace.arguments.get(row))
        for row in calls[first].tolist()
    ], which


def _fused(
    sorts: Ints, phase: Ints, graph: Ints, tensors: Floats, time_ns: Floats
) -> tuple[Floats, Floats, Floats, Mask]:
    """Return each call's share of the bytes, time and launch of the kernel that could hold it.

    That kernel has all the pointwise work of one size between two other operators. The last column
    says whether that work is now in several compiled graphs.
    """
    elements, narrow, wide = tensors.T
    is_fusable = np.isin(sorts, _FUSABLE)
    run = (changes(1 * is_fusable) | changes(phase) | ~is_fusable).cumsum()
    # Calls with no shapes may be on unrelated tensors, so only a few in a row count as one size.
    size = np.unique(
        np.where(elements, elements, -1 - np.arange(len(run)) // _IN_A_ROW), return_inverse=True
    )[1]
    _, first, group = np.unique(run * len(run) + size, return_index=True, return_inverse=True)

    def most(values: Floats | Ints | Mask) -> Floats:
        found = values[first].astype(float)
        np.maximum.at(found, group, values)
        return found[group]

    is_joined = is_fusable & (np.bincount(group)[group] > 1)
    # Statistics over the batch take one more pass of their own.
    passes = _FUSED_PASSES * (1 + most(sorts == _SORTS.index("batch_norm")) / 2)
    moved = elements * passes * (most(wide) - most(-narrow)) * is_joined
    share = time_ns / np.bincount(group, time_ns).clip(min=1)[group]
    crosses = is_fusable & (most(graph) > -most(-graph))
    fused_ns = np.where(is_joined, _FUSED_OVER_LONGEST * most(time_ns) * share, time_ns)
    return moved * share, fused_ns * (moved == 0), share, crosses


def _operation(
    name: str, cost: Cost, key: list[int], module: str | None, sums: list[float]
) -> Operation:
    _, phase, state, recomputed, by_kernel = key
    by_names: tuple[Precision | None, ...] = (None, "fp32", "tf32")
    by_type = "fp8" if cost.dtype.startswith("float8") else _PRECISIONS.get(cost.dtype)
    return Operation(
        name=name[:MAX_NAME_CHARS],
        sort=sort_of(name),
        phase=phase,
        shapes=cost.shapes[:3],
        precision=by_type or by_names[by_kernel],
        dtype=cost.dtype,
        compiling=STATES[state],
        is_recomputed=bool(recomputed),
        is_channels_first=cost.is_channels_first,
        module=module,
        **dict(zip(FIGURES, sums, strict=True)),
    )


def _bounded(found: list[Operation]) -> list[Operation]:
    """Keep the longest, and add up the others that differ only in their names and shapes."""
    pooled: dict[tuple[object, ...], Operation] = {}
    for one in found[MAX_OPERATIONS:]:
        key = one.sort, one.phase, one.precision, one.dtype, one.compiling, one.is_recomputed
        before = pooled.get(key)
        sums = {name: getattr(one, name) + getattr(before, name, 0) for name in FIGURES}
        pooled[key] = replace(one, name=OTHERS, shapes=(), module=None, **sums)
    return [*found[:MAX_OPERATIONS], *pooled.values()]
