"""Finds the ranks and the line that hold lost time, from their stack samples then and otherwise.

When one rank is late, every rank's step is long. The culprit is the one whose extra time is work.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from math import log
from statistics import fmean
from typing import NamedTuple, Self

from orch_analysis.reduce.digest import HistoryDigest, Place
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Frame

PURPOSES = ("checkpoint", "evaluation", "compilation", "gc")
"""The causes that the stacks or a timer show directly. The others only say in which phase."""

# Twice the log of a likelihood ratio, which chance reaches about once in a thousand.
_CLEAR = 10
# The least share of the lost time that one activity must hold, and of that, one function.
_MIN_SHARE, _MIN_LINE_SHARE = 0.2, 0.5


def activity(place: Place) -> Place:
    """Return what places have in common if one fault would explain both.

    Code outside the model is told apart by function, since it does unrelated things.
    """
    is_apart = place.frame and place.cause == "python"
    return place._replace(frame=_function(place.frame) if is_apart else None)


class Samples:
    """A rank's samples of some steps, and the mean length of those steps."""

    def __init__(self, places: Counter[Place], step_ms: float) -> None:
        self.places = places
        self.activities: Counter[Place] = Counter()
        """By activity, and again by each function in it, where a new one shows far sooner."""
        for place, count in self.places.items():
            for what in {activity(place), place._replace(frame=_function(place.frame))}:
                self.activities[what] += count
        self.count = self.places.total()
        self.sample_ms = step_ms / max(self.count, 1)
        """The time in a step that one sample stands for."""

    @classmethod
    def of(cls, history: HistoryDigest, indices: Iterable[int], step_ms: float) -> Self:
        return cls(Counter({history.places[i]: n for i, n in Counter(indices).items()}), step_ms)


class Contrast(NamedTuple):
    slow: Samples
    usual: Samples

    def excess_ms(self, what: Place) -> float:
        slow, usual = self
        return slow.activities[what] * slow.sample_ms - usual.activities[what] * usual.sample_ms


class Blame(NamedTuple):
    activity: Place
    ranks: list[int]
    ms: float
    """The excess in a step, on the mean of those ranks."""
    frame: Frame | None
    samples: int

    @property
    def location(self) -> str | None:
        frame = self.frame
        return frame.location.replace(frame.file_name, frame.file, 1) if frame else None


def blame(ranks: Mapping[int, Contrast], lost_ms: float, stretch: float = 1) -> list[Blame]:
    """Return the activities that hold the lost time, the largest first.

    Waits are returned only if no rank shows work. Equal work may take `stretch` times as long.
    """
    sampled = {rank: contrast for rank, contrast in ranks.items() if contrast.slow.count}
    candidates: dict[Place, set[int]] = defaultdict(set)
    clear: dict[Place, set[int]] = defaultdict(set)
    for rank, contrast in sampled.items():
        for what in contrast.slow.activities:
            if contrast.excess_ms(what) < _MIN_SHARE * lost_ms:
                continue
            candidates[what].add(rank)
            if _evidence([contrast], what, stretch) >= _CLEAR + 2 * log(len(sampled)):
                clear[what].add(rank)
                # Pooled with the others, its samples would pass for a fault that all of them share.
                clear[activity(what)].add(rank)
    found: dict[Place, Blame] = {}
    # An activity as a whole comes before its functions, and stays unless one shows more ranks.
    for what in sorted(candidates, key=lambda what: what != activity(what)):
        guilty = _guilty(sampled, what, candidates[what], clear[what], lost_ms, stretch)
        if len(guilty) > len(found[activity(what)].ranks if activity(what) in found else []):
            contrasts = [sampled[rank] for rank in guilty]
            excess_ms = sum(c.excess_ms(what) for c in contrasts) / len(contrasts)
            count = sum(c.slow.activities[what] for c in contrasts)
            frame = _frame(contrasts, activity(what))
            found[activity(what)] = Blame(activity(what), guilty, excess_ms, frame, count)
    working = [one for one in found.values() if not one.activity.may_wait]
    return sorted(working or found.values(), key=lambda one: -one.ms)


