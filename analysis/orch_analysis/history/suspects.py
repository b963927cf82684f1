"""Finds the ranks whose work holds lost time, from their stack samples then and otherwise.

When one rank is late, every rank's step is long. The culprit is the one whose extra time is work.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import log
from statistics import fmean
from typing import NamedTuple

from orch_analysis.ledger.loss import Loss, Pattern
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.schema.stacks import Place
from orch_analysis.stacks.line import Line, Samples, evidence, function_of, lines_of

PURPOSES = ("checkpoint", "evaluation", "compilation", "autotuning", "gc")
"""The activities that the stacks or a timer show directly. The others only say in which phase."""

# The evidence that chance reaches about once in a thousand.
_CLEAR = 10
# The least share of the lost time that one activity must hold.
_MIN_SHARE = 0.2


class Suspect(NamedTuple):
    fault: Place
    ranks: list[int]
    ms: float
    """The excess in a step, on the mean of those ranks."""
    line: Line | None


class _Counted:
    """A rank's slow and usual samples by fault, and again by function, where one shows sooner."""

    def __init__(self, slow: Samples, usual: Samples) -> None:
        self.slow, self.usual = (side.by(_fault) | side.by(_function) for side in (slow, usual))
        self.slow_per_ms, self.usual_per_ms = slow.per_ms, usual.per_ms

    def excess_ms(self, what: Place) -> float:
        return self.slow[what] / self.slow_per_ms - self.usual[what] / self.usual_per_ms


def samples_of(history: HistoryDigest, indices: Iterable[int], step_ms: float) -> Samples:
    return Samples.of((history.places[index] for index in indices), step_ms)


def suspects(
    ranks: Mapping[int, tuple[Samples, Samples]], lost_ms: float, stretch: float = 1
) -> list[Suspect]:
    """Return what holds the lost time, the largest first, from each rank's slow and usual samples.

    Waits are returned only if no rank shows work. Equal work may take `stretch` times as long.
    """
    sampled = {rank: _Counted(*pair) for rank, pair in ranks.items() if pair[0].counts}
    candidates: dict[Place, set[int]] = defaultdict(set)
    clear: dict[Place, set[int]] = defaultdict(set)
    for rank, counted in sampled.items():
        for what in list(counted.slow):
            if counted.excess_ms(what) < _MIN_SHARE * lost_ms:
                continue
            candidates[what].add(rank)
            if _evidence([counted], what, stretch) >= _CLEAR + 2 * log(len(sampled)):
                clear[what].add(rank)
                # Pooled with the others, its samples would pass for a fault that all of them share.
                clear[_fault(what)].add(rank)
    found: dict[Place, Suspect] = {}
    # A fault as a whole comes before its functions, and stays unless one shows more ranks.
    for what in sorted(candidates, key=lambda what: what != _fault(what)):
        guilty = _guilty(sampled, what, candidates[what], clear[what], lost_ms, stretch)
        fault = _fault(what)
        if len(guilty) > len(found[fault].ranks if fault in found else []):
            excess_ms = fmean(sampled[rank].excess_ms(what) for rank in guilty)
            line = _line([ranks[rank] for rank in guilty], fault)
            found[fault] = Suspect(fault, guilty, excess_ms, line)
    working = [one for one in found.values() if not one.fault.may_wait]
    return sorted(working or found.values(), key=lambda one: -one.ms)


def loss_of(pattern: Pattern, found: Suspect | None, *, is_whole: bool) -> Loss:
    """Return a loss with the suspect's activity, ranks and line, as far as those are work."""
    loss = Loss(pattern=pattern, activity="slowdown" if pattern == "since" else "stall", ranks=[])
    if found is None:
        return loss
    if found.fault.may_wait:
        at = f" at {found.line.location}" if found.line else ""
        loss.activity = (
            "communication" if found.fault.activity == "communication" else loss.activity
        )
        loss.ranks = found.ranks if is_whole else []
        loss.evidence.append(
            f"Stack samples put the extra time{at}, where a rank can also wait for others or "
            "for its GPU. No rank on record was seen to work for longer."
        )
    elif found.fault.activity == "stall":
        loss.activity, loss.ranks = "stall", found.ranks
        loss.evidence.append("The training thread did not run, and neither did the agent's timer.")
    else:
        loss.activity, loss.ranks, loss.line = found.fault.activity, found.ranks, found.line
        loss.is_proven = True
    return loss


def _fault(place: Place) -> Place:
    """Return what places have in common if one fault would explain both.

    Code outside the model is told apart by function, since it does unrelated things.
    """
    return (
        _function(place)
        if place.activity == "python"
        else Place(place.activity, None, place.may_wait)
    )


def _function(place: Place) -> Place:
    return Place(place.activity, function_of(place.frame), place.may_wait)


def _guilty(
    ranks: Mapping[int, _Counted],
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
                if c.slow[what] or lost_ms * c.slow_per_ms < _CLEAR / 2
            }
    return sorted(clear)


def _evidence(ranks: list[_Counted], what: Place, stretch: float) -> float:
    return evidence(
        sum(one.slow[what] for one in ranks),
        sum(one.slow_per_ms for one in ranks) * stretch,
        sum(one.usual[what] for one in ranks),
        sum(one.usual_per_ms for one in ranks),
    )


def _line(pairs: list[tuple[Samples, Samples]], fault: Place) -> Line | None:
    def is_wanted(place: Place) -> bool:
        # A collection that was timed and not sampled says nothing against any line.
        return _fault(place) == fault and place != Place("gc", None)

    slow, usual = (Samples.pooled(side).where(is_wanted) for side in zip(*pairs, strict=True))
    # Any line of a checkpoint is a fair answer. A collection falls wherever memory is asked for.
    is_any_fair = fault.activity in PURPOSES and fault.activity != "gc"
    return next((one for one in lines_of(slow, usual)[:1] if is_any_fair or one.share > 0.5), None)
