"""Runs the model: observe, expect, price, test, repeat, and only then name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import hypot, sqrt

import numpy as np
from msgspec import Struct

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.reduce.digest import Part
from orch_analysis.schema.findings import Finding, Share
from orch_analysis.schema.summary import Checked
from orch_analysis.verdict import limits
from orch_analysis.verdict.causes.parallel import standing_still
from orch_analysis.verdict.causes.registry import CAUSES
from orch_analysis.verdict.explain import explain
from orch_analysis.verdict.ledger import HOST_PARTS, WORK, Ledger, only, total
from orch_analysis.verdict.loss import Fix, Loss, is_on_device
from orch_analysis.verdict.naming import join_related, name_cause
from orch_analysis.verdict.pricing import Prices
from orch_analysis.verdict.sampled import sampled_ledger
from orch_analysis.verdict.stragglers import smallest_lead_ms
from orch_analysis.verdict.uneven import uneven_losses
from orch_analysis.wording import ms

# How far off a replay is taken to be, as a share of the saving and of the step.
_SAVING_ERROR, _STEP_ERROR = 0.05, 0.005


class Verdict(Struct, kw_only=True):
    findings: list[Finding] = []
    """Costliest first."""
    unprofiled_step_ms: float | None = None
    accounting: list[Share] = []
    checked: Checked | None = None


def diagnose(job: AlignedRanks) -> Verdict:
    """Judge by the traces, or by stack samples if those blame a rank whose trace is missing."""
    if job.alignment.failed:
        return Verdict()
    traced = Ledger.of(job)
    untraced = job.digests.keys() - set(traced.ranks.tolist() if traced else ())
    sampled = _judge(sampled_ledger(job)) if untraced else Verdict()
    if traced is None or any(set(finding.ranks) <= untraced for finding in sampled.findings):
        return sampled
    return _judge(traced)


def _judge(ledger: Ledger | None) -> Verdict:
    if ledger is None or ledger.step_ms <= 0:
        return Verdict()
    uneven, rest = uneven_losses(ledger)
    prices = Prices(ledger, uneven, rest)
    losses = _costly(ledger, prices, uneven)
    losses += _shared_losses(rest, prices, losses)
    for loss in losses:
        loss.cause = loss.cause or name_cause(ledger, loss)
    losses = join_related(ledger, losses, prices)
    losses = list(_with_stages_evened(ledger, prices, losses))
    findings = [_finding(ledger, prices, loss, losses) for loss in losses]
    shares = _accounting(ledger, prices, losses)
    if still := standing_still(ledger, shares["unexplained"]):
        findings.append(still)
        shares[still.cause] = still.cost_ms or 0
        shares["unexplained"] = max(shares.pop("unexplained") - shares[still.cause], 0.0)
    adds_up = ledger.has_steps and not ledger.sampling_error_ms
    return Verdict(
        findings=sorted(findings, key=lambda finding: -(finding.cost_ms or 0)),
        unprofiled_step_ms=round(prices.unprofiled_ms, 2) if prices.has_history else None,
        accounting=[Share(name=name, ms=round(ms, 2)) for name, ms in shares.items() if adds_up],
        checked=_checked(ledger) if adds_up and not findings else None,
    )


def _costly(ledger: Ledger, prices: Prices, losses: Sequence[Loss]) -> list[Loss]:
    """Keep the losses that would slow the job were each the only one: two can hide each other."""
    least_ms = limits.FLOOR * prices.unprofiled_ms
    return [
        loss
        for loss in losses
        if _cost_ms(ledger, prices, loss, losses) >= max(least_ms, _unseen_wait_ms(ledger, loss))
    ]


def _shared_losses(rest: Ledger, prices: Prices, fixed: Sequence[Loss]) -> list[Loss]:
    found: list[Loss] = []
    for name, find in ((name, f) for name, cause in CAUSES.items() for f in cause.finders):
        if (loss := find(rest)) is None:
            continue
        loss.cause = name
        before = [*fixed, *found]
        least_ms = max(loss.floor * prices.unprofiled_ms, _unseen_wait_ms(rest, loss))
        if prices.saving_ms(loss, before) >= least_ms:
            found.append(loss)
            rest = rest.without(loss.excess, np.broadcast_to(loss.fix.removed, rest.own.shape))
    return found


def _cost_ms(ledger: Ledger, prices: Prices, loss: Loss, losses: Sequence[Loss]) -> float:
    """Return what the loss would add to a step if nothing else held the job up."""
    others = [other for other in losses if other is not loss]
    if loss.pattern == "all":
        # It was found, and is priced, with only those before it fixed.
        others = list(losses[: losses.index(loss)])
    else:
        others = [other for other in others if other.pattern != "all"]
        if ledger.on_gpu and not is_on_device(loss):
            # Hosts that only just keep up, as they do under tracing, would hide a slower one.
            peers_ms = only(ledger.own, HOST_PARTS) * ~loss.culprits[:, None, None]
            others.append(replace(loss, fix=Fix(peers_ms)))
    return max(prices.saving_ms(loss), prices.saving_ms(loss, others))


def _unseen_wait_ms(ledger: Ledger, loss: Loss) -> float:
    """Return how long the culprits stand still, which may be a wait for an unseen rank."""
    if ledger.job.is_whole or ledger.sampling_error_ms:
        return 0.0
    return float(ledger.time[:, :, Part.COMMUNICATION][loss.struck].mean())


def _with_stages_evened(ledger: Ledger, prices: Prices, losses: Sequence[Loss]) -> Iterator[Loss]:
    """Price a heavy stage as its work shared among all stages, since its layers do not vanish."""
    for loss in losses:
        if loss.cause != "stage_imbalance":
            yield loss
            continue
        evened = _spread_evenly(ledger, loss)
        others = [evened if other is loss else other for other in losses]
        if _cost_ms(ledger, prices, evened, others) >= limits.FLOOR / 2 * prices.unprofiled_ms:
            yield evened


def _spread_evenly(ledger: Ledger, loss: Loss) -> Loss:
    """Return the loss with a fix that shares its work among all ranks."""
    removed = np.broadcast_to(loss.fix.removed, ledger.own.shape)
    return replace(loss, fix=Fix(removed - removed.mean(axis=0)))


def _finding(ledger: Ledger, prices: Prices, loss: Loss, losses: Sequence[Loss]) -> Finding:
    cost_ms, saving_ms = _cost_ms(ledger, prices, loss, losses), max(prices.saving_ms(loss), 0)
    finding = explain(ledger, loss, cost_ms / prices.unprofiled_ms)
    finding.cost_ms = (
        round(cost_ms, 2) if ledger.has_steps or not ledger.sampling_error_ms else None
    )
    # A rank that was not profiled may be the next bottleneck.
    is_sure = prices.is_exact and ledger.job.is_whole
    if ledger.has_steps and not ledger.sampling_error_ms and (is_sure or loss.pattern == "all"):
        finding.predicted_step_ms = round(prices.unprofiled_ms - saving_ms, 2)
        finding.predicted_range_ms = _range_ms(ledger, prices, loss, losses)
        if saving_ms < cost_ms * (1 - _SAVING_ERROR):
            finding.evidence.append(
                f"Fixing this alone saves {ms(saving_ms)}: something else then sets the pace."
            )
    return finding


def _range_ms(
    ledger: Ledger, prices: Prices, loss: Loss, losses: Sequence[Loss]
) -> tuple[float, float]:
    """Return bounds of two standard errors, widened where a fix can be more or less thorough."""
    saving_ms = max(prices.saving_ms(loss), 0)
    predicted_ms = prices.unprofiled_ms - saving_ms
    left_ms = (total(ledger.time, WORK) - sum(one.excess.sum(axis=2) for one in losses)).max(axis=0)
    profiling_ms = ledger.step_ms - prices.unprofiled_ms
    error_ms = hypot(
        2 * float(left_ms.std()) / sqrt(len(left_ms)),
        2 * prices.history_error_ms,
        profiling_ms / 2,
        _SAVING_ERROR * saving_ms + _STEP_ERROR * predicted_ms,
    )
    outcomes_ms = [predicted_ms]
    removed = np.broadcast_to(loss.fix.removed, ledger.own.shape)
    if loss.cause == "stage_imbalance":
        outcomes_ms.append(prices.step_ms([replace(loss, fix=Fix(removed - removed.min(axis=0)))]))
    elif loss.cause == "work_imbalance":
        outcomes_ms.append(prices.step_ms([_spread_evenly(ledger, loss)]))
    elif loss.pattern == "all":
        # The ideal is seldom reached.
        outcomes_ms.append(predicted_ms + saving_ms / 2)
    low_ms, high_ms = min(outcomes_ms) - error_ms, max(outcomes_ms) + error_ms
    return round(max(low_ms, predicted_ms / 2), 2), round(min(high_ms, prices.unprofiled_ms), 2)


def _accounting(ledger: Ledger, prices: Prices, losses: Sequence[Loss]) -> dict[str, float]:
    """Divide the profiled step. Each loss is what its fix saves after those listed before it."""
    lost: dict[str, float] = {}
    for index, loss in enumerate(losses):
        name = loss.cause or ""
        lost[name] = lost.get(name, 0) + max(prices.saving_ms(loss, losses[:index]), 0)
    profiling_ms = max(ledger.step_ms - prices.unprofiled_ms, 0) if prices.has_history else 0
    left_ms = ledger.step_ms - profiling_ms - sum(lost.values())
    kept = ledger.net - sum((loss.excess for loss in losses), 0 * ledger.time)
    useful_ms = float(np.median(total(kept, ledger.useful).mean(axis=1)))
    useful_ms = min(max(useful_ms, 0), left_ms)
    shares = {"useful work": useful_ms, **lost, "unexplained": left_ms - useful_ms}
    if prices.has_history:
        shares["profiling"] = profiling_ms
    return shares


def _checked(ledger: Ledger) -> Checked:
    lead_ms = smallest_lead_ms(ledger)
    loading_ms = 0.0 if ledger.on_gpu else limits.HOST_LOADING_MS
    return Checked(
        steps=len(ledger.steps),
        duration_s=round(ledger.step_ms * len(ledger.steps) / 1e3, 3),
        causes=[name for name, c in CAUSES.items() if c.finders and c.is_measurable(ledger)],
        rank_loss_ms=None if lead_ms is None else round(lead_ms, 2),
        shared_loss_ms=round(max(limits.LARGE * ledger.step_ms, loading_ms), 2),
    )
