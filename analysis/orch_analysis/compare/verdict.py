"""Says whether the candidate is slower, faster or the same, and gathers what explains it."""

import math
from collections.abc import Iterator, Sequence

from orch_analysis.compare import timing
from orch_analysis.compare.changes import Explanation, Side, explain
from orch_analysis.compare.timing import Estimate, Interval
from orch_analysis.schema.compare import Comparison, Difference, Gate, Result, SideSummary
from orch_analysis.wording import ms, some_of

SAME_PCT = 5
"""With no limit given, two sides are the same if they differ by less than this for certain."""
_LIKE_WITH_LIKE = "Give sessions, or traces, on both sides."


def compare(base: Side, candidate: Side, limit_pct: float | None) -> tuple[Comparison, Explanation]:
    runs = [run.require_steps() for run in (*base, *candidate)]
    # Profiled steps are slower, so both sides are judged by the same kind if they can be.
    by_traces = not all(run.unprofiled for run in runs) and all(run.profiled for run in runs)
    sides = base, candidate
    (before, base_side), (after, candidate_side) = (_timed(side, by_traces) for side in sides)
    found = timing.interval(before, after)
    margin_pct = SAME_PCT if limit_pct is None else limit_pct
    result, advice = _result(found, margin_pct), None
    warnings = [] if by_traces else [change for run in runs if (change := run.late_change)]
    if base_side.is_profiled != candidate_side.is_profiled:
        warnings.append("Only one side has unprofiled steps, and profiling slows the other.")
        if result != ("improvement" if candidate_side.is_profiled else "regression"):
            result, advice = "inconclusive", _LIKE_WITH_LIKE
    elif by_traces:
        warnings.append(
            "These are profiled steps. Tracing slows the host, and so inflates its part."
        )
    gate = None if limit_pct is None else _gate(found, limit_pct, base_side, candidate_side)
    size, margin, count = abs(found.change), math.log1p(margin_pct / 100), max(map(len, sides))
    if gate == "undecided" and base_side.is_profiled != candidate_side.is_profiled:
        advice = _LIKE_WITH_LIKE
    elif gate == "undecided":
        advice = _to_settle(found, abs(found.change - margin), count)
    elif result == "inconclusive":
        # The interval must leave out zero, or lie within the margin.
        advice = advice or _to_settle(found, max(size, margin - size), count)
    explanation = explain(base, candidate, candidate_side.step_ms - base_side.step_ms)
    comparison = Comparison(
        result=result,
        change_pct=found.pct(),
        interval_pct=(found.pct(-1), found.pct(1)),
        title=_title(result, found, base_side.step_ms, candidate_side.step_ms),
        advice=advice,
        max_regression_pct=limit_pct,
        exceeds_limit=gate == "failed",
        gate=gate,
        base=base_side,
        candidate=candidate_side,
        changes=explanation.changes,
        counts=list(explanation.counts),
        differences=list(_differences(base, candidate, warnings)),
        warnings=warnings,
    )
    return comparison, explanation


def _timed(side: Side, by_traces: bool) -> tuple[Sequence[Estimate], SideSummary]:
    estimates = [
        timing.estimate(
            run.profiled if by_traces else run.unprofiled or run.profiled, run.computing
        )
        for run in side
    ]
    return estimates, SideSummary(
        sources=[run.name for run in side],
        step_ms=round(timing.mean_ms(estimates), 3),
        steps=sum(estimate.steps for estimate in estimates),
        is_profiled=by_traces or not all(run.unprofiled for run in side),
    )


def _result(found: Interval, margin_pct: float) -> Result:
    low_pct, high_pct = found.pct(-1), found.pct(1)
    if low_pct > 0 or high_pct < 0:
        return "regression" if low_pct > 0 else "improvement"
    return "same" if max(-low_pct, high_pct) <= margin_pct else "inconclusive"


def _gate(found: Interval, limit_pct: float, base: SideSummary, candidate: SideSummary) -> Gate:
    """Profiling slows a side, so it proves nothing against that side, or for the other."""
    if found.pct(-1) > limit_pct and candidate.is_profiled <= base.is_profiled:
        return "failed"
    if found.pct(1) <= limit_pct and base.is_profiled <= candidate.is_profiled:
        return "passed"
    return "undecided"


def _title(result: Result, found: Interval, base_ms: float, candidate_ms: float) -> str:
    times = f"a step went from {ms(base_ms)} to {ms(candidate_ms)}"
    interval = f"{found.pct(-1):+.1f}% to {found.pct(1):+.1f}%"
    if result == "improvement":
        interval = f"{-found.pct(1):.1f}% to {-found.pct(-1):.1f}%"
    heading = {
        "regression": f"Slower by {found.pct():.1f}%",
        "improvement": f"Faster by {-found.pct():.1f}%",
        "same": "The same",
        "inconclusive": "Inconclusive",
    }[result]
    return f"{heading} ({interval}): {times}."


def _to_settle(found: Interval, half_width: float, runs: int) -> str:
    """Return what would narrow the interval to that half width."""
    needed = max(half_width, 1e-3)
    more_runs = f"{max(math.ceil(runs * (found.half_width / needed) ** 2), runs + 1):,} runs a side"
    if found.least_half_width >= 0.9 * needed:
        return f"About {more_runs} would settle it. Longer runs would not, since runs differ."
    floor = found.least_half_width**2
    times = math.ceil((found.half_width**2 - floor) / (needed**2 - floor))
    return f"About {max(times, 2):,} times as many steps would settle it, or {more_runs}."


def _differences(base: Side, candidate: Side, warnings: list[str]) -> Iterator[Difference]:
    was, now = _setup(base), _setup(candidate)
    for name in sorted(was.keys() & now.keys()):
        if was[name] != now[name]:
            yield Difference(name=name, base=was[name], candidate=now[name])
    # A history records no setup, which is no news.
    are_recordings = all(run.digests for run in (*base, *candidate))
    if are_recordings and (alone := sorted(was.keys() ^ now.keys())):
        warnings.append(f"Recorded on one side only, and so not compared: {some_of(alone)}.")


def _setup(side: Side) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for run in side:
        for name, values in run.setup().items():
            found[name] = found.get(name, set()) | values
    return {name: "; ".join(sorted(values)) for name, values in found.items()}
