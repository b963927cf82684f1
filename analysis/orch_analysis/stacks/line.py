"""Names the lines that hold lost time, from stack samples where it is lost and where it is not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import log, sqrt
from typing import NamedTuple, Self, TypeVar

from orch_analysis.schema.stacks import Frame, Place, Role

K = TypeVar("K")

# Fewer samples than this can land on any line by chance.
_MIN_SAMPLES = 3
# The loss is proven already, so its line needs only this many standard errors.
_ERRORS = 2


class Samples(NamedTuple):
    """Stack samples of some steps."""

    counts: Mapping[Place, float]
    per_ms: float
    """How many samples a place would have if it took one millisecond of each of those steps."""
    spread: float = 1
    """A count's variance, over the count."""

    @classmethod
    def of(cls, places: Iterable[Place], step_ms: float) -> Self:
        """Return samples that were taken evenly over steps of that mean length."""
        counts = Counter(places)
        return cls(counts, max(counts.total(), 1) / step_ms)

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        counts: dict[Place, float] = defaultdict(float)
        per_ms, spread = 0.0, 1.0
        for part in parts:
            per_ms, spread = per_ms + part.per_ms, max(spread, part.spread)
            for place, count in part.counts.items():
                counts[place] += count
        return cls(counts, per_ms, spread)

    def by(self, key: Callable[[Place], K]) -> defaultdict[K, float]:
        counts: defaultdict[K, float] = defaultdict(float)
        for place, count in self.counts.items():
            counts[key(place)] += count
        return counts

    def where(self, is_wanted: Callable[[Place], bool]) -> Self:
        return self._replace(counts={p: n for p, n in self.counts.items() if is_wanted(p)})


NO_SAMPLES = Samples({}, 0)


class Line(NamedTuple):
    """A function in which more time is spent than should be, at its busiest line."""

    frame: Frame
    ms: float
    """The excess in a step."""
    share: float
    """Its share of all the excess that was sampled, from 0 to 1."""
    samples: int
    hint: str | None = None
    leaf: str | None = None
    role: Role = "rank"

    @property
    def location(self) -> str:
        return self.frame.location.replace(self.frame.file_name, self.frame.file, 1)


def function_of(frame: Frame | None) -> Frame | None:
    return frame and Frame(frame.function, frame.file)


def evidence(slow: float, slow_per_ms: float, usual: float, usual_per_ms: float) -> float:
    """Return the G statistic for a place taking more time in the slow steps than in the usual.

    That is twice the log of a likelihood ratio, or about the square of a number of standard errors.
    """
    if not usual_per_ms:
        return slow
    expected = (slow + usual) * slow_per_ms / (slow_per_ms + usual_per_ms)
    if slow <= expected:
        return 0
    rest = usual * log(usual / (slow + usual - expected)) if usual else 0
    return 2 * (slow * log(slow / expected) + rest)


def lines_of(slow: Samples, usual: Samples = NO_SAMPLES, lost_ms: float = 0) -> list[Line]:
    """Return the functions whose excess is clear, the clearest first.

    `lost_ms` is the loss a step, if it is known. Functions that cannot hold half of it between
    them are not its line.
    """
    if not slow.per_ms:
        return []
    ours, theirs = (side.by(lambda place: function_of(place.frame)) for side in (slow, usual))
    excess_ms = _excess_ms(slow, usual, lambda place: function_of(place.frame))
    scores = {f: evidence(ours[f], slow.per_ms, theirs[f], usual.per_ms) for f in excess_ms}
    # By their errors, not by time: noise on a busy line can exceed a short line's excess.
    clear = [f for f in excess_ms if scores[f] >= _ERRORS**2 * slow.spread]
    clear.sort(key=scores.__getitem__, reverse=True)
    error_ms = _ERRORS * sqrt(slow.spread * sum(ours[f] for f in clear)) / slow.per_ms
    if not clear or sum(excess_ms[f] for f in clear) + error_ms < lost_ms / 2:
        excess_ms = _by_elimination(slow, ours, lost_ms)
        clear = list(excess_ms)[:1]
    return list(_lines(slow, usual, clear, excess_ms))


def _lines(
    slow: Samples, usual: Samples, clear: list[Frame | None], excess_ms: dict[Frame | None, float]
) -> Iterator[Line]:
    """Yield the lines of these functions, as far as one that is in nobody's own code."""
    for function in clear:
        if function is None or (samples := excess_ms[function] * slow.per_ms) < _MIN_SAMPLES:
            return
        ours, theirs = (_in_function(side, function) for side in (slow, usual))
        frame = _most(_excess_ms(ours, theirs, lambda place: place.frame))
        yield Line(
            frame=frame or function,
            ms=excess_ms[function],
            share=excess_ms[function] / sum(max(ms, 0) for ms in excess_ms.values()),
            samples=round(samples),
            hint=_most(_excess_ms(ours, theirs, lambda place: place.hint)),
            leaf=_most(_excess_ms(ours, theirs, lambda place: place.leaf)),
        )


def _by_elimination(
    slow: Samples, counts: Mapping[Frame | None, float], lost_ms: float
) -> dict[Frame | None, float]:
    """Return the function that must hold most of a proven loss, with the rest under None.

    Few samples cannot prove an excess again. They can show that all other functions together take
    too little time to hold it.
    """
    if not counts or (function := _most(counts)) is None:
        return {}
    others = sum(counts.values()) - counts[function]
    # One sample is added, since none at all does not show that the time is zero.
    is_sure = others + _ERRORS * sqrt(others + 1) < lost_ms / 2 * slow.per_ms
    others_ms = others / slow.per_ms
    return {function: lost_ms - others_ms, None: others_ms} if is_sure else {}


def _in_function(samples: Samples, function: Frame) -> Samples:
    return samples.where(lambda place: function_of(place.frame) == function)


def _excess_ms(slow: Samples, usual: Samples, key: Callable[[Place], K]) -> dict[K, float]:
    theirs = usual.by(key)
    return {
        one: count / slow.per_ms - theirs[one] / (usual.per_ms or 1)
        for one, count in slow.by(key).items()
    }


def _most(amounts: Mapping[K, float]) -> K:
    return max(amounts, key=amounts.__getitem__)
