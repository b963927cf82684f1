"""Tells which module each moment of the forward and backward passes belongs to.

The forward pass has a range for each module. An autograd node belongs to the module in which the
operator with its sequence number ran.
"""

import re
from typing import NamedTuple

import numpy as np

from orch_analysis.read.trace.model import ABSENT, Kind
from orch_analysis.reduce.digest import ModuleRow, Phase, Steps, Timeline
from orch_analysis.reduce.events import Events, look_up
from orch_analysis.reduce.operators import MAX_NAME_CHARS
from orch_analysis.reduce.phases import label_at, spans_of
from orch_analysis.reduce.steps import step_at
from orch_analysis.schema.records import MODULE_RANGE_PREFIX
from orch_analysis.spans import Ints, Spans, distinct

MODULE_RANGE = re.compile(rf"^(?:{re.escape(MODULE_RANGE_PREFIX)}|Torch-Compiled Region)")
MAX_MODULES = 4000

_AUTOGRAD_NODE = re.compile("^autograd::engine::evaluate_function")
_BACKWARD_HOOK = re.compile("^BackwardHookFunction$")
_PASSES = (Phase.FORWARD, Phase.BACKWARD)


class Module(NamedTuple):
    name: str
    parent: int
    """Index of the module that called it, which comes earlier, or ABSENT."""


class Modules:
    """A trace's modules, each once for every path of calls that leads to it."""

    def __init__(self, events: Events) -> None:
        self.all: list[Module] = []
        self._events = events
        self.has_layers = False
        if not any(map(MODULE_RANGE.match, events.trace.names)):
            return
        rows = events.of_kind(Kind.ANNOTATION, Kind.OPERATOR, Kind.PYTHON)
        rows = events.on_training_thread(events.with_name(rows, MODULE_RANGE))
        # With --stacks, torch adds ranges of its own for the same modules.
        ours = rows[events.trace.kind[rows] != Kind.PYTHON]
        rows = ours if len(ours) else rows
        self._rows = rows[np.lexsort((-events.end[rows], events.start[rows]))]
        self.has_layers = any(events.name(r).startswith(MODULE_RANGE_PREFIX) for r in rows.tolist())
        if len(rows):
            self._forward = self._nest()
            self._backward = self._autograd_nodes()

    def at(self, times: Ints) -> Ints:
        """Return the innermost module at each time, or ABSENT."""
        if not self.all:
            return np.full(len(times), ABSENT)
        backward = label_at(self._backward, times)
        return np.where(backward != ABSENT, backward, label_at(self._forward, times))

    def rows(self, phases: Timeline, steps: Steps) -> list[ModuleRow]:
        """Return each module's own time in the steps. The last row is the time outside them all.

        `phases` and `steps` are the host's.
        """
        if not self.all:
            return []
        events, size = self._events, len(self.all) + 1
        in_steps = Spans.union(steps.start_ns, steps.end_ns)
        edges = distinct(self._forward.edges, self._backward.edges, phases.edges)
        owners = self.at(edges[:-1]) % size
        launched_ns = events.launched_ns(events.compute)
        kernel_ns = events.compute_ns * (step_at(steps, launched_ns) >= 0)
        host = [np.diff((spans_of(phases, p) & in_steps).time_before(edges)) for p in _PASSES]
        device = [kernel_ns * (label_at(phases, launched_ns) == p) for p in _PASSES]
        columns = [np.bincount(owners, ns, size) for ns in host]
        columns += [np.bincount(self.at(launched_ns) % size, ns, size) for ns in device]
        times_ns = (np.array(columns).T / len(steps.numbers)).astype(int).tolist()
        modules = [*self.all, Module("", ABSENT)]
        return [ModuleRow(*module, ns) for module, ns in zip(modules, times_ns, strict=True)]

    def _nest(self) -> Timeline:
        events = self._events
        numbers: dict[Module, int] = {}
        edges, labels = [0], [ABSENT]
        open_ranges: list[tuple[int, int]] = []

        def close_until(time_ns: float) -> None:
            while open_ranges and open_ranges[-1][0] <= time_ns:
                edges.append(max(open_ranges.pop()[0], edges[-1]))
                labels.append(open_ranges[-1][1] if open_ranges else ABSENT)

        for row in self._rows.tolist():
            close_until(start_ns := int(events.start[row]))
            name = events.name(row).removeprefix(MODULE_RANGE_PREFIX)[:MAX_NAME_CHARS]
            module = Module(name, open_ranges[-1][1] if open_ranges else ABSENT)
            if len(numbers) < MAX_MODULES:
                numbers.setdefault(module, len(numbers))
            open_ranges.append((int(events.end[row]), numbers.get(module, module.parent)))
            edges.append(start_ns)
            labels.append(open_ranges[-1][1])
        close_until(float("inf"))
        self.all = list(numbers)
        return Timeline(np.array([*edges, edges[-1]]), np.array(labels))

    def _autograd_nodes(self) -> Timeline:
        events, sequence = self._events, self._events.trace.sequence
        nodes = events.by_start(events.with_name(events.operators, _AUTOGRAD_NODE))
        # Checkpointing runs a backward pass inside a node, which that node's module owns.
        reach_ns = np.maximum.accumulate(np.append(0, events.end[nodes]))
        nodes = nodes[events.start[nodes] >= reach_ns[:-1]]
        forward = events.by_start(events.on_training_thread(events.operators))
        forward = forward[~events.spans(nodes).covers(events.start[forward])]
        # Operators that make no node carry the next one's number, so the last is the maker.
        makers = look_up(forward[::-1], sequence, nodes)
        owners = np.where(makers != ABSENT, self._owner_of_makers(makers), ABSENT)
        # A gradient is accumulated, and its hooks run, just after the node that made it.
        has_number = sequence[nodes] != ABSENT
        owners = owners[np.maximum.accumulate(np.where(has_number, np.arange(len(nodes)), 0))]
        edges = np.stack([events.start[nodes], events.end[nodes]], axis=1).ravel()
        labels = np.stack([owners, np.full(len(nodes), ABSENT)], axis=1).ravel()
        return Timeline(np.concatenate([[0], edges, [reach_ns[-1]]]), np.append(ABSENT, labels))

    def _owner_of_makers(self, makers: Ints) -> Ints:
        """Return the module of each operator. A backward hook is added just after its module."""
        events, forward = self._events, self._forward
        at = (forward.edges[:-1].searchsorted(events.start[makers], side="right") - 1).clip(0)
        owners, earlier = forward.label[at], forward.label[(at - 1).clip(0)]
        parents = np.array([*(module.parent for module in self.all), ABSENT])
        follows_child = (earlier != ABSENT) & (parents[earlier] == owners)
        is_hook = events.named(makers, _BACKWARD_HOOK)
        return np.asarray(np.where(follows_child & is_hook, earlier, owners))
