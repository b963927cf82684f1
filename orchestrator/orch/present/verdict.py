"""Words a summary's verdict, the same way for the terminal, Markdown and the report."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

from orch_analysis.schema.findings import Finding, Share
from orch_analysis.schema.history import History, HistoryMark
from orch_analysis.schema.memory import GpuMemory, label
from orch_analysis.schema.records import STEP_CUT
from orch_analysis.schema.roles import IDLE
from orch_analysis.schema.summary import FAILED, Summary
from orch_analysis.wording import byte_size, counted, duration, ms, number, numbered, some_of

# Half of this is what launching, waiting for peers and a loop's own code take in a healthy job.
_MUCH = 0.2
# Two measures of a step that are further apart than this share need a reason.
_APART = 0.1
_INNER_FRAMES, _OWN_FRAMES = 4, 4
_MEMORY_COUNTS = {"tensors": " in tensors at their peak", "all": " in use", None: ""}
MOMENTS = {
    "error": "at the error",
    "peak": "at the recorded peak",
    "snapshot": "at the snapshot",
    "step": "at a step's peak",
}


class ShownStack(NamedTuple):
    title: str
    frames: list[str]
    location: str | None
    is_blamed: bool

    def parts(self, most: int) -> list[tuple[bool, list[str]]]:
        """Return runs of frames, and whether to show each. The user's own line always shows."""
        own = self.frames.index(self.location) if self.location in self.frames else 0
        kept = {*range(most if own + _OWN_FRAMES <= most else _INNER_FRAMES)}
        kept.update(range(own, own + _OWN_FRAMES))
        runs = groupby(enumerate(self.frames), lambda pair: pair[0] in kept)
        return [(is_shown, [frame for _, frame in run]) for is_shown, run in runs]


class Breakdown(NamedTuple):
    """A mean step by what it goes on, and how the profiled steps differed from it."""

    title: str
    shares: list[Share]
    note: str


class Vital(NamedTuple):
    """One of the figures at the top of a report. `share` fills a meter."""

    label: str
    value: str
    unit: str
    about: str
    share: float | None = None


def status_of(summary: Summary) -> Literal["complete", "partial", "failed"]:
    """Return the status of a session with this summary, which also decides the exit status."""
    statuses = {rank.status for rank in summary.ranks}
    if statuses and statuses <= {"failed", "missing"}:
        return "failed"
    return "complete" if statuses <= {"ok"} else "partial"


def blamed_ranks(summary: Summary) -> list[int]:
    """Return the ranks that findings single out. A finding about every rank singles none out."""
    culprits = (f.ranks for f in summary.findings if len(f.ranks) < len(summary.ranks))
    # The findings take turns, so that each has a rank among the first few.
    return [rank for turn in zip_longest(*culprits) for rank in turn if rank is not None]


def notable_ranks(summary: Summary) -> list[int]:
    """Return the blamed ranks, followed by those that are outliers in some phase."""
    outliers = [rank for spread in summary.phases.values() for rank in spread.outliers]
    return list(dict.fromkeys([*blamed_ranks(summary), *outliers]))


def rank_count(summary: Summary) -> int:
    """Return how many ranks the job has, measured or not."""
    return max(summary.world_size or 0, len(summary.ranks))


def title(finding: Finding) -> str:
    cause = finding.cause.replace("_", " ")
    return finding.title or f"{cause.capitalize()} on {numbered('rank', finding.ranks)}."


def nodes(finding: Finding, summary: Summary) -> str | None:
    """Return the nodes and pods of a finding's ranks, unless they are the whole job's."""
    places = {
        rank.rank: f"{rank.node} (pod {rank.pod})" if rank.pod else rank.node
        for rank in summary.ranks
        if rank.node
    }
    own = list(dict.fromkeys(places[rank] for rank in finding.ranks if rank in places))
    return some_of(own) if 0 < len(own) < len(set(places.values())) else None


def is_total(finding: Finding, summary: Summary) -> bool:
    """Return whether the cost is of a whole trace with no steps.

    Versions that stored no confidence priced only steps.
    """
    return summary.step_ms is None and finding.confidence is not None


def cost(finding: Finding, summary: Summary) -> str | None:
    if finding.cost_ms is None:
        return None
    cost = f"{number(finding.cost_ms)} ms {'in all' if is_total(finding, summary) else 'a step'}"
    if finding.every_steps:
        cost += f" on average: it strikes every {finding.every_steps:,} steps"
    elif finding.since_step is not None:
        cost += f" on average. It began at step {finding.since_step:,}"
    cost += ". This is a rough figure." if finding.confidence == "low" else "."
    if finding.predicted_step_ms is None:
        return cost
    cost += f" Fixed, a step should take {number(finding.predicted_step_ms)} ms"
    if finding.predicted_range_ms is None:
        return f"{cost}."
    low, high = map(number, finding.predicted_range_ms)
    now_ms = summary.unprofiled_step_ms or summary.step_ms or 0
    return f"{cost} ({low} to {high}), down from {number(now_ms)}."


