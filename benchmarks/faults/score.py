"""Holds each run's verdict against the fault that its job was given."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Self

import msgspec
from msgspec import Struct

from benchmarks.faults.scenario import TRUTH, Scenario
from orch_analysis.merge import merge
from orch_analysis.reduce.metrics import reduce_node
from orch_analysis.reduce.rank import reduce_rank
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Summary

MAX_FALSE_ALARMS = 0.01
MAX_WRONG_LINES = 0.01
BUSY_MIN_RIGHT, BUSY_MIN_RIGHT_FUNCTION = 0.95, 0.9
# A busy job's own timing drifts with the machine, so only paced jobs have targets for the saving.
PACED_MIN_RIGHT, PACED_MAX_MEDIAN_ERROR, PACED_MIN_IN_RANGE = 0.97, 0.05, 0.9


class Measured(Struct):
    """The job's own mean step time, unprofiled, with and without its first fault."""

    faulty_ms: float
    fixed_ms: float
    rounds_ms: list[tuple[float, float]]

    @property
    def drift(self) -> float:
        """The saving error of the first half of the rounds, as a prediction of the second."""
        half = len(self.rounds_ms) // 2
        earlier_ms = fmean(fixed_ms for _, fixed_ms in self.rounds_ms[:half])
        faulty_ms, fixed_ms = map(fmean, zip(*self.rounds_ms[half:], strict=True))
        return abs(earlier_ms - fixed_ms) / (faulty_ms - fixed_ms) if faulty_ms > fixed_ms else 1.0


class Result(Struct):
    name: str
    scenario: Scenario
    findings: list[Finding]
    measured: Measured | None

    @classmethod
    def load(cls, folder: Path, *, merge_again: bool = False) -> list[Self]:
        """Read one job's folder, with a result for each of its sessions."""
        scenario = msgspec.json.decode((folder / "scenario.json").read_bytes(), type=Scenario)
        summaries = msgspec.json.decode(
            (folder / "summaries.json").read_bytes(), type=list[Summary]
        )
        if merge_again:
            summaries = [_merged_again(folder.parent, summary) for summary in summaries]
        path = folder / "measured.json"
        measured = msgspec.json.decode(path.read_bytes(), type=Measured) if path.exists() else None
        return [cls(folder.name, scenario, summary.findings, measured) for summary in summaries]

    @property
    def expected(self) -> list[tuple[str, list[int]]]:
        return [(TRUTH[fault.kind][0], fault.ranks) for fault in self.scenario.faults]

    @property
    def found(self) -> list[tuple[str, list[int]]]:
        return [(finding.cause, finding.ranks) for finding in self.findings]

    @property
    def is_right(self) -> bool:
        """Judged by the first finding; a healthy job must have none."""
        return self.found[:1] == self.expected[:1]

    @property
    def is_exact(self) -> bool:
        """Every fault, and nothing else."""
        return self.found == self.expected

    @property
    def names_function(self) -> bool | None:
        function = TRUTH[self.scenario.faults[0].kind][1] if self.scenario.faults else None
        if function is None:
            return None
        return self.is_right and (self.findings[0].location or "").endswith(f" in {function}")

    @property
    def names_wrong_line(self) -> bool | None:
        """Whether any finding names a function that has no fault. No line is no wrong line."""
        if not self.scenario.faults:
            return None
        right = tuple(f" in {TRUTH[fault.kind][1]}" for fault in self.scenario.faults)
        return any(one.location and not one.location.endswith(right) for one in self.findings)

    @property
    def is_in_range(self) -> bool | None:
        if self.measured is None:
            return None
        bounds = self.findings[0].predicted_range_ms if self.is_right else None
        return bounds is not None and bounds[0] <= self.measured.fixed_ms <= bounds[1]

    @property
    def saving_error(self) -> float | None:
        """Relative to the measured saving. A wrong or missing prediction is wholly wrong."""
        if self.measured is None:
            return None
        predicted_ms = self.findings[0].predicted_step_ms if self.is_right else None
        saved_ms = self.measured.faulty_ms - self.measured.fixed_ms
        if predicted_ms is None or saved_ms <= 0:
            return 1.0
        return abs(predicted_ms - self.measured.fixed_ms) / saved_ms

    def line(self) -> str:
        job, error = self.scenario, self.saving_error
        faults = " ".join(f"{f.kind}{f.ranks} {f.size:.0%} {f.style}" for f in job.faults)
        lines = [finding.location for finding in self.findings]
        notes = [f"wrong line in {lines}"] if self.names_wrong_line else []
        notes = notes or ["no line"] * (self.names_function is False)
        notes += [f"saving off by {error:.0%}"] if error is not None else []
        return (
            f"{'ok  ' if self.is_right else 'MISS'} {self.name} {job.strategy} {job.model} "
            f"x{job.world_size} {faults or 'healthy'} -> {self.found} {', '.join(notes)}"
        )


