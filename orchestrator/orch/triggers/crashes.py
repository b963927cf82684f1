"""Tells when a crash repeats an earlier one, and when a crashed job has been started again."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from orch.triggers.launches import Launch
from orch_analysis.schema.findings import Finding
from orch_storage.watching import StoredIncident

# A job that has run well for this long before it crashes again has a new trouble.
_SAME_LOOP = timedelta(minutes=30)
_NUMBERS = re.compile(r"\d[\d,.]*")


def repeated(
    crash: Finding, launch: Launch, incidents: Sequence[StoredIncident], now: datetime
) -> StoredIncident | None:
    """Return the incident whose crash this one repeats. `incidents` are the job's."""
    alike = (
        one
        for one in reversed(incidents)
        if one.kind == "crash" and _signature(one.first_finding) == _signature(crash)
        if (one.closed is None or now - one.closed < _SAME_LOOP)
        and is_restart(launch, one, incidents)
    )
    return next(alike, None)


def is_restart(launch: Launch, crash: StoredIncident, incidents: Sequence[StoredIncident]) -> bool:
    """Return whether a launch takes over from a crash, and is no other run of the same name."""
    if launch.started_ns < (crash.crashed_ns or crash.opened.timestamp() * 1e9):
        return False
    own = rendezvous_of(launch)
    return crash.rendezvous == own or all(one.rendezvous != own for one in incidents)


def rendezvous_of(launch: Launch) -> str:
    return next(iter(launch.run.ranks.values())).rendezvous


def _signature(crash: Finding) -> tuple[object, ...]:
    """Return how and where it crashed, whatever the rank, the step and the sizes."""
    return crash.cause, crash.location, _NUMBERS.sub("", crash.title)