def plan(summary: Summary) -> str:
    """Return the heading of the opportunities, with the step that all fixes would leave."""
    now, best_ms = number(summary.unprofiled_step_ms or summary.step_ms), summary.best_step_ms
    is_several = len(summary.findings) + len(summary.opportunities) > 1
    together = f", and {number(best_ms)} ms with all" * bool(is_several and best_ms)
    return f"The step of {now} ms would take about this with each fix{together}:"


def breakdown(summary: Summary) -> Breakdown | None:
    """Return the accounting without the profiler's share, so that it adds up to the job's step."""
    if not (own := [share for share in summary.accounting if share.name != "profiling"]):
        return None
    usual_ms, whole_ms = summary.unprofiled_step_ms, sum(share.ms for share in own)
    if usual_ms is None or summary.step_ms is None:
        return Breakdown(f"A mean step of {number(whole_ms)} ms, with the profiler on", own, "")
    if whole_ms > usual_ms * (1 + _APART / 10):
        note = f"The profiled steps met a stall. A usual step takes {number(usual_ms)} ms."
        return Breakdown(f"A mean step of {number(whole_ms)} ms in the window", own, note)
    note = ""
    if summary.step_ms < usual_ms * (1 - _APART):
        note = (
            f"The profiled steps took only {number(summary.step_ms)} ms: "
            "what makes a mean step longer lay outside them."
        )
    return Breakdown(f"A mean step of {number(usual_ms)} ms, with no profiler", own, note)


def accounting(summary: Summary) -> str | None:
    found = breakdown(summary)
    return f"{found.title}: {shares(found.shares)}. {found.note}".strip() if found else None


def checks(summary: Summary) -> list[str]:
    """With no finding, say what would have been found."""
    return (
        [] if summary.findings else [*_checked_window(summary), *_checked_history(summary.history)]
    )


def shares(accounting: list[Share]) -> str:
    return ", ".join(f"{share.name.replace('_', ' ')} {number(share.ms)}" for share in accounting)


def describe_mark(mark: HistoryMark) -> str:
    is_change = mark.kind in ("slower", "faster")
    what = f"{ms(mark.ms)} a step {mark.kind}" if is_change else f"{duration(mark.ms / 1000)} lost"
    cause = f" ({mark.cause.replace('_', ' ')})" if mark.cause else ""
    return f"step {mark.step:,}: {what}{cause}"


def _checked_history(history: History | None) -> list[str]:
    if history is None or history.step_ms is None:
        return []
    steps = counted(sum(point.steps for point in history.points), "step")
    text = f"The history of {steps} was checked for slowdowns, stalls and what recurs."
    if len(history.accounting) > 1:
        text += f" A mean step, in ms: {shares(history.accounting)}."
    return [text]


def _checked_window(summary: Summary) -> list[str]:
    if (checked := summary.checked) is None:
        return []
    what = ", ".join(checked.causes).replace("_", " ")
    shown = f"{number(checked.shared_loss_ms)} ms a step lost to any of these"
    if checked.rank_loss_ms is not None:
        shown += f", or {number(checked.rank_loss_ms)} ms by which one rank holds up the others,"
    window = f"{counted(checked.steps, 'step')} ({number(checked.duration_s)} s)"
    return [f"Checked over {window} for: {what}. About {shown} would have shown."]


def no_finding(summary: Summary) -> str:
    """Return the headline of a summary with no finding. It claims no more than was measured."""
    if summary.memory:
        return memory_headline(summary.memory)
    if summary.stack_groups and summary.warnings:
        # The first warning of a hang check says why it blames no rank.
        return summary.warnings[0]
    if summary.warnings and summary.warnings[0].startswith(f"{FAILED} verdict"):
        return "No verdict: the analysis failed."
    if IDLE in summary.warnings:
        return f"No verdict: {IDLE[0].lower()}{IDLE[1:]}"
    if summary.roles and not summary.accounting:
        return "No role holds the job up, and no line outside the model holds much of its time."
    followers = {rank for role in summary.roles for rank in role.ranks}
    timed = [rank for rank in summary.ranks if rank.step_ms is not None]
    if not timed:
        return "No finding."
    if len(followers.union(rank.rank for rank in timed)) < rank_count(summary):
        # Imported here because it loads the whole analysis, which `orch show` seldom needs.
        from orch_analysis.merge import MIN_BLOCKED_SHARE

        shares = [r.phases.communication_ms / r.step_ms for r in timed if r.phases and r.step_ms]
        if min(shares, default=0) >= MIN_BLOCKED_SHARE:
            return "No verdict: the ranks that were measured spend much of a step in collectives."
        return "Nothing stands out in the ranks that were measured."
    if any(STEP_CUT in (rank.overhead.ended_early or "") for rank in timed if rank.overhead):
        return (
            "No verdict: a step did far more work than those before it, as an evaluation does, "
            "and ended the trace. Nothing stands out before it."
        )
    if not any(rank.phases for rank in timed):
        return "No finding, but without a torch trace a slow rank can go unseen."
    if summary.checked and summary.checked.busy_line:
        return f"No cause was found, but most of the time is spent at {summary.checked.busy_line}."
    shares_ms = {share.name: share.ms for share in summary.accounting if share.name != "profiling"}
    if (share := shares_ms.get("unexplained", 0) / (sum(shares_ms.values()) or 1)) >= _MUCH:
        return f"No cause was found, but {share:.0%} of a step is unexplained."
    if summary.opportunities:
        return "No time is lost, but the GPU does more work than it needs to."
    return "Nothing stands out."


