"""Decides whether a job is hung, and on which ranks."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from orch_analysis.hang.explain import Explainer, unseen_reason
from orch_analysis.hang.hardware import with_hardware
from orch_analysis.hang.ranks import RankState, rank_states
from orch_analysis.hang.roles import Roles
from orch_analysis.hang.skipped import skipped_updates
from orch_analysis.hang.waits import Blame, find_culprits, find_waits
from orch_analysis.schema.hang import HangCheck
from orch_analysis.schema.summary import RankSummary, StackGroup, Summary
from orch_analysis.stacks.code import UserCode
from orch_analysis.stacks.hints import hint_of
from orch_analysis.wording import name_ranks

# A stall is a hang once it has lasted this many of the job's longest recent steps, and at
# least a floor. The floor is higher where the job's pace is not known.
PATIENCE_STEPS = 2
MIN_PATIENCE_S = 10.0
UNKNOWN_PACE_PATIENCE_S = 15.0
_ROUTINE = ("checkpoint", "evaluation")


class Diagnosis(NamedTuple):
    summary: Summary
    settled: bool
    """False while more snapshots could change the answer."""


def diagnose(check: HangCheck) -> Diagnosis:
    """Return the diagnosis. A single round of snapshots is taken to be dumps of a job that hung."""
    live = len(check.looks) > 1
    states = _since_all_stopped(check)
    waits = find_waits(states, live=live)
    roles = Roles(states)
    blame = roles.blame(find_culprits(states, waits))
    code = UserCode(state.stack for state in states.values())
    reason, settled = _why_no_finding(blame, states, check) if live else (None, True)
    if roles.is_idle:
        reason, settled = "No hang: the job is waiting for work.", True
    findings = [Explainer(states, waits, code, live).finding(blame)] if blame and not reason else []
    last = {snapshot.rank: snapshot for snapshot in check.looks[-1]}
    if findings:
        findings[0].role = next(map(roles.role_of, findings[0].ranks), None)
        errors = {one.node or "": one.hardware for one in last.values() if one.hardware}
        findings = with_hardware(
            findings[0], errors, {r: one.node or "" for r, one in last.items()}
        )
    counts = {rank: (one.step or 0, one.skipped_updates) for rank, one in last.items()}
    findings += filter(None, [skipped_updates(counts)])
    problems = dict.fromkeys(
        problem for snapshot in check.looks[-1] for problem in snapshot.problems
    )
    summary = Summary(
        findings=findings,
        warnings=[*filter(None, [reason]), *list(problems)[:10]],
        world_size=check.world_size or max(states, default=-1) + 1,
        ranks=[_rank_summary(state, live) for state in states.values()],
        stack_groups=_stack_groups(states, code, set(findings[0].ranks if findings else ())),
    )
    return Diagnosis(summary, settled)


def overrule(summary: Summary, check: HangCheck) -> None:
    """Put the hang before the summary's own findings, if the job that was profiled is hung."""
    hang = diagnose(check).summary
    if not hang.findings or (first := hang.findings[0]).cause != "hang":
        return
    threads = [one.thread for one in check.looks[-1] if one.rank in first.ranks and one.thread]
    if summary.step_ms and threads and all(hint_of(one.stack) in _ROUTINE for one in threads):
        summary.warnings.append(
            f"The job then waited for {name_ranks(first.ranks)} at {first.location}, which looks "
            "like a checkpoint or an evaluation. If that does not end, run `orch hang`."
        )
        return
    # The history shows the hang too, as a step that has not ended.
    others = [one for one in summary.findings if not one.location or one.location != first.location]
    summary.findings, summary.stack_groups = hang.findings + others, hang.stack_groups
    summary.accounting, summary.checked = [], None


def _since_all_stopped(check: HangCheck) -> dict[int, RankState]:
    """Return the ranks' states, without the first look if the stall began while it was taken.

    A rank that was seen just before the stall would pass for one that goes on without the rest.
    """
    states = rank_states(check)
    is_mixed = any(s.stuck for s in states.values()) and any(s.advanced for s in states.values())
    if is_mixed and len(check.looks) > 2:
        return rank_states(replace(check, looks=check.looks[1:]))
    return states


