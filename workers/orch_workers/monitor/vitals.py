"""Sums up how one launch is doing on one node, which is all that a controller needs of a pulse."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from msgspec import Struct

from orch_analysis.align.steps import common_numbers
from orch_analysis.schema.records import finished, step_spans
from orch_analysis.schema.watch import Pulse
from orch_workers.monitor.reports import RankReport


class Vitals(Struct, kw_only=True, omit_defaults=True):
    step: int = 0
    step_s: float | None = None
    stepping: list[int] = []
    """The running ranks of the leading role that have made steps."""
    idle_s: float = 0
    """The longest that one of those has made no step, or with none, that any rank has had work."""
    peers_idle_s: float = 0
    """The same for a server's ranks that wait in a collective, perhaps for one that is idle."""
    still_s: float = 0
    """For how long no rank's stack has moved."""
    is_idle: bool = False
    is_exiting: bool = False
    host_bytes: int = 0
    gpu_bytes: int = 0
    lag_s: float | None = None
    lost_pct: float | None = None
    suspicions: int = 0
    """How often the node has found the histories worth the controller's reading."""
    growing: int | None = None
    """A rank whose memory had grown at the last of those times."""


def pulses_of(reports: Mapping[int, RankReport]) -> dict[int, Pulse]:
    """Return the pulses of the running ranks that lead, and have made steps."""
    running = sorted((r, one) for r, one in reports.items() if not one.ending and _leads(one))
    return {rank: one.pulse for rank, one in running if one.pulse and one.pulse.boundaries}


def vitals_of(reports: Mapping[int, RankReport]) -> Vitals:
    running = {rank: one for rank, one in reports.items() if not one.ending}
    pulses, waiting = pulses_of(reports), list[RankReport]()
    if any(one.process.part and one.process.part.serves for one in running.values()):
        waiting = [one for one in running.values() if one.awaits == "peers"]
        due = [one for one in running.values() if one.awaits != "peers"]
    else:
        due = [running[rank] for rank in pulses] or list(filter(_leads, running.values()))
    return Vitals(
        step=max(
            (one.pulse.step for one in reports.values() if one.pulse and _leads(one)), default=0
        ),
        step_s=max(filter(None, map(median_step_s, pulses.values())), default=None),
        stepping=list(pulses),
        idle_s=max((one.idle_s for one in due), default=0),
        peers_idle_s=max((one.idle_s for one in waiting), default=0),
        still_s=min((one.still_s for one in running.values()), default=0),
        is_idle=any(one.awaits == "work" for one in running.values()),
        is_exiting=any(one.pulse and one.pulse.is_exiting for one in running.values()),
        host_bytes=max((one.host_bytes or 0 for one in pulses.values()), default=0),
        gpu_bytes=max((one.gpu_bytes or 0 for one in pulses.values()), default=0),
        lag_s=_lag_s(pulses),
    )


def median_step_s(pulse: Pulse) -> float | None:
    """Return the median of the rank's last few steps."""
    lengths_ms = [span.ms for span in step_spans(pulse.boundaries)]
    return median(lengths_ms) / 1000 if lengths_ms else None


def _leads(report: RankReport) -> bool:
    return report.process.part is None or report.process.part.leads


def _lag_s(pulses: dict[int, Pulse]) -> float | None:
    """Return how long after the first rank the last one ends a step."""
    boundaries = {rank: finished(pulse.boundaries) for rank, pulse in pulses.items()}
    numbers, ends_ns = common_numbers(boundaries) if pulses else {}, defaultdict(list)
    for rank, own in boundaries.items():
        for boundary in own:
            ends_ns[numbers[rank].get(boundary.step)].append(boundary.finished_ns)
    ends_ns.pop(None, None)
    shared = [times for times in ends_ns.values() if len(times) == len(boundaries)]
    return median(max(times) - min(times) for times in shared) / 1e9 if shared else None
