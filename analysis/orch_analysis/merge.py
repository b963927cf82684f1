"""Merges the ranks' digests into a summary, with a verdict and warnings about its limits."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import TypeVar

from orch_analysis.align import breakdown, tables
from orch_analysis.align.flops import flops_of
from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.causes.host_bound import note_room_for_a_batch
from orch_analysis.pooling import pooled
from orch_analysis.reduce.digest import Phase, RankDigest
from orch_analysis.reduce.metrics import NodeDigest
from orch_analysis.roles.verdict import add_roles
from orch_analysis.schema.summary import FAILED, RankStatus, RankSummary, Summary
from orch_analysis.stacks.functions import top_functions
from orch_analysis.verdict.plan import Plan, plan_of
from orch_analysis.verdict.session import Verdict, diagnose, past_of
from orch_analysis.wording import capitalised, name_ranks

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_RANK_WARNINGS = 20
MIN_BLOCKED_SHARE = 0.25


def merge(
    digests: Sequence[RankDigest],
    nodes: Sequence[NodeDigest] = (),
    absent: Mapping[int, tuple[RankStatus, str]] | None = None,
) -> Summary:
    """Return the summary of one window.

    `absent` gives the status and reason of each selected rank that has no data, or only some.
    """
    everyone, others = digests, [one for one in digests if one.part and not one.part.leads]
    if len(others) < len(digests):
        digests = [one for one in digests if not one.part or one.part.leads]
    else:
        others = []
    job = AlignedRanks(digests, [node.summary for node in nodes], others)
    ranks = {rank: tables.rank_summary(job, digest) for rank, digest in job.digests.items()}
    rest = AlignedRanks(others) if others else None
    ranks |= {one.rank: tables.rank_summary(rest, one) for one in others if rest}
    for rank, (status, reason) in (absent or {}).items():
        entry = ranks.setdefault(rank, RankSummary(rank=rank))
        entry.status, entry.reason = status, reason
    times_ms = [own_ms for rank in job.digests if (own_ms := ranks[rank].step_ms) is not None]
    step_ms = round(median(times_ms), 3) if times_ms else None
    failures: list[str] = []

    def guarded(what: str, make: Callable[[], T], otherwise: T) -> T:
        try:
            return make()
        # Ranks can record anything, and a failure in one part must not lose the other parts.
        except Exception as error:
            log.debug("the summary has no %s", what, exc_info=True)
            failures.append(f"{FAILED} {what}: {error!r}. Please report this.")
            return otherwise

    past = guarded("history", lambda: past_of(job), None)
    verdict = guarded("verdict", lambda: diagnose(job, past), Verdict())
    account = verdict.account
    plan = (
        guarded("opportunities", lambda: plan_of(account, verdict.findings), Plan())
        if account
        else Plan()
    )
    sampled = pooled([digest for digest in digests if digest.has("stacks")])
    stacks = [own for digest in sampled if (own := digest.stacks)]
    operators = ((digest.rank, digest.operators) for digest in digests)
    kernels = ((digest.rank, digest.kernels) for digest in digests)
    # One slow layer on one rank would vanish in the mean of many.
    first = verdict.findings[0].ranks if verdict.findings else []
    blamed = [
        job.digests[rank]
        for rank in first
        if rank in job.digests and job.digests[rank].has("modules")
    ]
    own_ms = verdict.unprofiled_step_ms or step_ms
    summary = Summary(
        findings=verdict.findings,
        opportunities=list(plan.opportunities),
        best_step_ms=plan.best_step_ms,
        unprofiled_step_ms=verdict.unprofiled_step_ms,
        accounting=verdict.accounting,
        checked=verdict.checked,
        history=guarded("history", past.history, None) if past else None,
        warnings=guarded("caveats", lambda: [*caveats(job), *plan.warnings], []),
        world_size=job.world_size,
        step_ms=step_ms,
        ranks=[ranks[rank] for rank in sorted(ranks)],
        phases=tables.phase_spreads(list(ranks.values()), step_ms),
        collectives=guarded("collectives", lambda: tables.collective_table(job), []),
        operators=guarded("operators", lambda: tables.operator_table(operators), []),
        kernels=guarded("kernels", lambda: tables.operator_table(kernels), []),
        nodes=list(job.nodes.values()),
        python_functions=guarded("Python functions", lambda: top_functions(stacks), []),
        modules=guarded("modules", lambda: breakdown.module_tree(blamed or digests), []),
        gpu_busy_pct=breakdown.gpu_busy_pct(digests, own_ms),
        gpu_headroom=breakdown.gpu_headroom(job),
        flops=guarded("FLOPs", lambda: flops_of(digests, own_ms), None),
    )
    guarded("roles", lambda: add_roles(summary, everyone), None)
    summary.warnings[:0] = failures
    note_room_for_a_batch(summary.findings, summary.gpu_headroom)
    return summary


def caveats(job: AlignedRanks) -> list[str]:
    """Return the warnings that a reader needs in order to know how far to trust the summary."""
    return [*_from_ranks(job), *_on_steps(job), *_on_coverage(job), *_on_overhead(job)]


def _from_ranks(job: AlignedRanks) -> Iterator[str]:
    ranks_by_text: dict[str, list[int]] = defaultdict(list)
    for rank, digest in job.digests.items():
        for text in digest.warnings:
            ranks_by_text[text].append(rank)
        if digest.overhead and digest.overhead.ended_early:
            ranks_by_text[f"The capture ended early: {digest.overhead.ended_early}"].append(rank)
    for text, ranks in list(ranks_by_text.items())[:MAX_RANK_WARNINGS]:
        yield f"{capitalised(name_ranks(ranks))}: {text}"
    if (more := len(ranks_by_text) - MAX_RANK_WARNINGS) > 0:
        yield f"{more} more warnings about single ranks are left out."


def _on_steps(job: AlignedRanks) -> Iterator[str]:
    alignment = job.alignment
    if alignment.failed:
        yield (
            "The ranks cannot be aligned: they have no step in common. "
            "They were not compared, and no rank is blamed."
        )
    elif short := [r for r in alignment.numbers if alignment.rows(r, alignment.common) is None]:
        yield f"Left out of the comparison for lack of the others' steps: {name_ranks(short)}."


def _on_coverage(job: AlignedRanks) -> Iterator[str]:
    traced = [rank for rank, digest in job.digests.items() if digest.has("comms")]
    if traced and not job.is_whole and not job.has_other_roles:
        yield (
            f"Only {len(traced)} of {job.world_size or len(job.digests)} ranks have collectives "
            "on record. A wait for any other rank cannot be told from transfer time, and the "
            "slowest rank may be among them."
        )
        if (blocked := _least_blocked_share(job)) >= MIN_BLOCKED_SHARE:
            yield (
                f"Every rank on record stands still in collectives for {blocked:.0%} of a step or "
                "more, and may be waiting for one that is not. Profile all ranks to find out."
            )
    elif (
        len(traced) > 1
        and not job.has_other_roles
        and not job.alignment.failed
        and not job.is_matched()
    ):
        share = 1 - job.matched_share(slice(None))
        yield (
            f"{share:.0%} of the time in communication could not be matched across ranks, "
            "so waiting is not told from transfer, and step times are not predicted."
        )


def _least_blocked_share(job: AlignedRanks) -> float:
    tables = (d.steps.phase_ns for d in job.digests.values() if d.steps)
    shares = [t[:, Phase.COMMUNICATION].sum() / max(t.sum(), 1) for t in tables if t is not None]
    return float(min(shares, default=0))


def _on_overhead(job: AlignedRanks) -> Iterator[str]:
    known = {r: d.overhead.recovered for r, d in job.digests.items() if d.overhead}
    slowed = [rank for rank, recovered in known.items() if recovered is False]
    if len(slowed) > len(known) / 2:
        yield (
            f"Steps on {name_ranks(slowed)} had not returned to their earlier speed "
            "when the session ended."
        )
