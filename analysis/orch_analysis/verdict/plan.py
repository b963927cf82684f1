"""Prices a job's opportunities, each alone and all together with its findings."""

from collections.abc import Sequence
from typing import NamedTuple

from orch_analysis.ledger.cells import Cells
from orch_analysis.opportunities.base import Opportunity, described
from orch_analysis.opportunities.precision import TF32, without_fp32
from orch_analysis.opportunities.registry import OPPORTUNITIES
from orch_analysis.opportunities.stages import Stages
from orch_analysis.schema.findings import Finding
from orch_analysis.verdict.account import Account
from orch_analysis.verdict.window import Window
from orch_analysis.wording import number

LEAST_SHARE = 0.05
"""The least share of a step that an opportunity must save, alone or after the others."""
# Savings that follow from the cost model were within this share of the measured ones.
_ERROR = 0.3
NO_SHAPES = (
    "The trace has no shapes, so FLOP/s are unknown, and attention, matrix sizes and activation "
    "checkpointing were not looked at. Record it with `--shapes`, or `record_shapes=True`."
)


class Plan(NamedTuple):
    opportunities: Sequence[Finding] = ()
    best_step_ms: float | None = None
    warnings: Sequence[str] = ()


def plan_of(account: Account, findings: Sequence[Finding]) -> Plan:
    window = account.window
    if window is None or window.ledger.sampling_error_ms or not window.ledger.has_steps:
        return Plan()
    now = done = Stages.of(window.ledger)
    offered: Sequence[Opportunity] = OPPORTUNITIES
    if any(cells.cause == "precision" for cells in window.cells):
        done = now.after(without_fp32) or now
        offered = tuple(one for one in offered if one is not TF32)
    found: list[Finding] = []
    for opportunity in offered:
        if (alone := now.after(opportunity.propose)) is None:
            continue
        cells, later = alone.cells_since(now), done.after(opportunity.propose) or done
        saving_ms = window.saving_ms(cells)
        was_ms, is_ms = (
            account.step_ms - window.saving_ms(s.cells_since(now)) for s in (done, later)
        )
        if saving_ms >= LEAST_SHARE * account.step_ms or was_ms - is_ms >= LEAST_SHARE * was_ms:
            found.append(_finding(account, opportunity, alone, cells, saving_ms, was_ms - is_ms))
            done = later
    found.sort(key=lambda one: (one.predicted_step_ms or 0, -(one.cost_ms or 0)))
    is_priced = all(one.predicted_step_ms or one.since_step or not one.cost_ms for one in findings)
    lacks_shapes = now.work and not any(o.shapes for w in now.work.values() for o in w.operations)
    return Plan(
        found,
        round(_best_ms(account, window, now, done), 2) if is_priced else None,
        [NO_SHAPES] if lacks_shapes and found else [],
    )


def _best_ms(account: Account, window: Window, now: Stages, done: Stages) -> float:
    """Return the step with every fix. The opportunities shorten what the findings' fixes leave."""
    fixed = [cells for cells in window.cells if cells.cause != "precision"]
    left = (window.ledger.own - sum(cells.removed for cells in fixed)).clip(min=0)
    fixed += [*window.prices.passing, done.cells_since(now, left)]
    saved_ms = window.prices.usual_ms - window.prices.step_ms(fixed)
    lasting = (one for one in account.losses if one.matters and one.pattern != "once")
    saved_ms += sum(account.saving_ms(loss) or 0 for loss in lasting if loss.cells is None)
    return max(account.step_ms - saved_ms, account.step_ms * 0.01)


def _finding(
    account: Account,
    opportunity: Opportunity,
    after: Stages,
    cells: Cells,
    saving_ms: float,
    later_ms: float,
) -> Finding:
    """`later_ms` is what it saves once the opportunities before it are taken."""
    proposal, operation, step_ms = after.proposal, after.operation, account.step_ms
    assert proposal and operation
    fixed_ms, error_ms = step_ms - saving_ms, _ERROR * saving_ms
    evidence = [*proposal.evidence]
    if not any(described(operation) in sentence for sentence in evidence):
        evidence.append(f"The largest gain is in {described(operation)}.")
    if saving_ms < LEAST_SHARE * step_ms:
        evidence.append(f"Once the other fixes are made, it saves {number(later_ms)} ms.")
    return Finding(
        cause=opportunity.cause,
        cost_ms=round(max(saving_ms, later_ms), 2),
        ranks=after.ledger.ranks[cells.culprits].tolist(),
        location=proposal.frame.location if proposal.frame else None,
        predicted_step_ms=round(fixed_ms, 2),
        predicted_range_ms=(
            round(max(fixed_ms - error_ms, fixed_ms / 2), 2),
            round(fixed_ms + error_ms, 2),
        ),
        title=proposal.title,
        evidence=evidence,
        advice=proposal.advice,
        resource="device",
        operator=operation.name,
        confidence="low",
    )
