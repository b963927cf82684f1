"""Widens the summary of a job's leading role to one verdict on all of its roles."""

from collections import Counter
from collections.abc import Sequence

from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.roles import serving
from orch_analysis.roles.blame import RoleBlame
from orch_analysis.roles.grid import Grid
from orch_analysis.roles.holdups import Holdups
from orch_analysis.roles.lanes import role_summaries
from orch_analysis.roles.lines import outside_the_model
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.roles import IDLE
from orch_analysis.schema.stacks import Place
from orch_analysis.schema.summary import Summary

# What a wait for something outside the traced ranks can pass for, where it has no line.
_LOOK_ALIKES = ("communication", "host_bound", "pipeline_bubble", "python", "slowdown", "stall")
_LEAST_BUSY_S = 0.2
NO_STACKS = "Roles are judged by stack samples, and there are none. Waits may be taken for work."


def add_roles(summary: Summary, digests: Sequence[RankDigest]) -> None:
    names = {digest.rank: digest.part.role for digest in digests if digest.part}
    if (grid := Grid.of(digests)) is None:
        summary.warnings += [NO_STACKS] * (len(set(names.values())) > 1)
    elif grid.trains:
        holdups = Holdups(grid)
        _add_holdups(summary, holdups, grid)
        step_ms = summary.unprofiled_step_ms or summary.step_ms
        summary.roles = role_summaries(grid, summary.nodes, step_ms, holdups.held)
        working = (one.samples(one.works & ~holdups.held) for one in grid.leaders)
        own = outside_the_model(
            grid.leaders, sum(working, Counter[Place]()), grid.ticks, step_ms, "the time"
        )
        _add(summary, [] if _is_gpu_unseen(summary, digests) else list(own))
    else:
        _add_serving(summary, grid, digests)
    for finding in (*summary.findings, *summary.opportunities):
        if len(set(names.values())) > 1 and finding.ranks:
            finding.role = finding.role or names.get(finding.ranks[0])


def _add_holdups(summary: Summary, holdups: Holdups, grid: Grid) -> None:
    """Put the waits for other roles in place of their symptoms, and price the rest by the batch."""
    blames = (RoleBlame(holdups, grid.roles[role], own) for role, own in holdups.by_role().items())
    if not (found := [blame.finding() for blame in blames]):
        return
    update_ms = summary.unprofiled_step_ms or summary.step_ms
    own = _without_waits(summary.findings, holdups.waiting_lines())
    # The trace counts the waits as time outside the model, on all trainers.
    own = [
        one for one in own if one.cause not in _LOOK_ALIKES or len(one.ranks) < len(grid.leaders)
    ]
    updates = holdups.updates / holdups.steps
    for finding in (*own, *summary.opportunities):
        finding.cost_ms = finding.cost_ms and round(finding.cost_ms * updates, 2)
        fixed_ms, finding.predicted_range_ms = finding.predicted_step_ms, None
        saving_ms = (update_ms - fixed_ms) * updates if update_ms and fixed_ms else None
        is_saved = saving_ms is not None and holdups.is_in_turn
        finding.predicted_step_ms = (
            round(holdups.step_ms - (saving_ms or 0), 2) if is_saved else None
        )
    summary.findings = own
    _add(summary, found)
    _set_step(summary, round(holdups.step_ms, 2) if holdups.updates else None)


def _add_serving(summary: Summary, grid: Grid, digests: Sequence[RankDigest]) -> None:
    found = serving.findings(grid, is_gpu_unseen=_is_gpu_unseen(summary, digests))
    step_ms = serving.step_ms(grid)
    summary.roles = role_summaries(grid, summary.nodes, step_ms, None)
    lead = next(role for role in summary.roles if role.name == grid.leaders[0].part.role)
    if lead.busy_pct / 100 * lead.window_s < _LEAST_BUSY_S:
        summary.warnings.insert(0, IDLE)
        found = []
    if lead.busy_pct < 100 * (1 - limits.FLOOR):
        # The trace and the history count the time between requests, so their prices do not hold.
        own = _without_waits(summary.findings, serving.idle_lines(grid))
        summary.findings = [one for one in own if one.cause not in _LOOK_ALIKES]
        for finding in (*summary.findings, *summary.opportunities):
            finding.predicted_step_ms = finding.predicted_range_ms = None
        _set_step(summary, step_ms)
    if found:
        # A trace misses what a line takes between the forward passes of one step.
        summary.findings = [
            one
            for one in summary.findings
            if one.cause != "python" or len(one.ranks) < len(grid.leaders)
        ]
    _add(summary, found)


def _is_gpu_unseen(summary: Summary, digests: Sequence[RankDigest]) -> bool:
    on_gpu = any(node.gpus for node in summary.nodes) or any(d.lacks_kernels for d in digests)
    return on_gpu and not any(digest.gpu for digest in digests)


def _add(summary: Summary, found: list[Finding]) -> None:
    """Add the findings whose function is not named yet, and put all in the order of their cost."""
    named = {(_function(one), *one.ranks) for one in summary.findings}
    new = [one for one in found if (_function(one), *one.ranks) not in named]
    if new:
        summary.accounting, summary.checked = [], None
        summary.findings = sorted([*new, *summary.findings], key=lambda one: -(one.cost_ms or 0))


def _without_waits(findings: list[Finding], lines: set[str]) -> list[Finding]:
    return [
        one
        for one in findings
        if (one.location not in lines if one.location else one.cause not in _LOOK_ALIKES)
        and one.cause not in ("communication", "role_wait")
    ]


def _function(finding: Finding) -> str:
    return (finding.location or "").rpartition(" in ")[2]


def _set_step(summary: Summary, step_ms: float | None) -> None:
    """Give the job another step than the traced one, and drop the figures that rested on that."""
    summary.step_ms = step_ms
    summary.unprofiled_step_ms = summary.best_step_ms = summary.gpu_busy_pct = None
    summary.accounting, summary.checked = [], None
