"""Takes each incident from its opening to its explanation, its announcement and its close.

Every change goes to the store, from which the next controller carries on. While the store is away,
incidents wait in memory, and are announced all the same.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from orch.errors import OrchError
from orch.sessions.controller import Controller
from orch.sessions.publish import new_manifest, publish, put_files
from orch.triggers import captures
from orch.triggers.captures import CaptureBudget
from orch.triggers.launches import Launch
from orch.triggers.webhook import Webhook
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Summary
from orch_analysis.schema.watch import Incident
from orch_analysis.verdict.alarms import Alarm
from orch_storage import layout, watching
from orch_storage.errors import StoreError
from orch_storage.layout import Scopes, is_within
from orch_storage.manifest import Manifest
from orch_storage.store import MAX_LINK_S
from orch_storage.watching import StoredIncident
from orch_workers.spec import SessionSpec

log = logging.getLogger(__name__)

_KEPT_IN_MEMORY = 1000
_SAVE_EVERY_S = 1
_CAPTURE_TIMEOUT_S = 900
# How long a capture may be out of reach, as while its controller is replaced or the store is away.
_CAPTURE_SILENCE_S = 20
_TOO_OLD_TO_ANNOUNCE = timedelta(hours=6)


class Evidence(NamedTuple):
    """What was known when an incident was opened. With no capture, it becomes the report."""

    summary: Summary
    files: Mapping[str, bytes] = {}


class Incidents:
    """`address` is the live page's, to which a webhook links if the store gives no links."""

    def __init__(
        self, controller: Controller, budget: CaptureBudget, webhook: Webhook | None, address: str
    ) -> None:
        self.is_loaded = False
        """Until it is, a new incident might repeat a stored one."""
        self.counts: Counter[tuple[str, str, str]] = Counter()
        """How many this controller has opened, by job, scope and kind."""
        self._controller, self._archive = controller, controller.archive
        self._budget, self._webhook, self._address = budget, webhook, address
        self._all: dict[str, StoredIncident] = {}
        self._saved: dict[str, bytes] = {}
        self._reports: dict[str, tuple[Manifest, Evidence]] = {}
        controller.repeat(self._keep_stored, _SAVE_EVERY_S)

    def all(self) -> list[StoredIncident]:
        """Return the recent incidents, oldest first."""
        return list(self._all.values())

    def of(self, launch: Launch) -> list[StoredIncident]:
        return [incident for incident in self.all() if incident.run == launch.name]

    def search(self, job: str | None, limit: int | None, scopes: Scopes) -> list[Incident]:
        """Return the newest incidents first, with the changes that are not stored yet."""
        unsaved = self.unsaved()
        try:
            known = [
                *watching.load_incidents(self._archive.store, job, limit, None, scopes),
                *unsaved,
            ]
        except StoreError:
            if not self.is_loaded:
                raise
            known = self.all()
        found = {
            one.id: one.public()
            for one in known
            if job in (None, one.job) and is_within(one.scope, scopes)
        }
        return [found[key] for key in sorted(found, reverse=True)[:limit]]

    def unsaved(self) -> list[StoredIncident]:
        return [one for one in self.all() if self._saved.get(one.id) != msgspec.json.encode(one)]

    def open(self, launch: Launch, alarm: Alarm, evidence: Evidence) -> None:
        now = self.now()
        incident = StoredIncident(
            id=layout.new_session_id(now),
            job=launch.job,
            kind=alarm.kind,
            since_step=alarm.finding.since_step,
            scope=launch.run.scope,
            run=launch.name,
            opened=now,
            # A stall is seen only once it is over.
            closed=now if alarm.kind == "stall" else None,
            seen_step=launch.step,
            first_finding=alarm.finding,
        )
        log.info("incident %s step %d: %s", incident.id, launch.step, alarm.kind)
        self._all[incident.id] = incident
        self.counts[incident.job, incident.scope, incident.kind] += 1
        self._carry_on(incident, evidence, launch.run.id if alarm.kind == "slowdown" else None)

    def close(self, incident: StoredIncident, note: str | None = None) -> None:
        if incident.closed is None:
            log.info("incident %s is closed", incident.id)
            incident.closed = self.now()
            incident.notes += [note] if note else []

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._controller.clock.time_ns() // 10**6 / 1000, UTC)

    def _carry_on(self, incident: StoredIncident, evidence: Evidence, run: str | None) -> None:
        """Explain and announce it on a thread of its own. `run` is the run to capture, if any."""

        def carry_on() -> None:
            if run is not None:
                self._start_capture(incident, run)
            if not incident.findings:
                self._explain(incident, evidence)
            self._announce(incident)

        threading.Thread(target=carry_on, name="orch-incident", daemon=True).start()

    def _start_capture(self, incident: StoredIncident, run: str) -> None:
        earlier = [
            one for one in self.all() if (one.scope, one.job) == (incident.scope, incident.job)
        ]
        if refusal := self._budget.refusal(earlier, incident.run, incident.opened):
            incident.notes.append(f"There was no capture, because {refusal}.")
            return
        spec = SessionSpec(
            job=incident.job, run=run, scope=incident.scope, max_pause_s=self._budget.max_pause_s
        )
        try:
            incident.session = self._controller.submit(spec, incident=incident.id).manifest.id
        except OrchError as error:
            incident.notes.append(f"There was no capture. {error}")
        else:
            incident.capture_cost_s = 0

    def _explain(self, incident: StoredIncident, evidence: Evidence) -> None:
        if incident.session is not None:
            try:
                summary = self._captured(incident.session)
            except OrchError as error:
                incident.notes.append(f"Its capture, session {incident.session}, failed. {error}")
            else:
                incident.capture_cost_s = round(captures.cost_s(summary), 3)
                if harm := self._budget.harm(summary):
                    incident.stops_captures = True
                    incident.notes.append(f"The capture {harm}, so this run gets no more of them.")
                incident.findings = _explaining(incident, summary.findings)
                return
        manifest = new_manifest(
            "hang" if evidence.files else "analysis", incident.scope, incident.job
        )
        manifest.incident = incident.id
        self._reports[incident.id] = manifest, evidence
        incident.session, incident.findings = manifest.id, evidence.summary.findings

    def _captured(self, session_id: str) -> Summary:
        """Wait for a session, whichever controller runs it, and return its summary."""
        clock = self._controller.clock
        began_s = heard_s = clock.monotonic_s()
        while clock.monotonic_s() - began_s < _CAPTURE_TIMEOUT_S:
            try:
                progress = self._controller.progress(session_id, wait_s=1)
                if progress.is_final:
                    manifest = self._archive.find(session_id)
                    if all(artifact.key != layout.SUMMARY for artifact in manifest.artifacts):
                        raise OrchError(progress.detail)
                    data = self._archive.read(manifest, manifest.require(layout.SUMMARY))
                    return msgspec.json.decode(data, type=Summary)
                heard_s = clock.monotonic_s()
            except StoreError:
                if clock.monotonic_s() - heard_s > _CAPTURE_SILENCE_S:
                    raise
                clock.wait(threading.Event(), 1)
        raise OrchError("It did not end in time.")

    def _announce(self, incident: StoredIncident) -> None:
        if self._webhook and self.now() - incident.opened < _TOO_OLD_TO_ANNOUNCE:
            # Whoever follows the link should find the report, unless the store is away.
            self._wait_until(lambda: incident not in self.unsaved(), 3 * _SAVE_EVERY_S)
            if failure := self._webhook.post(incident.public(), self._link(incident)):
                incident.notes.append(f"Nobody was told: the webhook {failure}.")
        incident.is_announced = True

    def _wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        clock = self._controller.clock
        deadline_s = clock.monotonic_s() + timeout_s
        while not is_done() and clock.monotonic_s() < deadline_s:
            clock.wait(threading.Event(), 0.1)

    def _link(self, incident: StoredIncident) -> str:
        prefix = layout.session_prefix(incident.scope, incident.job, incident.session or "")
        try:
            link = self._archive.store.link(f"{prefix}/{layout.REPORT}", MAX_LINK_S)
        except StoreError:
            return self._address
        return self._address if link.startswith("file:") else link

    def _keep_stored(self) -> None:
        if not self.is_loaded:
            self._load()
        for incident in self.unsaved():
            data = msgspec.json.encode(incident)
            copy = msgspec.json.decode(data, type=StoredIncident)
            if report := self._reports.get(incident.id):
                manifest, (summary, files) = report
                put_files(self._archive, manifest, files)
                publish(self._archive, manifest, summary)
                del self._reports[incident.id]
            watching.save_incident(self._archive.store, copy)
            self._saved[incident.id] = data
        for old in self.all()[:-_KEPT_IN_MEMORY]:
            if old.closed and old.is_announced:
                del self._all[old.id], self._saved[old.id]

    def _load(self) -> None:
        self._archive.store.check()
        stored = watching.load_incidents(self._archive.store, None, _KEPT_IN_MEMORY)[::-1]
        self._saved = {incident.id: msgspec.json.encode(incident) for incident in stored}
        self._all, self.is_loaded = {incident.id: incident for incident in stored}, True
        for incident in stored:
            if not incident.is_announced:
                self._carry_on(incident, Evidence(Summary(findings=[incident.first_finding])), None)


def _explaining(incident: StoredIncident, findings: list[Finding]) -> list[Finding]:
    """Return a capture's findings about the slowdown, and then those that the job always had."""
    steady = [finding for finding in findings if finding.every_steps is None]
    since = incident.since_step or 0
    near = (incident.seen_step - since) / 2
    new = [
        finding
        for finding in steady
        if finding.predicted_step_ms and finding.since_step is not None
        if abs(finding.since_step - since) <= near
    ]
    return [*(new or [incident.first_finding]), *(f for f in steady if f.since_step is None)]
