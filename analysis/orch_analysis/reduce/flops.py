"""Adds up the floating-point operations that torch counted, and the time that they took."""

import re

import numpy as np

from orch_analysis.read.trace.model import ABSENT
from orch_analysis.reduce.digest import FlopsRow, Steps
from orch_analysis.reduce.events import Events
from orch_analysis.reduce.kernels import FP32_MATRIX, TF32_MATRIX
from orch_analysis.reduce.operators import MAX_NAME_CHARS, CallTree
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import Ints, rows_where

_ATEN = re.compile("^aten::")
_HALF_TYPES = re.compile("Half|BFloat16")


def flops_rows(tree: CallTree, steps: Steps, limit: int) -> list[FlopsRow]:
    """Return a step's counted operators by name and precision, and those with no count.

    The time is that of their kernels, or off a GPU their own. `steps` are the host's.
    """
    events, flops = tree.events, tree.events.trace.flops
    if not flops:
        return []
    counted = np.array([row for row, count in flops.items() if count > 0], dtype=np.int64)
    # Under autocast an operator calls itself again, in the precision that really runs.
    counted = np.setdiff1d(counted, _ancestors(tree, counted))
    if len(events.compute):
        calls, time_ns = tree.launchers(events.compute), events.compute_ns
    else:
        calls = events.with_name(events.operators, _ATEN)
        time_ns = tree.self_ns()[calls]
    owners = _nearest(tree, calls, counted)
    precisions = _precisions(events, counted, owners)
    owners = np.where(
        (owners == ABSENT) & (calls != ABSENT), tree.outermost_operators(calls), owners
    )
    by_row = np.bincount(owners[owners != ABSENT], time_ns[owners != ABSENT], len(events.trace))
    rows = np.union1d(counted, owners[owners != ABSENT])
    table: dict[tuple[str, str | None], FlopsRow] = {}
    for row in rows[step_at(steps, events.start[rows]) >= 0].tolist():
        key = events.name(row)[:MAX_NAME_CHARS], precisions.get(row)
        entry = table.setdefault(key, FlopsRow(*key, 0, 0))
        entry.flops += flops[row] / len(steps.numbers) if row in precisions else 0
        entry.time_ns += by_row[row].item() / len(steps.numbers)
    return sorted(table.values(), key=lambda row: (not row.flops, -row.time_ns))[:limit]


def _ancestors(tree: CallTree, rows: Ints) -> Ints:
    found = [rows[:0]]
    while len(rows := np.setdiff1d(tree.parent[rows], [ABSENT])):
        found.append(rows)
    return np.concatenate(found)


def _nearest(tree: CallTree, rows: Ints, wanted: Ints) -> Ints:
    """Return for each row the `wanted` one that is or encloses it, or ABSENT."""
    found = rows.copy()
    while (climbing := (found != ABSENT) & ~np.isin(found, wanted)).any():
        found[climbing] = tree.parent[found[climbing]]
    return found


def _precisions(events: Events, counted: Ints, kernel_owners: Ints) -> dict[int, str | None]:
    """Return each operator's precision. For float inputs on a GPU, only its kernel tells."""
    trace = events.trace
    found: dict[int, str | None] = {}
    for row in counted.tolist():
        inputs = trace.inputs[row]
        types = "" if inputs == ABSENT else trace.input_table[inputs].types
        found[row] = "16-bit" if _HALF_TYPES.search(types) else None
    for precision, names in {"fp32": FP32_MATRIX, "tf32": TF32_MATRIX}.items():
        owners = kernel_owners[rows_where(events.named(events.compute, names))]
        found |= dict.fromkeys(owners[owners != ABSENT].tolist(), precision)
    return found
