"""Finds the lines outside the model that hold much of a role's time."""

from collections.abc import Iterator, Mapping

from orch_analysis.ledger import limits
from orch_analysis.roles.grid import Member
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Frame, Place
from orch_analysis.stacks.line import Samples, function_of, lines_of

# Scheduling, sampling, scoring and encoding take part of every such job's time.
_LEAST_SHARE = 3 * limits.LARGE


def outside_the_model(
    members: list[Member], counts: Mapping[Place, int], ticks: float, step_ms: float | None, of: str
) -> Iterator[Finding]:
    """`counts` are the members' samples. A line's share is of `ticks`, which `of` names."""
    outside = {
        p: n for p, n in counts.items() if p.hint != "model" and p.activity != "data_loading"
    }
    for line in lines_of(Samples(outside, max(ticks * len(members), 1))):
        if (share := line.ms) >= _LEAST_SHARE:
            yield Finding(
                cause="python",
                cost_ms=step_ms and round(share * step_ms, 2),
                ranks=[one.rank for one in members if _runs(one, line.frame)],
                location=line.location,
                predicted_step_ms=step_ms and round((1 - share) * step_ms, 2),
                title=f"{share:.0%} of {of} goes to {line.frame.name}, outside the model.",
                advice="Make that line quicker, run it less often, or move it to another process, "
                "so that the model need not wait for it.",
                resource="host",
                confidence="high",
            )


def _runs(member: Member, frame: Frame) -> bool:
    return any(function_of(place.frame) == function_of(frame) for place in member.places)
