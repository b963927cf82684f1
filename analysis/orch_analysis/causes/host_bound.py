"""The GPU waits for its host to launch work."""

from collections.abc import Iterator

from orch_analysis.causes.base import Cause, everywhere, most_gpus_idle
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import HOST_PHASES, Ledger, only
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Headroom
from orch_analysis.window.lines import contrast_of
from orch_analysis.wording import byte_size


def _launching(ledger: Ledger) -> Cells | None:
    if not most_gpus_idle(ledger):
        return None
    parts = HOST_PHASES[1:]
    cells = everywhere(ledger, parts, only(ledger.time, parts), only(ledger.own, parts))
    cells.is_proven = _has_own_steps(ledger)
    return cells


def _has_own_steps(ledger: Ledger) -> bool:
    return any(digest.history_ms for digest in ledger.digests)


def _launches(ledger: Ledger, cells: Cells) -> Iterator[str]:
    kernels = [row for row in ledger.digests[0].kernels if row.count]
    if kernels:
        mean_us = sum(row.total_ns for row in kernels) / sum(row.count for row in kernels) / 1e3
        yield f"A kernel lasts {mean_us:,.0f} us on average."
    if not _has_own_steps(ledger):
        yield "Tracing slows the host, so the unprofiled job loses less than this."


def note_room_for_a_batch(findings: list[Finding], room: Headroom | None) -> None:
    """Add to a slow host's finding that the batch could double, which takes no more launches."""
    for finding in findings:
        if finding.cause == HOST_BOUND.name and room and 2 * room.used_bytes < room.total_bytes:
            finding.evidence.append(
                f"Only {byte_size(room.used_bytes)} of the GPU's {byte_size(room.total_bytes)} are "
                "used, so a larger batch would fit, and give each launch more work."
            )


HOST_BOUND = Cause(
    name="host_bound",
    activity="the host's work",
    advice="Launch fewer and larger kernels: use {compile} or CUDA graphs, a fused optimizer, or a "
    "larger batch.",
    title="The host cannot launch work fast enough for the GPU, which costs {share} of each step.",
    finders=[_launching],
    is_measurable=lambda ledger: ledger.on_gpu,
    evidence=_launches,
    lines=lambda ledger, cells: contrast_of(ledger, cells).launching(),
)
