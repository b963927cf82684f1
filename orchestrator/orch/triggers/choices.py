"""Remembers which jobs `orch watch` has turned on or off.

A choice is for a name in one scope. One that was made before its job ran binds to the first scope
in which the name appears, and never follows it into another.
"""

import threading

from orch.errors import InputError
from orch_analysis.schema.watch import Watched, WatchedJob
from orch_storage import watching
from orch_storage.layout import Scopes, is_within
from orch_storage.store import Store


class Choices:
    def __init__(self, store: Store, *, by_default: bool) -> None:
        self.is_loaded = False
        self._store, self._by_default = store, by_default
        self._known: dict[tuple[str, str | None], bool] = {}
        self._lock = threading.RLock()

    def is_watched(self, job: str, scope: str) -> bool:
        return self.is_loaded and self._known.get((job, scope), self._by_default)

    def listed(self, scopes: Scopes = None) -> Watched:
        """Read the choices again, and return those in these scopes."""
        with self._lock:
            stored = watching.load_choices(self._store)
            self._known, self.is_loaded = {(c.job, c.scope): c.is_watched for c in stored}, True
        return Watched(
            by_default=self._by_default, jobs=[c for c in stored if is_within(c.scope, scopes)]
        )

    def choose(self, choice: WatchedJob, running_in: set[str], scopes: Scopes) -> Watched:
        """Store a choice. With no scope, it takes that in which the job runs or is chosen."""
        self._store.check()
        if choice.scope is None:
            chosen = {one.scope for one in self.listed(scopes).jobs if one.job == choice.job}
            candidates = sorted(running_in or {*filter(None, chosen)} or scopes or ())
            if len(candidates) > 1:
                raise InputError(f"Say which {choice.job!r} with --scope: {', '.join(candidates)}.")
            choice.scope = next(iter(candidates), None)
        if not is_within(choice.scope, scopes):
            raise InputError(f"This token is not for the scope {choice.scope!r}. Choose its own.")
        with self._lock:
            # The job may have started since the watcher last looked.
            if choice.scope is not None and choice.scope in running_in:
                self.bind(choice.job, choice.scope)
            watching.save_choice(self._store, choice)
            return self.listed(scopes)

    def bind(self, job: str, scope: str) -> None:
        """Give a choice with no scope that of a job which has appeared under its name."""
        if (job, None) not in self._known:
            return
        with self._lock:
            if (job, scope) not in self._known:
                bound = WatchedJob(job=job, scope=scope, is_watched=self._known[job, None])
                watching.save_choice(self._store, bound)
            watching.delete_choice(self._store, job, None)
            self.listed()
