"""Puts a loss into words: its title, its line or operator, the evidence and the advice."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from orch_analysis.causes.registry import CAUSES
from orch_analysis.history.run import RunHistory
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.ledger.loss import Loss
from orch_analysis.schema.findings import Finding, Resource
from orch_analysis.stacks.code import Framework, framework_of
from orch_analysis.stacks.line import Line
from orch_analysis.verdict.evidence import evidence_of, operator_of
from orch_analysis.wording import capitalised, counted, duration, who


class Subject(NamedTuple):
    """The job that is spoken of."""

    nodes: Mapping[int, str | None]
    """By rank, of all that are on record."""
    framework: Framework | None
    ledger: Ledger | None

    @classmethod
    def of(cls, run: RunHistory | None, ledger: Ledger | None) -> Self:
        framework = run.pacer.framework if run else None
        if ledger is None:
            return cls(
                {rank: run.nodes.get(rank) for rank in run.ranks} if run else {}, framework, None
            )
        stacks = ledger.digests[0].stacks
        nodes = {rank: digest.node for rank, digest in ledger.job.digests.items()}
        return cls(nodes, framework or framework_of(stacks.frames if stacks else ()), ledger)

    def who(self, ranks: list[int]) -> str:
        """Name the ranks, and their node if they are exactly one node's."""
        named, node = who(ranks, len(self.nodes)), self.nodes.get(ranks[0]) if ranks else None
        is_one_node = node and ranks == [rank for rank, at in self.nodes.items() if at == node]
        return (
            f"{named} (all of node {node})"
            if is_one_node and 1 < len(ranks) < len(self.nodes)
            else named
        )


def finding_of(loss: Loss, share: float, subject: Subject) -> Finding:
    """Return the finding without its prices. `share` is its cost as a share of a step."""
    cause, ledger, cells = CAUSES[loss.cause], subject.ledger, loss.cells
    seen = evidence_of(ledger, cells) if ledger and cells else []
    operator, held = operator_of(ledger, cells) if ledger and cells else (None, [])
    advice = cause.advice_for(subject.framework, loss, ledger)
    if cause.name == "host_bound" and operator:
        advice = f"Speed up what runs in {operator}, or take it off the training thread."
    title = _title(loss, share, subject.who(loss.ranks))
    return Finding(
        cause=cause.name,
        cost_ms=None,
        ranks=loss.ranks,
        location=loss.line.location if loss.line else None,
        title=title.replace("each step", "the time") if ledger and not ledger.has_steps else title,
        evidence=[*seen, *loss.evidence, *held, *_describe(loss.line)],
        advice=advice,
        resource=_resource(loss),
        operator=operator,
        confidence="high" if loss.is_proven else "low",
        since_step=loss.since_step,
        every_steps=round(loss.every_steps) if loss.every_steps else None,
    )


def _title(loss: Loss, share: float, who: str) -> str:
    cause, baseline = CAUSES[loss.cause], loss.cells.baseline if loss.cells else "steps"
    if loss.pattern == "once":
        lost, where = (
            duration(loss.total_ms / 1000),
            f", in {cause.activity}" * (cause.name != "stall"),
        )
        if loss.steps > 1:
            return (
                f"{capitalised(who)} stalled for {lost} over {counted(loss.steps, 'step')}{where}."
            )
        return f"{capitalised(who)} stalled for {lost} at step {loss.since_step:,}{where}."
    if loss.pattern == "recurring" and baseline == "steps":
        every = f"{'about ' * (not loss.is_even)}every {round(loss.every_steps or 0):,} steps"
        return f"{capitalised(who)}: {share:.0%} of the time goes to {cause.activity}, {every}."
    if loss.was_ms:
        how = "have been" if loss.is_even else "have grown"
        slower = (
            f"Steps {how} {loss.size_ms / loss.was_ms:.0%} slower since step {loss.since_step:,}"
        )
        if cause.name == "cpu_contention":
            return f"{slower}: {who} must wait for a core."
        return f"{slower}: {cause.activity} slowed on {who}." if loss.is_proven else f"{slower}."
    if baseline == "turns":
        return f"Ranks take turns to hold up the job in {cause.activity}: no one rank is at fault."
    if cause.title:
        return cause.title.format(who=who, share=f"{share:.0%}")
    if baseline == "ideal":
        return f"{capitalised(who)}: {share:.0%} of each step is lost to {cause.activity}."
    when = " in some steps" if loss.cells and loss.cells.is_intermittent else ""
    return f"The job waits for {who}{when}: {cause.activity} is slow there."


def _resource(loss: Loss) -> Resource | None:
    resource = CAUSES[loss.cause].resource
    if resource != "by lane":
        return resource
    return "device" if loss.cells and loss.cells.is_on_device else "host"


def _describe(line: Line | None) -> list[str]:
    if line is None:
        return []
    where = " in the loader's workers" if line.role == "loader" else ""
    inside = f", inside {line.leaf}" if line.leaf and not line.location.endswith(line.leaf) else ""
    return [
        f"Stack samples{where} put {line.share:.0%} of the excess at {line.location}{inside} "
        f"({line.samples} samples)."
    ]
