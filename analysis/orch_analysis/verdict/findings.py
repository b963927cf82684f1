"""Runs the rules, and prices what they suspect."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orch_analysis.across.job import Job
from orch_analysis.summary import Finding
from orch_analysis.verdict.comparison import PASSES, Comparison
from orch_analysis.verdict.excess import Excess
from orch_analysis.verdict.prediction import Predictor
from orch_analysis.verdict.replay import Replay
from orch_analysis.verdict.rules import (
    backward,
    busy_threads,
    communication,
    cpu_contention,
    data_loading,
    forward,
    gc,
    gpu_throttle,
    loader_capacity,
    optimizer,
    python,
    slow_gpu,
    stage_imbalance,
    untraced,
    work_imbalance,
)
from orch_analysis.verdict.suspect import Suspect

# Each rule sees only the time that those before it left unexplained, so measured causes come
# first, then those that span phases, then single phases.
RULES: Sequence[Callable[[Comparison], Suspect | None]] = (
    gc.find,
    cpu_contention.find,
    busy_threads.find,
    gpu_throttle.find,
    stage_imbalance.find,
    slow_gpu.find,
    work_imbalance.find,
    data_loading.find_stragglers,
    forward.find,
    backward.find,
    optimizer.find,
    python.find_stragglers,
    data_loading.find_alike,
    python.find_alike,
)
MIN_COST_SHARE = 0.03
SECOND_BOTTLENECK = "Fixing this alone saves less: another finding then sets the pace."


def diagnose(job: Job) -> list[Finding]:
    """Costliest first."""
    if job.alignment.failed:
        return []
    view = Comparison.of(job)
    if view is None:
        return untraced.find(job)
    findings = [*_priced(view, list(_suspects(view))), *communication.find(view)]
    if all(finding.cause != "data_loading" for finding in findings):
        findings += loader_capacity.find(view)
    return sorted(findings, key=lambda finding: -(finding.cost_ms or 0))


def _suspects(view: Comparison) -> Iterator[Suspect]:
    starved: set[int] = set()
    for rule in RULES:
        suspect = rule(view)
        if suspect is None or _may_be_core_speed(view, suspect.excess, starved):
            continue
        yield suspect
        view = view.without(suspect.excess.ms)
        if suspect.cause == "cpu_contention":
            starved.update(suspect.excess.culprits)


def _may_be_core_speed(view: Comparison, excess: Excess, starved: set[int]) -> bool:
    """A hog drives all else onto the other cores, so ranks there compute slower than its victim."""
    if view.on_gpu or not excess.peers or not starved.issuperset(excess.peers):
        return False
    own_ms, usual_ms = (view.cpu[side].mean() for side in (excess.culprits, excess.peers))
    excess_ms = excess.ms[excess.culprits].sum(axis=2).mean()
    return set(excess.phases) <= set(PASSES) and excess_ms / 2 < own_ms - usual_ms < usual_ms


def _priced(view: Comparison, suspects: Sequence[Suspect]) -> Iterator[Finding]:
    """A fault costs what it would add were it the only one; its fix saves what the rest allow."""
    if not suspects:
        return
    replay = Replay(view)
    everything = np.sum([suspect.excess.ms for suspect in suspects], axis=0)
    predictor = Predictor(view, replay, everything)
    ideal_ms = _fixed_ms(view, predictor, suspects)
    for suspect in suspects:
        excess = suspect.excess
        others = [other for other in suspects if other is not suspect]
        fixed_ms = _fixed_ms(view, predictor, [suspect]) if others else ideal_ms
        cost_ms = saving_ms = predictor.unprofiled_ms - fixed_ms
        evidence = list(suspect.evidence)
        if others:
            cost_ms = max(_fixed_ms(view, predictor, others) - ideal_ms, saving_ms)
            evidence += [SECOND_BOTTLENECK] if saving_ms < cost_ms / 2 else []
        if cost_ms < MIN_COST_SHARE * view.step_ms:
            # On crowded cores, the scheduler's whims can hide a real excess from the replay.
            cost_ms = predictor.calm_ms(everything - excess.ms) - predictor.calm_ms(everything)
        if not _matters(view, excess, cost_ms, saving_ms):
            continue
        can_predict = replay.is_exact and (view.job.is_whole or excess.pattern == "alike")
        predicted_ms = round(predictor.bounded_ms(fixed_ms, excess.ms), 2)
        yield Finding(
            cause=suspect.cause,
            cost_ms=round(cost_ms, 2),
            ranks=view.ranks(excess.culprits),
            location=suspect.location,
            predicted_step_ms=predicted_ms if can_predict else None,
            title=suspect.title,
            evidence=evidence,
            advice=suspect.advice,
        )


def _fixed_ms(view: Comparison, predictor: Predictor, fixed: Sequence[Suspect]) -> float:
    removed = sum((one.excess.ms for one in fixed if not one.frees_cores), 0 * view.time)
    if any(one.frees_cores for one in fixed):
        return predictor.uncontended_ms(removed)
    return predictor.replayed_ms(removed)


def _matters(view: Comparison, excess: Excess, cost_ms: float, saving_ms: float) -> bool:
    least_ms = MIN_COST_SHARE * view.step_ms
    # Noise comes in bursts too, so those count only if the job really waited for them.
    if excess.pattern in ("bursts", "rotating") and saving_ms < 2 * least_ms:
        return False
    return cost_ms >= least_ms and not view.may_be_victims(excess.slow, cost_ms)
