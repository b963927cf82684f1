"""Holds a run's steps, stack samples and probes' readings in a bounded size.

Detail is finest at the run's start and at its present, and halves as the distance from both
doubles. So the size grows with the logarithm of the run's length, and an early change stays
visible.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Callable, NamedTuple

from orch_agent.probes.base import Row
from orch_agent.probes.registry import LEAST_LONG_NS
from orch_agent.stacks import Frame

Stack = tuple[Frame, ...]

SAMPLE_GAP_NS = 200_000_000
"""The mean time between samples in a step that is not overdue."""

# A segment spans at most this share of its distance from the run's start and from its present.
_RESOLUTION = 1 / 8
_MIN_SEGMENT_NS = 100_000_000
_COARSEN_EVERY = 32
# A step is judged by this many on each side, so that a lasting change makes no step look long.
_NEIGHBOURS = 4
_CLEAR_EXCESS_NS = 1_000_000_000
_MAX_LONG_STEPS, _NEWEST_KEPT, _LONGEST_KEPT = 256, 64, 128
_SAMPLES_PER_SEGMENT, _SAMPLES_PER_LONG_STEP, _MAX_WAITING_SAMPLES = 16, 24, 128
_PENDING_SAMPLES = 32
_OUTER_FRAMES, _INNER_FRAMES = 20, 28
_STACKS_BETWEEN_PRUNINGS = 512
# The latest captures keep segments of their own, so that no step beside them is lost with them.
_CAPTURES_KEPT_APART = 32


class Sample(NamedTuple):
    time_ns: int
    stack: Stack
    is_extra: bool
    """It was taken sooner than usual, because the step was overdue."""


# The fields of the next two are those of `orch_analysis.schema.history`, in the same order.
class Segment(NamedTuple):
    first_step: int
    steps: int
    start_ns: int
    duration_ns: int
    long_steps: int
    excess_ns: int
    own_steps: int
    stacks: Sequence[Stack]


class LongStep(NamedTuple):
    step: int
    start_ns: int
    duration_ns: int
    usual_ns: int
    gc_ns: int
    is_own: bool
    stacks: Sequence[Stack]


class _Step(NamedTuple):
    duration_ns: int
    number: int
    steps: int
    start_ns: int
    is_own: bool
    samples: Sequence[Sample]


def is_long(duration_ns: int, usual_ns: int) -> bool:
    return duration_ns - usual_ns >= min(max(usual_ns / 2, LEAST_LONG_NS), _CLEAR_EXCESS_NS)


class Record:
    """One rank's history. `gc_ns` returns the time in garbage collection between two moments."""

    def __init__(self, gc_ns: Callable[[int, int], int]) -> None:
        self.usual_ns: int | None = None
        """The median of the latest steps."""
        self._gc_ns = gc_ns
        self._segments: list[Segment] = []
        self._long_steps: list[LongStep] = []
        self._readings: list[Row] = []
        self._waiting: list[Sample] = []
        self._unjudged: deque[_Step] = deque()
        self._durations_ns: deque[int] = deque(maxlen=2 * _NEIGHBOURS + 1)
        self._frames: dict[Frame, Frame] = {}
        self._stacks: dict[Stack, Stack] = {}
        self._prune_at = _STACKS_BETWEEN_PRUNINGS
        self._coarsen_at = _COARSEN_EVERY

    def add_sample(self, time_ns: int, frames: Sequence[Frame], *, is_extra: bool = False) -> None:
        """Add a stack, outermost frame first, before the step that it fell in."""
        if len(frames) > _OUTER_FRAMES + _INNER_FRAMES:
            frames = [*frames[:_OUTER_FRAMES], *frames[-_INNER_FRAMES:]]
        if len(self._stacks) >= self._prune_at:
            self._forget_unused_stacks()
        stack = tuple(map(self._frames.setdefault, frames, frames))
        self._waiting.append(Sample(time_ns, self._stacks.setdefault(stack, stack), is_extra))
        if len(self._waiting) > _MAX_WAITING_SAMPLES:
            # The step may never end. Keep samples at even intervals, and the newest.
            kept = _evenly(
                self._waiting, self._waiting[0].time_ns, time_ns, len(self._waiting) // 2
            )
            self._waiting = list(dict.fromkeys([*kept, self._waiting[-1]]))

    def add_step(
        self, number: int, start_ns: int, end_ns: int, *, is_own: bool = False, count: int = 1
    ) -> None:
        """Add a finished step, or `count` quick ones. `is_own` says that a capture touched it."""
        samples: Sequence[Sample] = ()
        if self._waiting and self._waiting[0].time_ns < end_ns:
            samples = [s for s in self._waiting if start_ns <= s.time_ns < end_ns]
            self._waiting = [s for s in self._waiting if s.time_ns >= end_ns]
        self._unjudged.append(_Step(end_ns - start_ns, number, count, start_ns, is_own, samples))
        self._durations_ns.append((end_ns - start_ns) // count)
        self.usual_ns = sorted(self._durations_ns)[(len(self._durations_ns) - 1) // 2]
        if len(self._unjudged) > _NEIGHBOURS:
            self._file(self._unjudged.popleft(), self._segments, self._long_steps)
            if len(self._long_steps) > _MAX_LONG_STEPS:
                self._drop_shortest()
            if len(self._segments) + len(self._readings) >= self._coarsen_at:
                self._coarsen(number)

    def add_reading(self, reading: Row) -> None:
        self._readings.append(reading)

    def to_json(self, unix_ns: Callable[[int], int], *, with_stacks: bool) -> dict[str, Any]:
        """Return the history so far. The newest steps are judged by those before them alone."""
        segments, long_steps = list(self._segments), list(self._long_steps)
        for step in self._unjudged:
            self._file(step, segments, long_steps)
        # By identity, since hashing a stack visits every frame.
        waiting = self._waiting if with_stacks else []
        span_ns = (waiting[0].time_ns, waiting[-1].time_ns) if waiting else (0, 0)
        pending = [s.stack for s in _evenly(waiting, *span_ns, min(len(waiting), _PENDING_SAMPLES))]
        stacks = {id(s): s for s in chain(_stacks_in(segments, long_steps), pending) if with_stacks}
        numbers = {key: number for number, key in enumerate(stacks)}
        frames = {id(frame): frame for stack in stacks.values() for frame in stack}
        frame_numbers = {key: number for number, key in enumerate(frames)}

        def exported(entry: Any) -> Any:
            listed = [numbers[id(stack)] for stack in entry.stacks] if with_stacks else []
            return entry._replace(start_ns=unix_ns(entry.start_ns), stacks=listed)

        names = dict.fromkeys(chain.from_iterable(self._readings))
        series: dict[str, list[Any]] = {n: [row.get(n) for row in self._readings] for n in names}
        return {
            "frames": list(frames.values()),
            "stacks": [[frame_numbers[id(frame)] for frame in stack] for stack in stacks.values()],
            "segments": list(map(exported, segments)),
            "long_steps": list(map(exported, long_steps)),
            "pending": [numbers[id(stack)] for stack in pending],
            "series": {**series, "time_ns": list(map(unix_ns, series.get("time_ns", ())))},
        }

    def _file(self, step: _Step, segments: list[Segment], long_steps: list[LongStep]) -> None:
        """Add a step to the last segment or a new one, and to `long_steps` if it stands out."""
        duration_ns, number, steps, start_ns, is_own, samples = step
        usual_ns, stacks = self.usual_ns or 0, []
        if was_long := steps == 1 and is_long(duration_ns, usual_ns):
            end_ns = start_ns + duration_ns
            # A thread that holds the GIL delays a sample, which then stands for all that it missed.
            count = min(max(len(samples), duration_ns // SAMPLE_GAP_NS), _SAMPLES_PER_LONG_STEP)
            seen = [sample.stack for sample in _evenly(samples, start_ns, end_ns, count)]
            gc_ns = self._gc_ns(start_ns, end_ns)
            long_steps.append(
                LongStep(number, start_ns, duration_ns, usual_ns, gc_ns, is_own, seen)
            )
        else:
            usual_ns = duration_ns
            if samples and not is_own:
                stacks = _thinned([sample.stack for sample in samples if not sample.is_extra])
        excess_ns = duration_ns - usual_ns
        own_steps = steps * is_own
        own = Segment(number, steps, start_ns, duration_ns, +was_long, excess_ns, own_steps, stacks)
        last = segments[-1] if segments else None
        if last and last.duration_ns < _MIN_SEGMENT_NS and not _is_edge(last, own):
            segments[-1] = _joined(last, own)
        else:
            segments.append(own)

    def _drop_shortest(self) -> None:
        older = self._long_steps[:-_NEWEST_KEPT]
        older.sort(key=lambda step: (step.is_own, step.usual_ns - step.duration_ns))
        self._long_steps[:-_NEWEST_KEPT] = sorted(older[:_LONGEST_KEPT], key=lambda s: s.step)

    def _coarsen(self, now_step: int) -> None:
        def is_narrow(first: int, end: int) -> bool:
            return end - first <= _RESOLUTION * min(first, now_step - end)

        pairs = zip(self._segments, self._segments[1:])
        edges = [later.first_step for earlier, later in pairs if _is_edge(earlier, later)]
        kept = set(edges[-2 * _CAPTURES_KEPT_APART :])
        segments = self._segments[:1]
        for segment in self._segments[1:]:
            end = segment.first_step + segment.steps
            if segment.first_step not in kept and is_narrow(segments[-1].first_step, end):
                segments[-1] = _joined(segments[-1], segment)
            else:
                segments.append(segment)
        readings: list[Row] = []
        for reading in self._readings:
            if len(readings) > 1 and is_narrow(readings[-2]["step"], reading["step"]):
                readings.pop()
            readings.append(reading)
        self._segments, self._readings = segments, readings
        self._coarsen_at = len(segments) + len(readings) + _COARSEN_EVERY

    def _forget_unused_stacks(self) -> None:
        pending = chain(self._waiting, *(step.samples for step in self._unjudged))
        used = chain(_stacks_in(self._segments, self._long_steps), (s.stack for s in pending))
        self._stacks = {stack: stack for stack in {id(stack): stack for stack in used}.values()}
        self._prune_at = len(self._stacks) + _STACKS_BETWEEN_PRUNINGS
        if len(self._frames) > 4 * self._prune_at:
            self._frames = {frame: frame for stack in self._stacks for frame in stack}


def _stacks_in(segments: Iterable[Segment], long_steps: Iterable[LongStep]) -> Iterator[Stack]:
    return chain(*(one.stacks for one in segments), *(one.stacks for one in long_steps))


def _is_edge(earlier: Segment, later: Segment) -> bool:
    """Return whether a capture begins or ends between two segments."""
    return (earlier.own_steps == earlier.steps) != (later.own_steps == later.steps)


def _joined(first: Segment, second: Segment) -> Segment:
    return Segment(
        first.first_step,
        first.steps + second.steps,
        first.start_ns,
        first.duration_ns + second.duration_ns,
        first.long_steps + second.long_steps,
        first.excess_ns + second.excess_ns,
        first.own_steps + second.own_steps,
        _thinned([*first.stacks, *second.stacks]) if second.stacks else first.stacks,
    )


def _thinned(stacks: list[Stack]) -> list[Stack]:
    """Return an even selection of the samples, which keeps each stack's expected share."""
    if len(stacks) <= _SAMPLES_PER_SEGMENT:
        return stacks
    return [stacks[i * len(stacks) // _SAMPLES_PER_SEGMENT] for i in range(_SAMPLES_PER_SEGMENT)]


def _evenly(samples: Sequence[Sample], start_ns: int, end_ns: int, count: int) -> list[Sample]:
    """Return the latest sample at each of `count` evenly spaced moments, or else the first."""
    times_ns = [sample.time_ns for sample in samples]
    moments_ns = (start_ns + (i + 0.5) * (end_ns - start_ns) / count for i in range(count))
    return [samples[max(bisect_right(times_ns, at) - 1, 0)] for at in moments_ns if samples]
