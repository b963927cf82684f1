"""The histories of a run's ranks, side by side."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import HistoryDigest, HistoryOutline
from orch_analysis.reduce.outline import history_outline
from orch_analysis.schema.history import Segment
from orch_analysis.spans import Floats, Mask
from orch_analysis.wording import duration

# A span of steps is left out if orch's captures touched more than this share of it.
_MAX_OWN_SHARE = 0.05


class Histories(Mapping[int, HistoryDigest]):
    """Every rank's outline, and its whole history only when that is looked up, from `load`."""

    def __init__(
        self, outlines: Mapping[int, HistoryOutline], load: Callable[[int], HistoryDigest | None]
    ) -> None:
        self.outlines, self._load = dict(sorted(outlines.items())), load

    @classmethod
    def of(cls, ranks: Mapping[int, HistoryDigest]) -> "Histories":
        """Return the histories that hold a step."""
        return cls({r: history_outline(own) for r, own in ranks.items() if own.segments}, ranks.get)

    def __getitem__(self, rank: int) -> HistoryDigest:
        if rank not in self.outlines or (history := self._load(rank)) is None:
            raise KeyError(rank)
        return history

    def __iter__(self) -> Iterator[int]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


class RunHistory:
    """Steps and times are the slowest rank's. Ranks that train together all share them."""

    def __init__(
        self,
        ranks: Mapping[int, HistoryDigest],
        nodes: Mapping[int, str | None],
        world_size: int | None,
    ) -> None:
        """At least one rank must have made a step."""
        self.ranks = ranks if isinstance(ranks, Histories) else Histories.of(ranks)
        self.outlines = outlines = self.ranks.outlines
        self.nodes = nodes
        self.is_whole = len(self.ranks) >= (world_size or 0)
        self.on_gpu = any(outline.on_gpu for outline in outlines.values())
        self.tolerance = limits.GPU_TOLERANCE if self.on_gpu else limits.CPU_TOLERANCE
        """How much longer equal work can take."""
        self.pacer = self.ranks[min(outlines, key=lambda rank: _wholeness(outlines[rank]))]
        self.segments = self.pacer.segments
        self.lists_all_long_steps = len(self.pacer.long_steps) >= sum(
            segment.long_steps for segment in self.segments
        )
        self.step = self.pacer.step
        self.end_ns = self.segments[-1].start_ns + self.segments[-1].duration_ns
        self.duration_s = (self.end_ns - self.segments[0].start_ns) / 1e9

    def time_ns(self, step: float) -> int:
        """Return when a step began, by interpolation where the history is coarse."""
        steps, times_ns = self._clock
        return self.end_ns + round(np.interp(step, steps, times_ns))

    def step_at(self, time_ns: int) -> float:
        steps, times_ns = self._clock
        return float(np.interp(time_ns - self.end_ns, times_ns, steps))

    def age_s(self, step: float) -> float:
        return (self.end_ns - self.time_ns(step)) / 1e9

    def when(self, step: int, time_ns: int | None = None) -> str:
        """Return text such as `step 120 (14:02:11 UTC, 3.5 min before the latest step)`."""
        time_ns = time_ns or self.time_ns(step)
        age = duration(max(self.end_ns - time_ns, 0) / 1e9)
        return f"step {step:,} ({moment(time_ns):%H:%M:%S} UTC, {age} before the latest step)"

    def is_undisturbed(self, first_steps: Floats, end_steps: Floats) -> Mask:
        """Return which spans of steps orch left alone. A capture of one rank slows them all."""
        own = np.zeros(len(first_steps))
        for steps, totals in self._own_steps:
            before, after = (np.interp(edge, steps, totals) for edge in (first_steps, end_steps))
            own = np.maximum(own, after - before)
        return own <= _MAX_OWN_SHARE * (end_steps - first_steps)

    def with_steps(self, segments: list[Segment]) -> "RunHistory":
        """Return the same run, with its steps divided into other segments."""
        other = copy(self)
        other.segments = segments
        return other

    @cached_property
    def _clock(self) -> tuple[Floats, Floats]:
        steps = [*(segment.first_step for segment in self.segments), self.step]
        times_ns = [*(segment.start_ns - self.end_ns for segment in self.segments), 0]
        return np.array(steps, dtype=float), np.array(times_ns, dtype=float)

    @cached_property
    def _own_steps(self) -> list[Floats]:
        """The distinct `own_steps` of the outlines, each as a row of steps and one of totals."""
        records = {tuple(outline.own_steps) for outline in self.outlines.values()}
        return [np.array(record, dtype=float).T for record in records if record]


def _wholeness(outline: HistoryOutline) -> tuple[int, float, int]:
    """Return a key that is least for the history that best stands for the run.

    An injected agent's begins later, a dead rank's ends sooner, and only a rank that was profiled
    keeps those steps apart.
    """
    return outline.first_step, outline.pace, -len(outline.own_steps)


def moment(time_ns: int) -> datetime:
    return datetime.fromtimestamp(round(time_ns / 1e9, 3), UTC)