def _merged_again(root: Path, summary: Summary) -> Summary:
    assert summary.session
    (stored,) = root.glob(f"store/*/*/{summary.session.id}")
    digests = [reduce_rank(rank) for rank in stored.glob("rank-*")]
    return merge(digests, [reduce_node(node) for node in stored.glob("node-*")])


def rows(results: Sequence[Result]) -> list[tuple[str, Sequence[Result]]]:
    """Return the results of each kind of fault, of all faulty jobs and of the healthy ones."""
    by_label: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_label[result.scenario.label].append(result)
    healthy = by_label.pop("healthy", [])
    groups = [*by_label.items(), ("**all faulty**", _faulty(results)), ("**healthy**", healthy)]
    return [group for group in groups if group[1]]


def table(results: Sequence[Result]) -> str:
    head = "| Fault | First right | All right | Function | Wrong line | Saving error | In range |"
    return "\n".join([head, "|---" * 7 + "|", *(_row(*row) for row in rows(results))])


def missed_targets(results: Sequence[Result]) -> list[str]:
    faulty = _faulty(results)
    healthy = [result for result in results if not result.scenario.faults]
    right = _share([r.is_right for r in faulty], otherwise=1)
    met = {
        "false alarms": _share([not r.is_right for r in healthy], otherwise=0) <= MAX_FALSE_ALARMS,
        "wrong lines": _share([r.names_wrong_line for r in faulty], otherwise=0) <= MAX_WRONG_LINES,
    }
    if any(result.scenario.is_paced for result in results):
        errors = [r.saving_error for r in faulty if r.saving_error is not None]
        met["ranks and cause"] = right >= PACED_MIN_RIGHT
        met["predicted saving"] = median(errors or [0]) <= PACED_MAX_MEDIAN_ERROR
        met["range"] = _share([r.is_in_range for r in faulty], otherwise=1) >= PACED_MIN_IN_RANGE
    else:
        functions = _share([r.names_function for r in faulty], otherwise=1)
        met["ranks and cause"] = right >= BUSY_MIN_RIGHT
        met["function"] = functions >= BUSY_MIN_RIGHT_FUNCTION
    return [target for target, is_met in met.items() if not is_met]


def _share(flags: Sequence[bool | None], otherwise: float) -> float:
    known = [flag for flag in flags if flag is not None]
    return fmean(known) if known else otherwise


def _faulty(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.scenario.faults]


def count(flags: Sequence[bool | None]) -> str:
    known = [flag for flag in flags if flag is not None]
    return f"{sum(known)} of {len(known)}" if known else ""


def _row(label: str, results: Sequence[Result]) -> str:
    errors = [r.saving_error for r in results if r.saving_error is not None]
    cells = [
        label,
        count([result.is_right for result in results]),
        count([result.is_exact for result in results]),
        count([result.names_function for result in results]),
        count([result.names_wrong_line for result in results]),
        f"{median(errors):.0%}" if errors else "",
        count([result.is_in_range for result in results]),
    ]
    return f"| {' | '.join(cells)} |"