def memory_headline(memory: GpuMemory) -> str:
    """Return what to say of GPU memory where there is no finding."""
    fullest = max(memory.ranks, key=lambda one: one.held_bytes)
    largest = max(fullest.held, key=fullest.held.__getitem__, default=None)
    most = f", and the largest part is {label(largest)}" if largest else ""
    held = byte_size(fullest.held_bytes)
    return f"Rank {fullest.rank} holds {held} {MOMENTS[fullest.moment]}{most}."


def extent(summary: Summary) -> list[str]:
    """Return the job, ranks and steps that the summary covers."""
    seen = sum(rank.status in ("ok", "partial") for rank in summary.ranks)
    total = rank_count(summary)
    is_short = seen < total and bool(summary.ranks)
    parts = [f"Job {summary.session.job}"] if summary.session else []
    if total:
        parts.append(f"{seen:,} of " * is_short + counted(total, "rank"))
    if steps := {step for rank in summary.ranks for step in rank.steps}:
        parts.append(numbered("step", steps))
    return parts


def coverage(summary: Summary) -> str:
    """Return one sentence on what the summary covers, with its main figures."""
    parts = extent(summary)
    if summary.step_ms is not None:
        parts.append(f"{number(summary.step_ms)} ms a step")
    if summary.unprofiled_step_ms is not None:
        parts[-1] += f" while profiled and {number(summary.unprofiled_step_ms)} ms otherwise"
    if summary.gpu_busy_pct is not None:
        parts.append(f"GPU {summary.gpu_busy_pct:.0f}% busy")
    if summary.flops and summary.flops.peak_pct is not None:
        parts.append(f"MFU {summary.flops.peak_pct:.1f}%")
    if room := summary.gpu_headroom:
        used = f"{number(room.used_bytes / 1e9)} of {byte_size(room.total_bytes)}"
        parts.append(f"GPU memory {used}{_MEMORY_COUNTS[room.counts]}")
    return f"{', '.join(parts)}." if parts else ""


def vitals(summary: Summary) -> list[Vital]:
    """Return the figures of `coverage`, to be set large."""
    found, own_ms = [], summary.unprofiled_step_ms
    if summary.step_ms is not None:
        about = f"{number(summary.step_ms)} ms " * bool(own_ms) + "while profiled"
        found.append(Vital("A mean step", number(own_ms or summary.step_ms), "ms", about))
    if (pct := summary.gpu_busy_pct) is not None:
        about = "of a step" + ", apart from collectives" * bool(summary.collectives)
        found.append(Vital("GPU busy", f"{pct:.0f}", "%", about, pct / 100))
    if summary.flops and (pct := summary.flops.peak_pct) is not None:
        found.append(Vital("MFU", f"{pct:.1f}", "%", "of the GPU's peak rate", pct / 100))
    if room := summary.gpu_headroom:
        about = f"of {byte_size(room.total_bytes)}{_MEMORY_COUNTS[room.counts]}"
        share = room.used_bytes / (room.total_bytes or 1)
        found.append(Vital("GPU memory", number(room.used_bytes / 1e9), "GB", about, share))
    return found


def stacks(summary: Summary) -> list[ShownStack]:
    """Return a hang's stacks. A stuck loader worker comes before the ranks that wait for it."""
    blamed, shown = set(blamed_ranks(summary)), []
    named = summary.findings[0].location if summary.findings else None
    for group in summary.stack_groups:
        is_blamed = not blamed.isdisjoint(group.ranks)
        if frames := group.loader_stack:
            title = f"A loader worker of {numbered('rank', group.ranks)}"
            shown.append(ShownStack(title, frames, named if named in frames else None, is_blamed))
        title = numbered("Rank", group.ranks)
        shown.append(ShownStack(title, group.stack, group.location, is_blamed))
    return shown


def incomplete(summary: Summary) -> list[str]:
    """Return a line for each group of ranks that lack data for the same reason."""
    return problem_lines(("Rank", r.rank, r.status, r.reason) for r in summary.ranks)


def problem_lines(results: Iterable[tuple[str, int, str, str | None]]) -> list[str]:
    """Group (noun, rank, status, reason) results that are not ok into a line for each problem."""
    alike: defaultdict[tuple[str, str, str | None], list[int]] = defaultdict(list)
    for noun, rank, status, reason in results:
        if status != "ok":
            alike[noun, status, reason].append(rank)
    return [
        f"{numbered(noun, ranks)} ({status})" + (f": {reason}" if reason else "")
        for (noun, status, reason), ranks in alike.items()
    ]
