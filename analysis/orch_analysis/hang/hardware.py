"""Words the hardware errors that nodes saw around a crash, a hang or a slow GPU."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from orch_analysis.schema.findings import Finding
from orch_analysis.schema.records import HardwareError
from orch_analysis.wording import some_of

# By NVIDIA's catalogue, the job's own code can set these off, as with a bad index.
_JOBS_OWN = {f"Xid {number}" for number in (13, 31, 43, 45, 68, 69)}
# A link retries these, and healthy ones have a few.
_RECOVERED = {"symbol_error", "port_rcv_errors", "NVLink replays", "NVLink CRC errors"}


def listed(errors: Iterable[HardwareError]) -> str:
    counts: Counter[str] = Counter()
    for error in errors:
        counts[f"{error.kind} on {error.device}"] += error.count
    return some_of([f"{what} ({count:,})" for what, count in counts.items()], 6)


def with_hardware(
    finding: Finding, errors: Mapping[str, Collection[HardwareError]], nodes: Mapping[int, str]
) -> list[Finding]:
    """Return the finding with each node's errors as evidence, and one more on a node to drain."""
    grave = {
        node: found
        for node, own in errors.items()
        if (found := [error for error in own if error.kind not in _JOBS_OWN | _RECOVERED])
    }
    blamed = {nodes.get(rank) for rank in finding.ranks}
    for node, own in errors.items():
        if own and (node in blamed or node in grave):
            finding.evidence.append(f"At that time node {node} had these errors: {listed(own)}.")
    if not grave:
        return [finding]
    names = some_of(list(grave))
    hardware = Finding(
        cause="hardware",
        cost_ms=None,
        ranks=sorted(rank for rank, node in nodes.items() if node in grave),
        title=f"The hardware of node {names} reported errors at that time.",
        evidence=[f"Node {node}: {listed(own)}." for node, own in list(grave.items())[:6]],
        advice=f"Drain node {names}, and start the job again without it.",
        confidence="high" if blamed & grave.keys() else "low",
    )
    return [finding, hardware]
