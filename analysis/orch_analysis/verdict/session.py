"""Gives the verdict on a session: its findings, where a step goes, and what was checked."""

from msgspec import Struct

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.causes.registry import CAUSES
from orch_analysis.history.memory import Seen
from orch_analysis.history.past import Past
from orch_analysis.history.run import Histories, RunHistory
from orch_analysis.ledger import limits
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.ledger.sampled import sampled_ledger
from orch_analysis.pooling import pooled
from orch_analysis.schema.findings import Finding, Share
from orch_analysis.schema.summary import Checked
from orch_analysis.stacks.picks import Contrast, Pick
from orch_analysis.verdict.account import Account
from orch_analysis.window.stragglers import smallest_lead_ms

# A loss lengthens the step of which it must be a share, and noise can hide a little of it.
_MARGIN = 1.25


class Verdict(Struct, kw_only=True):
    findings: list[Finding] = []
    unprofiled_step_ms: float | None = None
    accounting: list[Share] = []
    checked: Checked | None = None
    account: Account | None = None


def past_of(job: AlignedRanks) -> Past | None:
    """Return the run up to the session, if the ranks' agents kept its history."""
    digests = job.digests
    outlines = {rank: own.history for rank, own in job.outlines.items() if own.history}
    if not outlines:
        return None
    histories = Histories(outlines, lambda rank: digests[rank].history)
    run = RunHistory(histories, {rank: d.node for rank, d in digests.items()}, job.world_size)
    traced = (d.steps for d in digests.values() if d.steps and d.has("device"))
    steps_ms = [float((steps.end_ns - steps.start_ns).mean()) / 1e6 for steps in traced]
    gpus = (gpu for node in job.nodes.values() for gpu in node.gpus)
    free_bytes = {
        r: s.min for gpu in gpus if (s := gpu.metrics.get("memory_free_bytes")) for r in gpu.ranks
    }
    seen = {rank: Seen(d.kept_bytes, free_bytes.get(rank)) for rank, d in digests.items()}
    return Past(run, seen, max(steps_ms, default=float("inf")), has_roles=job.has_other_roles)


def diagnose(job: AlignedRanks, past: Past | None = None) -> Verdict:
    account = _account(job, past)
    findings, shares_ms = account.findings(), account.shares_ms()
    return Verdict(
        findings=findings,
        account=account,
        unprofiled_step_ms=round(account.step_ms, 2) if account.pace else None,
        accounting=[Share(name=name, ms=round(ms, 2)) for name, ms in shares_ms.items()],
        checked=_checked(account.window.ledger)
        if account.window and shares_ms and not findings
        else None,
    )


def _account(job: AlignedRanks, past: Past | None) -> Account:
    """Judge by the traces, or by stack samples if those blame a rank whose trace is missing."""
    if job.alignment.failed:
        return Account(past)
    traced = Ledger.of(job)
    if untraced := job.digests.keys() - set(traced.ranks.tolist() if traced else ()):
        sampled = Account(past, sampled_ledger(job))
        blamed = (loss.ranks for loss in sampled.losses if loss.cells)
        if traced is None or any(set(ranks) <= untraced for ranks in blamed):
            return sampled
    return Account(past, traced)


def _checked(ledger: Ledger) -> Checked:
    causes = [cause for cause in CAUSES.values() if cause.is_measurable(ledger)]
    lead_ms = smallest_lead_ms(ledger)
    least_ms = limits.LARGE * ledger.step_ms + max(cause.allowed_ms for cause in causes)
    return Checked(
        steps=len(ledger.steps),
        duration_s=round(ledger.step_ms * len(ledger.steps) / 1e3, 3),
        causes=[cause.name for cause in causes],
        rank_loss_ms=None if lead_ms is None else round(lead_ms * _MARGIN, 2),
        shared_loss_ms=round(least_ms * _MARGIN, 2),
        busy_line=None if ledger.on_gpu else _busy_line(ledger),
    )


def _busy_line(ledger: Ledger) -> str | None:
    """Return a line outside the model that holds most samples, although no loss lies there."""
    outline = ledger.job.outlines[ledger.digests[0].rank]
    if outline.activities_ns.get("python", 0) <= sum(outline.activities_ns.values()) / 2:
        return None
    picks = [Pick(digest.stacks) for digest in pooled(ledger.digests) if digest.stacks]
    lines = Contrast(picks).in_activity("python")
    return next((line.location for line in lines if line.ms > ledger.step_ms / 2), None)