def finding_of(found: Blame | None, otherwise: str, *, is_whole: bool) -> Finding:
    """Return a finding with the cause, ranks and line. With no blame, its cause is `otherwise`."""
    if found is None:
        return Finding(cause=otherwise, cost_ms=None, ranks=[], confidence="low")
    if found.activity.may_wait:
        is_call = found.activity.cause == "communication"
        at = f" at {found.location}" if found.location else ""
        return Finding(
            cause="communication" if is_call else otherwise,
            cost_ms=None,
            ranks=found.ranks if is_whole else [],
            confidence="low",
            evidence=[
                f"Stack samples put the extra time{at}, where a rank can also wait for others or "
                "for its GPU. No rank on record was seen to work for longer."
            ],
        )
    if found.activity.cause == "stall":
        evidence = "The training thread did not run, and neither did the agent's timer."
        return Finding(
            cause="stall", cost_ms=None, ranks=found.ranks, confidence="low", evidence=[evidence]
        )
    seen = f"Stack samples put the extra time at {found.location} ({found.samples} samples)."
    return Finding(
        cause=found.activity.cause,
        cost_ms=None,
        ranks=found.ranks,
        location=found.location,
        resource="host",
        confidence="high",
        evidence=[seen] if found.location else [],
    )


def _guilty(
    ranks: Mapping[int, Contrast],
    what: Place,
    suspects: set[int],
    clear: set[int],
    lost_ms: float,
    stretch: float,
) -> list[int]:
    """Return the suspects that are clear by their own samples, and any ranks that share the fault.

    A fault on all ranks can be clear from their samples together, and on none by itself.
    """
    clear = clear & suspects
    rest = {rank: contrast for rank, contrast in ranks.items() if rank not in clear}
    if rest and len(clear) < len(suspects):
        # Ranks that chance favoured are the first to be clear, so they overstate the fault.
        fault_ms = min(lost_ms, fmean([ranks[r].excess_ms(what) for r in clear] or [lost_ms / 2]))
        is_shared = fmean(c.excess_ms(what) for c in rest.values()) >= fault_ms / 2
        if is_shared and _evidence(list(rest.values()), what, stretch) >= _CLEAR / (
            1 + bool(clear)
        ):
            # A rank with no sample there, where it would have had several, is not among them.
            clear |= {
                rank
                for rank, c in rest.items()
                if c.slow.activities[what] or lost_ms / c.slow.sample_ms < _CLEAR / 2
            }
    return sorted(clear)


def _evidence(contrasts: list[Contrast], what: Place, stretch: float) -> float:
    """Return the G statistic for the activity taking more time in a slow step than in a usual."""
    slow = sum(c.slow.activities[what] for c in contrasts)
    usual = sum(c.usual.activities[what] for c in contrasts)
    slow_rate = stretch * sum(1 / c.slow.sample_ms for c in contrasts)
    expected = (slow + usual) / (1 + sum(1 / c.usual.sample_ms for c in contrasts) / slow_rate)
    if slow <= expected:
        return 0
    rest = usual * log(usual / (slow + usual - expected)) if usual else 0
    return 2 * (slow * log(slow / expected) + rest)


def _frame(contrasts: list[Contrast], what: Place) -> Frame | None:
    """Return the busiest line of the function that holds most of the activity's excess."""
    lines: dict[Frame | None, float] = defaultdict(float)
    for slow, usual in contrasts:
        for samples, sign in (slow, 1), (usual, -1):
            for place, count in samples.places.items():
                # A collection that was timed and not sampled says nothing against any line.
                if activity(place) == what and place != Place("gc", None):
                    lines[place.frame] += sign * count * samples.sample_ms
    functions: dict[Frame | None, float] = defaultdict(float)
    for line, excess_ms in lines.items():
        functions[_function(line)] += excess_ms
    top = max(functions, key=functions.__getitem__, default=None)
    # Any line of a checkpoint is a fair answer. A collection falls wherever memory is asked for.
    least = 0 if what.cause in PURPOSES and what.cause != "gc" else _MIN_LINE_SHARE
    if top is None or functions[top] <= least * sum(ms for ms in functions.values() if ms > 0):
        return None
    return max((line for line in lines if _function(line) == top), key=lines.__getitem__)


def _function(frame: Frame | None) -> Frame | None:
    return frame and Frame(frame.function, frame.file)