def _why_no_finding(
    blame: Blame | None, states: dict[int, RankState], check: HangCheck
) -> tuple[str | None, bool]:
    """Return why a live job gets no finding, or None if it gets one, and whether that is final."""
    seen = [state for state in states.values() if not state.unseen]
    watched_s = max(
        ((s.snapshots[-1].steady_ns - s.snapshots[0].steady_ns) / 1e9 for s in seen if s.snapshots),
        default=0,
    )
    patience_s = check.patience_s or _patience_s(seen)
    stuck = [state for state in seen if state.stuck]
    if not seen:
        return "No rank could be seen, so it is not known whether the job is hung.", True
    if blame is None and (advanced := [state.rank for state in seen if state.advanced]):
        return f"No hang: the job is advancing on {name_ranks(advanced)}.", True
    if blame is None:
        doing = "computing" if len(stuck) == len(seen) else "running"
        unwatched = any(state.last and state.last.agent == "absent" for state in seen)
        hint = " To have its steps counted, use `orch profile --inject` or `orch run`." * unwatched
        return (
            f"No hang found in {watched_s:.0f} s: the job is {doing}, and no rank is kept "
            f"waiting. No step was seen to end.{hint}"
        ), not stuck or watched_s >= patience_s
    culprits = [states[rank] for rank in blame.ranks]
    stalled_s = max((state.stalled_s for state in stuck), default=0)
    has_just_arrived = len(check.looks) == 2 and any(
        s.advanced and s.communicates for s in culprits
    )
    if has_just_arrived:
        return (
            "Too soon to call it a hang: the job has only just come to a stop. Look again.",
            False,
        )
    if stalled_s >= patience_s or all(state.stopped or state.dead for state in culprits):
        return None, True
    return (
        f"Too soon to call it a hang: the job has stood still for at least {stalled_s:.0f} s, held "
        f"up by {name_ranks(blame.ranks)}, but at its pace that takes {patience_s:.0f} s. "
        "Look again later, or set --patience."
    ), False


def _patience_s(states: list[RankState]) -> float:
    steps_ns = [snapshot.longest_step_ns or 0 for state in states for snapshot in state.snapshots]
    gaps_ns = [state.recorder.longest_gap_ns or 0 for state in states if state.recorder]
    pace_s = (max(steps_ns, default=0) or max(gaps_ns, default=0)) / 1e9
    return max(MIN_PATIENCE_S, PATIENCE_STEPS * pace_s) if pace_s else UNKNOWN_PACE_PATIENCE_S


def _rank_summary(state: RankState, live: bool) -> RankSummary:
    summary = RankSummary(rank=state.rank, node=state.last.node if state.last else None)
    if state.dead:
        summary.status, summary.reason = "missing", "its process has exited"
    elif state.unseen:
        summary.status = "failed" if state.last else "missing"
        summary.reason = unseen_reason(state, live=live)
    return summary


def _stack_groups(
    states: dict[int, RankState], code: UserCode, culprits: set[int]
) -> list[StackGroup]:
    alike: dict[tuple[tuple[str, int | None], ...], list[RankState]] = defaultdict(list)
    for state in states.values():
        if state.stack:
            frames = (*state.stack, *state.stuck_loader)
            alike[tuple((frame.file_name, frame.line) for frame in frames)].append(state)
    groups = [
        StackGroup(
            ranks=[state.rank for state in group],
            stack=[frame.location for frame in reversed(group[0].stack)],
            location=own.location if (own := code.deepest(group[0].stack)) else None,
            loader_stack=[frame.location for frame in reversed(group[0].stuck_loader)],
        )
        for group in alike.values()
    ]
    return sorted(groups, key=lambda group: (culprits.isdisjoint(group.ranks), len(group.ranks)))
