"""Lays out a job's roles, for the terminal, Markdown and the report."""

from collections.abc import Sequence

from orch.present.verdict import shares
from orch_analysis.schema.roles import JobRole, RoleSummary
from orch_analysis.wording import format_ranks, number

_MAX_PHASES = 5


def listed(roles: Sequence[JobRole]) -> str:
    return ", ".join(f"{role.name} {format_ranks(role.ranks)}" for role in roles)


def described(role: RoleSummary) -> str:
    """Return a role's figures as a few sentences."""
    parts = [f"Busy {role.busy_pct:.0f}% of the time"]
    if role.gpu_idle_pct is not None:
        parts.append(f"GPUs idle {role.gpu_idle_pct:.0f}%")
    if role.gpu_pct is not None:
        parts.append(
            f"busy time is {role.gpu_pct:.0f}% the GPU's and {100 - role.gpu_pct:.0f}% the host's"
        )
    sentences = [", ".join(parts)]
    if role.phases:
        sentences.append(f"Phases, in ms: {shares(role.phases[:_MAX_PHASES])}")
    if role.iteration_ms:
        percentiles = ", ".join(f"{name} {number(ms)}" for name, ms in role.iteration_ms.items())
        sentences.append(f"Work in one of its own steps, in ms: {percentiles}")
    return ". ".join(sentences) + "."
