"""Deletes the sessions, histories and incidents that have been over for longer than a set time."""

from datetime import timedelta

from orch.sessions.controller import Controller
from orch.sessions.launches import STILL_WRITTEN_S
from orch.sessions.stored import surplus
from orch.triggers.incidents import Incidents
from orch.triggers.launches import Launches
from orch_storage import layout, watching

_SOONEST_S, _LATEST_S = 2, 3600


class Retention:
    def __init__(
        self, controller: Controller, launches: Launches, incidents: Incidents, retain_s: float
    ) -> None:
        self._archive, self._store = controller.archive, controller.archive.store
        self._launches, self._incidents, self._retain_s = launches, incidents, retain_s
        controller.repeat(self._prune, min(max(retain_s / 10, _SOONEST_S), _LATEST_S))

    def _prune(self) -> None:
        now = self._incidents.now()
        limit = now - timedelta(seconds=self._retain_s)
        needed = set()
        for incident in watching.load_incidents(self._store, None, None, until=limit):
            if incident.closed and incident.closed < limit:
                self._store.delete(layout.incident_key(incident.id, incident.job))
            else:
                needed.add(incident.session)
        for manifest in surplus(self._archive.search(until=limit), keep=0):
            if manifest.id not in needed and (manifest.finished_ns or 0) / 1e9 < limit.timestamp():
                self._archive.delete(manifest)
        for folder in watching.history_folders(self._store):
            launch = layout.launch_of(folder)
            if launch < layout.id_floor(limit) and launch not in self._launches.all:
                self._prune_history(folder, now.timestamp())

    def _prune_history(self, folder: str, now_s: float) -> None:
        files = watching.load_histories(self._store, folder)
        has_ended = all(rank.ending for kept in files for rank in kept.ranks)
        age_s = self._retain_s if has_ended else max(self._retain_s, STILL_WRITTEN_S)
        if files and now_s - files[-1].saved_ns / 1e9 > age_s:
            self._store.delete_folder(folder)
