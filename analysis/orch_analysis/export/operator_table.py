"""Builds operator tables like torch.profiler's, for one rank or across ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from orch_analysis.errors import InputError
from orch_analysis.read.trace.model import ABSENT, Kind, Trace
from orch_analysis.reduce.events import Events
from orch_analysis.reduce.operators import CallTree
from orch_analysis.schema.exports import OperatorRow
from orch_analysis.spans import Floats, Ints

_FIGURES = OperatorRow.__struct_fields__[2:-2]

# torch's names for the sort keys. Those of `_PER_CALL` are divided by the count.
SORT_KEYS = {
    "self_cpu_time_total": "self_cpu_ms",
    "cpu_time_total": "cpu_ms",
    "cpu_time": "cpu_ms",
    "self_cuda_time_total": "self_gpu_ms",
    "cuda_time_total": "gpu_ms",
    "cuda_time": "gpu_ms",
    "self_cpu_memory_usage": "self_cpu_memory_bytes",
    "cpu_memory_usage": "cpu_memory_bytes",
    "self_cuda_memory_usage": "self_gpu_memory_bytes",
    "cuda_memory_usage": "gpu_memory_bytes",
    "count": "count",
    "flops": "flops",
}
_PER_CALL = ("cpu_time", "cuda_time")


def operator_rows(trace: Trace, *, by_shape: bool = False) -> list[OperatorRow]:
    """Return one trace's rows, in no particular order."""
    if by_shape and not trace.input_table:
        raise InputError("The trace holds no input shapes. Record it with shapes turned on.")
    tree = CallTree(Events(trace))
    shapes: dict[str | None, int] = {}
    texts = [*(inputs.dims if by_shape else None for inputs in trace.input_table), None]
    shape = np.array([shapes.setdefault(text, len(shapes)) for text in texts])[trace.inputs]
    keys, group = np.unique(
        (trace.name.astype(np.int64) * len(shapes) + shape)[tree.rows], return_inverse=True
    )
    sums = {name: np.bincount(group, by_row[tree.rows]) for name, by_row in _figures(tree).items()}
    shape_texts = list(shapes)
    return [
        OperatorRow(
            name=trace.names[key // len(shapes)],
            input_shapes=shape_texts[key % len(shapes)],
            **{name: column[index].item() for name, column in sums.items()},
        )
        for index, key in enumerate(keys.tolist())
    ]


def check_sort_key(sort_by: str) -> str:
    """Return the key as `SORT_KEYS` spells it, since torch accepts `device` for `cuda` too."""
    key = sort_by.replace("device", "cuda")
    if key not in SORT_KEYS:
        raise InputError(f"{sort_by!r} is no sort key. Choose from {', '.join(SORT_KEYS)}.")
    return key


def operator_table(
    by_rank: Mapping[int, Sequence[OperatorRow]], sort_by: str | None, limit: int | None
) -> list[OperatorRow]:
    """Return the rows across ranks, largest first: by default by self time, on the GPU if any."""
    every = [row for rows in by_rank.values() for row in rows]
    on_gpu = any(row.gpu_ms is not None for row in every)
    key = check_sort_key(sort_by or f"self_{'cuda' if on_gpu else 'cpu'}_time_total")
    if every and all(getattr(row, SORT_KEYS[key]) is None for row in every):
        raise InputError(f"The traces do not record {key}. Sort by another key.")

    def size(row: OperatorRow) -> float:
        return (getattr(row, SORT_KEYS[key]) or 0) / (row.count if key in _PER_CALL else 1)

    alike: dict[tuple[str, str | None], dict[int, OperatorRow]] = defaultdict(dict)
    for rank, rows in by_rank.items():
        for row in rows:
            alike[row.name, row.input_shapes][rank] = row
    table = []
    for (name, shapes), own in alike.items():
        row = OperatorRow(name=name, input_shapes=shapes, count=0, cpu_ms=0, self_cpu_ms=0)
        for figure in _FIGURES:
            known = [value for r in own.values() if (value := getattr(r, figure)) is not None]
            setattr(row, figure, round(fmean(known), 6) if known else None)
        row.rank_count, row.max_rank = len(own), max(own.items(), key=lambda p: size(p[1]))[0]
        table.append(row)
    return sorted(table, key=size, reverse=True)[:limit]


def _figures(tree: CallTree) -> dict[str, Floats]:
    """Return each figure that the trace holds, by row."""
    events, trace = tree.events, tree.events.trace
    figures = {
        "count": np.ones(len(trace)),
        "cpu_ms": trace.duration_ns / 1e6,
        "self_cpu_ms": tree.self_ns() / 1e6,
    }
    own: dict[str, tuple[Ints, Floats]] = {}
    if len(events.gpu):
        own["gpu_ms"] = tree.launchers(events.gpu), trace.duration_ns[events.gpu] / 1e6
    on_host = trace.memory.device_type == 0
    for name, chosen in (("cpu_memory_bytes", on_host), ("gpu_memory_bytes", ~on_host)):
        if chosen.any():
            owners = _running_at(tree, trace.memory.time_ns[chosen])
            own[name] = owners, trace.memory.change_bytes[chosen].astype(np.float64)
    for name, (rows, amounts) in own.items():
        figures[f"self_{name}"], figures[name] = _self_and_total(tree, rows, amounts)
    if trace.flops:
        figures["flops"] = np.zeros(len(trace))
        figures["flops"][list(trace.flops)] = list(trace.flops.values())
    return figures


def _self_and_total(tree: CallTree, rows: Ints, amounts: Floats) -> tuple[Floats, Floats]:
    own, total = np.zeros((2, len(tree.parent)))
    np.add.at(own, rows[rows != ABSENT], amounts[rows != ABSENT])
    while len(rows):
        rows, amounts = rows[rows != ABSENT], amounts[rows != ABSENT]
        np.add.at(total, rows, amounts)
        rows = tree.parent[rows]
    return own, total


def _running_at(tree: CallTree, times: Ints) -> Ints:
    """Return the innermost operator at each time, or ABSENT."""
    events = tree.events
    rows = tree.rows[events.trace.kind[tree.rows] != Kind.RUNTIME]
    rows = np.append(ABSENT, rows[np.lexsort((-events.end[rows], events.start[rows]))])
    found = rows[np.searchsorted(events.start[rows[1:]], times, side="right")]
    while (ended := (found != ABSENT) & (events.end[found] < times)).any():
        found[ended] = tree.parent[found[ended]]
    return found
