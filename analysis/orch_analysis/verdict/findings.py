"""Runs the rules, and prices what they suspect."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orch_analysis.across.job import Job
from orch_analysis.summary import Finding
from orch_analysis.verdict.comparison import Comparison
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
    for rule in RULES:
        if suspect := rule(view):
            yield suspect
            view = view.without(suspect.excess.ms)


def _priced(view: Comparison, suspects: Sequence[Suspect]) -> Iterator[Finding]:
    """A fault costs what it would add were it the only one; its fix saves what the rest allow."""
    if not suspects:
        return
    replay = Replay(view)
    everything = np.sum([suspect.excess.ms for suspect in suspects], axis=0)
    predictor = Predictor(view, replay, everything)
    ideal_ms = predictor.replayed_ms(everything)
    for suspect in suspects:
        excess = suspect.excess
        others = everything - excess.ms
        fixed_ms = predictor.replayed_ms(excess.ms) if others.any() else ideal_ms
        cost_ms = saving_ms = predictor.unprofiled_ms - fixed_ms
        evidence = list(suspect.evidence)
        if others.any():
            cost_ms = max(predictor.replayed_ms(others) - ideal_ms, saving_ms)
            evidence += [SECOND_BOTTLENECK] if saving_ms < cost_ms / 2 else []
        if cost_ms < MIN_COST_SHARE * view.step_ms:
            # On crowded cores, the scheduler's whims can hide a real excess from the replay.
            cost_ms = predictor.calm_ms(others) - predictor.calm_ms(everything)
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


def _matters(view: Comparison, excess: Excess, cost_ms: float, saving_ms: float) -> bool:
    least_ms = MIN_COST_SHARE * view.step_ms
    # Noise comes in bursts too, so those count only if the job really waited for them.
    if excess.pattern in ("bursts", "rotating") and saving_ms < 2 * least_ms:
        return False
    return cost_ms >= least_ms and not view.may_be_victims(excess.slow, cost_ms)
