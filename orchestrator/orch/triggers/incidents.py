"""Takes each incident from its opening to its explanation, its announcement and its close.

Every change goes to the store, from which the next controller carries on. While the store is away,
incidents wait in memory, and are announced all the same.
"""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from orch.errors import OrchError
from orch.sessions.controller import Controller
from orch.sessions.publish import new_manifest, publish, put_files
from orch.triggers import captures, crashes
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

RESTARTED = "The job is making steps again."

# Of those that are over: in all, and besides for each launch that still runs.
_KEPT_IN_MEMORY, _KEPT_FOR_A_LAUNCH = 200, 50
_LOADED = 1000
_SAVE_EVERY_S, _REPORT_AGAIN_S, _LONGEST_SAVE_S = 1, 30, 3
_LOOP = "It has crashed in this way"
_CAPTURE_TIMEOUT_S = 900
# How long a capture may be out of reach, as while its controller is replaced or the store is away.
_CAPTURE_SILENCE_S = 20
_TOO_OLD_TO_ANNOUNCE = timedelta(hours=6)


class Evidence(NamedTuple):
    """What was known when an incident was opened. With no capture, it becomes the report."""

    summary: Summary
    files: Mapping[str, bytes] = {}


class Incidents:
    """`address` is the live page's, to which a webhook links unless it `signs_links` to reports."""

    def __init__(
        self,
        controller: Controller,
        budget: CaptureBudget,
        webhook: Webhook | None,
        address: str,
        *,
        signs_links: bool,
    ) -> None:
        self.is_loaded = False
        """Until it is, a new incident might repeat a stored one."""
        self.counts: Counter[tuple[str, str, str]] = Counter()
        """How many this controller has opened, by job, scope and kind."""
        self._controller, self._archive = controller, controller.archive
        self._budget, self._webhook, self._address = budget, webhook, address
        self._signs_links = signs_links
        self._all: dict[str, StoredIncident] = {}
        self._by_run: dict[str, list[StoredIncident]] = {}
        self._saved: dict[str, bytes] = {}
        self._changing, self._saving = threading.Lock(), threading.Lock()
        self._report_at_s: dict[str, float] = {}
        self.live_runs: set[str] | None = None
        """The launches that the controller follows, once it knows them."""
        self._reports: dict[str, tuple[Manifest, Evidence]] = {}
        controller.repeat(self._keep_stored, _SAVE_EVERY_S)

    def all(self) -> list[StoredIncident]:
        """Return the recent incidents, oldest first."""
        return list(self._all.values())

    def of(self, launch: Launch) -> list[StoredIncident]:
        return self._by_run.get(launch.name, [])

    def of_job(self, scope: str, job: str) -> list[StoredIncident]:
        return [one for one in self.all() if (one.scope, one.job) == (scope, job)]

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

    def count_unstored(self) -> int:
        """Return how many incidents have a change or a report that the store lacks."""
        return len({one.id for one in self.unsaved()}.union(list(self._reports)))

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
            was_ms=alarm.was_ms,
        )
        if alarm.kind == "crash":
            _note_crash(incident, launch)
        log.info("incident %s step %d: %s", incident.id, launch.step, alarm.kind)
        self._add(incident)
        self.counts[incident.job, incident.scope, incident.kind] += 1
        self._carry_on(incident, evidence, launch.run.id if alarm.kind == "slowdown" else None)

    def crashed(self, launch: Launch, crash: Finding, evidence: Evidence) -> None:
        """Open an incident for a crash, unless the job is crashing in a loop."""
        earlier = self.of_job(launch.run.scope, launch.job)
        # The controller before this one may have counted it.
        ended_ns = _first_end_ns(launch)
        if any(one.crashed_ns == ended_ns for one in earlier):
            return
        if (loop := crashes.repeated(crash, launch, earlier, self.now())) is None:
            self.open(launch, Alarm("crash", crash), evidence)
            return
        _note_crash(loop, launch)
        loop.crashes += 1
        notes = [note for note in loop.notes if note != RESTARTED and not note.startswith(_LOOP)]
        loop.notes = [*notes, f"{_LOOP} {loop.crashes} times, last in run {launch.name}."]
        self.reopen(loop)

    def reopen(self, incident: StoredIncident) -> None:
        incident.closed = None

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
        earlier = self.of_job(incident.scope, incident.job)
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
        manifest.incident, manifest.run = incident.id, layout.run_of(incident.run)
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
        def mark(is_announced: bool) -> None:
            """Store the mark before the message leaves, so that no successor sends it again."""
            incident.is_announced = is_announced
            saving = threading.Thread(target=self._try_to_save, args=(incident,), daemon=True)
            saving.start()
            saving.join(_LONGEST_SAVE_S)

        if self._webhook and self.now() - incident.opened < _TOO_OLD_TO_ANNOUNCE:
            # Whoever follows the link should find the report, unless the store is away.
            mark(False)
            if note := self._webhook.post(incident.public(), self._link(incident), mark):
                incident.notes.append(note)
        incident.is_announced = True

    def _link(self, incident: StoredIncident) -> str:
        if self._signs_links:
            prefix = layout.session_prefix(incident.scope, incident.job, incident.session or "")
            with contextlib.suppress(StoreError):
                link = self._archive.store.link(f"{prefix}/{layout.REPORT}", MAX_LINK_S)
                if not link.startswith("file:"):
                    return link
        return f"{self._address.rstrip('/')}/#incidents?{urlencode({'job': incident.job})}"

    def _keep_stored(self) -> None:
        if not self.is_loaded:
            self._load()
        for incident in self.unsaved():
            self._save(incident)
        for incident_id in list(self._reports):
            self._save_report(incident_id)
        self._forget_old()

    def _try_to_save(self, incident: StoredIncident) -> None:
        with contextlib.suppress(StoreError):
            self._save(incident)

    def _save(self, incident: StoredIncident) -> None:
        self._save_report(incident.id)
        with self._saving:
            data = msgspec.json.encode(incident)
            if self._saved.get(incident.id) != data:
                # If this fails too, the whole store is away, and the report is due on its return.
                report_at_s = self._report_at_s.pop(incident.id, None)
                watching.save_incident(
                    self._archive.store, msgspec.json.decode(data, type=StoredIncident)
                )
                self._saved[incident.id] = data
                self._report_at_s |= {incident.id: report_at_s} if report_at_s else {}

    def _save_report(self, incident_id: str) -> None:
        """Store a report if one is due. Its job's folder alone may be what cannot be written."""
        now_s = self._controller.clock.monotonic_s()
        with self._saving, contextlib.suppress(StoreError):
            if incident_id in self._reports and now_s >= self._report_at_s.get(incident_id, 0):
                self._report_at_s[incident_id] = now_s + _REPORT_AGAIN_S
                manifest, (summary, files) = self._reports[incident_id]
                put_files(self._archive, manifest, files)
                publish(self._archive, manifest, summary)
                del self._reports[incident_id], self._report_at_s[incident_id]

    def _add(self, incident: StoredIncident) -> None:
        with self._changing:
            self._all[incident.id] = incident
            self._by_run[incident.run] = [*self._by_run.get(incident.run, ()), incident]

    def _forget_old(self) -> None:
        for old in self.all()[:-_KEPT_IN_MEMORY]:
            own = self._by_run[old.run]
            is_live = self.live_runs is None or old.run in self.live_runs
            is_needed = is_live and any(one is old for one in own[-_KEPT_FOR_A_LAUNCH:])
            is_stored = self._saved.get(old.id) == msgspec.json.encode(old)
            if old.closed and old.is_announced and is_stored and not is_needed:
                with self._changing:
                    for kept in self._all, self._saved, self._reports, self._report_at_s:
                        kept.pop(old.id, None)
                    self._by_run[old.run] = [one for one in self._by_run[old.run] if one is not old]
                    if not self._by_run[old.run]:
                        del self._by_run[old.run]

    def _load(self) -> None:
        """Read the recent incidents, and the open ones however old."""
        self._archive.store.check()
        every = enumerate(watching.incidents_before(self._archive.store, None))
        stored = [one for age, one in every if age < _LOADED or not one.closed][::-1]
        self._saved = {incident.id: msgspec.json.encode(incident) for incident in stored}
        for incident in stored:
            self._add(incident)
        self.is_loaded = True
        for incident in (one for one in stored if not one.is_announced):
            self._carry_on(incident, Evidence(Summary(findings=[incident.first_finding])), None)


def _first_end_ns(launch: Launch) -> int:
    return min(one.time_ns for one in launch.endings.values())


def _note_crash(incident: StoredIncident, launch: Launch) -> None:
    incident.crashed_ns, incident.rendezvous = _first_end_ns(launch), crashes.rendezvous_of(launch)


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
