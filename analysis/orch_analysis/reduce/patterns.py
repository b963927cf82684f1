"""Finds the calls and kernels in a trace that a known mistake accounts for."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from orch_analysis.read.trace.model import ABSENT
from orch_analysis.reduce.digest import (
    DEVICE_PARTS,
    DEVICE_WORK,
    WAITS,
    Comms,
    Part,
    Phase,
    Steps,
    Timeline,
)
from orch_analysis.reduce.events import CLOCK_SLACK_NS, Events, Tag
from orch_analysis.reduce.operators import CallTree
from orch_analysis.reduce.phases import spans_of, time_by_step
from orch_analysis.reduce.steps import step_at
from orch_analysis.spans import NO_ROWS, NO_SPANS, Ints, Spans, lengths

_NODE = re.compile("^autograd::engine::evaluate_function")
_IS_NAN = re.compile("^aten::isnan$")
_CHECKS_NAN = re.compile("^aten::(?:isnan|_is_any_true|any|item)$")
_CONVOLUTION = re.compile("conv")
_FILLS_BUCKETS = re.compile("reducer::")

_USUAL_LAUNCH_NS = 5_000
_BLOCKING_SHARE = 0.9
# A loop waits for the GPU at least this often, with few kernels and little time between two waits.
_LEAST_READS, _KERNELS_A_READ, _NS_A_READ = 8, 12, 5_000_000
# A kernel this short is all latency, which one over a whole batch would not add up.
_TINY_KERNEL_NS = 25_000


class Traced(NamedTuple):
    tree: CallTree
    host_steps: Steps
    work: Timeline
    """The host's phases."""
    comms: Comms | None
    setup: Mapping[str, str]

    @property
    def events(self) -> Events:
        return self.tree.events


class Found(NamedTuple):
    """The host's time in a pattern, and the rows of its work on the GPU."""

    host: Spans = NO_SPANS
    gpu: Ints = NO_ROWS


def _with_launched(events: Events, host: Spans) -> Found:
    return Found(host, events.work[host.covers(events.work_launched_ns)])


def _nan_checks(traced: Traced) -> Found:
    """Find anomaly mode's checks, which autograd's engine makes of every gradient."""
    events = traced.events
    if "aten::isnan" not in events.trace.names:
        return Found()
    nodes = events.with_name(events.tagged(Tag.BACKWARD), _NODE)
    checks = events.with_name(events.operators, _CHECKS_NAN)
    checks = checks[np.isin(traced.tree.parent[checks], nodes)]
    if events.named(checks, _IS_NAN).sum() < len(nodes) / 2:
        return Found()
    return _with_launched(events, events.spans(checks))


def _blocking_launches(traced: Traced) -> Found:
    """Find launches that return only once their kernel has ended."""
    events = traced.events
    kernels = events.compute[events.launch[events.compute] != ABSENT]
    calls = events.launch[kernels]
    # The two clocks are too far apart to show it for a short kernel.
    is_long = events.trace.duration_ns[kernels] > 2 * CLOCK_SLACK_NS
    is_inside = events.end[kernels] <= events.end[calls] + CLOCK_SLACK_NS
    is_inside &= events.trace.duration_ns[kernels] <= events.trace.duration_ns[calls]
    is_seen = is_inside[is_long].sum() > max(_BLOCKING_SHARE * is_long.sum(), _LEAST_READS)
    if not (is_seen or traced.setup.get("CUDA_LAUNCH_BLOCKING") == "1"):
        return Found()
    return Found(Spans.union(events.start[calls] + _USUAL_LAUNCH_NS, events.end[calls]))


def _tuning(traced: Traced) -> Found:
    """Find convolutions that wait for the GPU, as they do only to time their algorithms."""
    events = traced.events
    callers = traced.tree.outermost_operators(events.synchronisations)
    return _with_launched(events, events.spans(events.with_name(callers, _CONVOLUTION)))


def _read_loops(traced: Traced) -> Found:
    """Find loops that read from the GPU one value at a time, with their part of backward."""
    events = traced.events
    calls = events.synchronisations
    calls = calls[~events.spans(events.tagged(Tag.BACKWARD)).covers(events.start[calls])]
    if len(calls) < _LEAST_READS:
        return Found()
    start, end = events.start[calls], events.end[calls]
    launched = np.sort(events.launched_ns(events.compute)).searchsorted(start)
    goes_on = (lengths(launched) <= _KERNELS_A_READ) & (start[1:] - end[:-1] <= _NS_A_READ)
    goes_on &= lengths(step_at(traced.host_steps, start)) == 0
    first, last = Spans.of_segments(np.arange(len(calls)), goes_on)
    is_loop = last - first >= _LEAST_READS - 1
    host = events.with_backward(Spans(start[first[is_loop]], end[last[is_loop]]))
    rows = _with_launched(events, host).gpu
    return Found(host, rows[events.trace.duration_ns[rows] < _TINY_KERNEL_NS])


def _repeated_buckets(traced: Traced) -> Found:
    """Find DDP's copies to and from its buckets, in the passes whose all-reduces are repeated."""
    events, comms = traced.events, traced.comms
    if comms is None or not any(channel.is_repeated for channel in comms.channels):
        return Found()
    passes = spans_of(traced.work, Phase.BACKWARD)
    updates = events.start[events.tagged(Tag.OPTIMIZER_STEP)].searchsorted(passes.start)
    is_repeated = np.append(lengths(updates) == 0, False)
    copies = events.spans(events.with_name(events.host, _FILLS_BUCKETS))
    # The copies back come after the pass's last node.
    until = np.append(passes.start[1:], passes.end[-1])
    return _with_launched(
        events, copies & Spans.union(passes.start[is_repeated], until[is_repeated])
    )


_PATTERNS: dict[str, Callable[[Traced], Found]] = {
    "nan_checks": _nan_checks,
    "blocking_launches": _blocking_launches,
    "tuning": _tuning,
    "read_loops": _read_loops,
    "repeated_buckets": _repeated_buckets,
}


def find_patterns(traced: Traced) -> dict[str, Found]:
    """Return those that occur, by name."""
    found = ((name, find(traced)) for name, find in _PATTERNS.items())
    return {name: one for name, one in found if len(one.host.start) or len(one.gpu)}


def pattern_ns(traced: Traced, found: Found, host: Timeline, parts: Timeline, steps: Steps) -> Ints:
    """Return, by step, two rows by `Part`: its share of `parts`, and of each lane's own work."""
    on_gpu = time_by_step(parts, steps, Part, traced.events.spans(found.gpu))
    on_host = [
        time_by_step(parts, steps, Part, found.host),
        time_by_step(host, traced.host_steps, Part, found.host),
    ]
    is_host_work = ~np.isin(list(Part), [*DEVICE_PARTS, *WAITS, Part.ORCH])
    on_gpu *= np.isin(list(Part), DEVICE_WORK)
    return on_gpu[:, None] + np.stack(on_host, axis=1) * is_host_work
