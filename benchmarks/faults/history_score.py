"""Holds each verdict of the history set against its job's fault."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.faults.history import TRUTH
from benchmarks.faults.scenario import Fault
from benchmarks.faults.score import MAX_FALSE_ALARMS, Result, count, rows
from orch_analysis.schema.findings import Finding

MIN_RIGHT, MAX_STEPS_OFF = 0.95, 10
PARTS = ("cause", "ranks", "function", "step")


class HistoryResult(Result):
    @property
    def expected(self) -> list[tuple[str, list[int]]]:
        return [(TRUTH[fault.kind][0], fault.ranks) for fault in self.scenario.faults]

    @property
    def checks(self) -> dict[str, bool]:
        """Return whether each part that applies is right, in the first finding.

        A leak costs no time and so is listed last. It only has to be present.
        """
        if not self.scenario.faults:
            return {}
        (fault,) = self.scenario.faults
        cause, function = TRUTH[fault.kind]
        candidates = self.findings if cause == "memory_growth" else self.findings[:1]
        finding = next((one for one in candidates if one.cause == cause), None)
        if finding is None:
            return {"cause": False}
        checks = {"cause": True, "ranks": finding.ranks == fault.ranks}
        if function:
            lines = [finding.location or "", *filter(None, (one.location for one in self.findings))]
            checks["function"] = all(line.endswith(f" in {function}") for line in lines)
        if not fault.ramp_steps:
            checks["step"] = _is_timed_right(finding, fault)
        return checks

    @property
    def mistakes(self) -> list[str]:
        return [part for part, is_right in self.checks.items() if not is_right]

    @property
    def is_right(self) -> bool:
        """A healthy job must have no finding."""
        return not (self.mistakes if self.scenario.faults else self.findings)

    def line(self) -> str:
        job = self.scenario
        faults = " ".join(map(_describe_fault, job.faults)) or "healthy"
        found = "; ".join(map(_describe_finding, self.findings)) or "nothing"
        wrong = f" (wrong {', '.join(self.mistakes)})" if self.mistakes else ""
        return (
            f"{'ok  ' if self.is_right else 'MISS'} {self.name} {job.strategy} x{job.world_size} "
            f"{faults} -> {found}{wrong}"
        )


def _is_timed_right(finding: Finding, fault: Fault) -> bool:
    if fault.period > 1:
        return finding.every_steps is not None and (
            abs(finding.every_steps - fault.period) <= MAX_STEPS_OFF
        )
    # What has been there from the start has no `since_step`.
    return abs((finding.since_step or 0) - fault.since_step) <= MAX_STEPS_OFF


def _describe_fault(fault: Fault) -> str:
    size = f" {fault.stall_s} s" if fault.stall_s else f" {fault.size:.0%}" if fault.size else ""
    when = f"every {fault.period}" if fault.period > 1 else f"since {fault.since_step}"
    ramp = f" over {fault.ramp_steps}" if fault.ramp_steps else ""
    return f"{fault.kind}{fault.ranks}{size} {when}{ramp}"


def _describe_finding(finding: Finding) -> str:
    parts = [
        f"{finding.cause}{finding.ranks}",
        finding.cost_ms and f"{finding.cost_ms:.1f} ms",
        finding.location and f"in {finding.location.split()[-1]}",
        finding.every_steps and f"every {finding.every_steps}",
        finding.since_step and f"since {finding.since_step}",
    ]
    return " ".join(filter(None, parts))


def table(results: Sequence[HistoryResult]) -> str:
    lines = ["| Fault | Right | Cause | Ranks | Function | Step | No other finding |"]
    lines.append("|---" * 7 + "|")
    for label, some in rows(results):
        cells = [
            count([result.is_right for result in some]),
            *(count([result.checks.get(part) for result in some]) for part in PARTS),
            count([result.is_exact for result in some]),
        ]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(lines)


def missed_targets(results: Sequence[HistoryResult]) -> list[str]:
    right = [result.is_right for result in results if result.scenario.faults]
    alarms = [not result.is_right for result in results if not result.scenario.faults]
    met = {
        "right findings": fmean(right or [1]) >= MIN_RIGHT,
        "false alarms": fmean(alarms or [0]) <= MAX_FALSE_ALARMS,
    }
    return [target for target, is_met in met.items() if not is_met]
