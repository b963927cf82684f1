"""A summary's verdict in words, the same in the terminal, in Markdown and in the report."""

from collections import defaultdict

from orch.render.words import counted, number, numbered
from orch_analysis.summary import Finding, Summary


def title(finding: Finding) -> str:
    cause = finding.cause.replace("_", " ")
    return finding.title or f"{cause.capitalize()} on {numbered('rank', finding.ranks)}."


def cost(finding: Finding) -> str | None:
    if finding.cost_ms is None:
        return None
    cost = f"{number(finding.cost_ms)} ms a step."
    if finding.predicted_step_ms is None:
        return cost
    return f"{cost} Fixed, a step should take {number(finding.predicted_step_ms)} ms."


def no_finding(summary: Summary) -> str:
    """Claims no more than was looked at."""
    if summary.stack_groups and summary.warnings:
        # A look for a hang opens its warnings with why it names nobody.
        return summary.warnings[0]
    timed = [rank for rank in summary.ranks if rank.step_ms is not None]
    if not timed:
        return "No finding."
    if len(timed) < max(summary.world_size or 0, len(summary.ranks)):
        return "Nothing stands out in the ranks that were measured."
    if not any(rank.phases for rank in timed):
        return "No finding, but without a torch trace a slow rank can go unseen."
    return "Nothing stands out."


def coverage(summary: Summary) -> str:
    seen = sum(rank.status in ("ok", "partial") for rank in summary.ranks)
    total = max(summary.world_size or 0, len(summary.ranks))
    parts = [f"Job {summary.session.job}"] if summary.session else []
    if total:
        parts.append(f"{seen:,} of " * (seen < total) + counted(total, "rank"))
    if steps := {step for rank in summary.ranks for step in rank.steps}:
        parts.append(numbered("step", steps))
    if summary.step_ms is not None:
        parts.append(f"{number(summary.step_ms)} ms a step")
    return ", ".join(parts) + "." if parts else ""


def incomplete(summary: Summary) -> list[str]:
    alike: defaultdict[tuple[str, str | None], list[int]] = defaultdict(list)
    for rank in summary.ranks:
        if rank.status != "ok":
            alike[rank.status, rank.reason].append(rank.rank)
    return [
        f"{numbered('Rank', ranks)} ({status})" + (f": {reason}" if reason else "")
        for (status, reason), ranks in alike.items()
    ]
