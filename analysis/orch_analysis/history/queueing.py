"""Works out a GPU's steps from its host's, for a history that has only those.

Such a host queues several steps, and then waits for them all in one. That wait is no stall: it is
the time of the steps before it.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from msgspec.structs import replace

from orch_analysis.history.long_steps import Event
from orch_analysis.schema.history import Segment


def without_waits(events: Sequence[Event], waits: Sequence[Event]) -> list[Event]:
    """Return the other long steps. One that came when a wait was due holds that wait too."""
    steps, gap = [wait.step for wait in waits], _gap(waits)
    wait_ms = median(wait.excess_ms for wait in waits)
    others = []
    for event in events:
        nearest = min(abs(event.step - step) for step in steps)
        excess_ms = event.excess_ms - wait_ms * (nearest >= gap)
        if nearest and excess_ms > 0:
            others.append(event._replace(excess_ms=excess_ms))
    return others


def with_waits_shared(
    segments: Sequence[Segment], waits: Sequence[Event], others: Sequence[Event]
) -> list[Segment]:
    """Return segments that each end with a wait, and in which only `others` are long steps."""
    gap = _gap(waits)
    joined: list[Segment] = []
    is_open = False
    for segment in segments:
        steps = range(segment.first_step, segment.first_step + segment.steps)
        long = [event for event in others if event.step in steps]
        excess_ns = min(round(sum(event.excess_ms for event in long) * 1e6), segment.excess_ns)
        own = replace(segment, long_steps=len(long), excess_ns=excess_ns)
        joined.append(_added(joined.pop(), own) if is_open else own)
        is_open = not segment.long_steps and joined[-1].steps < gap
    # The GPU has yet to run the steps since the last wait.
    return joined[:-1] if is_open and len(joined) > 1 else joined


def _gap(waits: Sequence[Event]) -> float:
    return median(later.step - wait.step for wait, later in pairwise(waits))


def _added(first: Segment, second: Segment) -> Segment:
    sums = ("steps", "duration_ns", "long_steps", "excess_ns", "own_steps", "samples")
    return replace(first, **{name: getattr(first, name) + getattr(second, name) for name in sums})
