"""Deals with the sessions that a controller left open when it died or was replaced."""

import contextlib
import logging
from collections.abc import Callable, Collection

from orch.errors import OrchError
from orch.sessions.lifecycle import CANCELLED, end_session, has_died, own_name
from orch.sessions.merge import merge_again
from orch.sessions.queue import Context, due_ns, spec_of
from orch.sessions.runs import Selection
from orch_storage import leases
from orch_storage.errors import NotFoundError
from orch_storage.leases import Lease
from orch_storage.manifest import Manifest
from orch_workers.capture.task import Unfinished
from orch_workers.worker import Worker

log = logging.getLogger(__name__)

# After a head restarts, its nodes have this long to return before a session goes without them.
REJOIN_S = 60
# Any later, and a session would show another time than the one that was asked about.
MAX_LATENESS_S = 900
_UPLOAD_TIMEOUT_S = 60
# For the leases of other controllers on the same store, of which there is no other sign.
_LOOK_EVERY_S = 120


class Recovery:
    def __init__(
        self,
        context: Context,
        own_ids: Collection[str],
        start: Callable[[Manifest, Selection], object] | None,
    ) -> None:
        """`own_ids` are this controller's open sessions, and may change at any time.

        `start` runs a session that was still queued. An embedded controller has none.
        """
        self._context, self._own_ids, self._start = context, own_ids, start
        self._archive, self._cluster, self._clock = context.archive, context.cluster, context.clock
        self._rejoin_by_s = self._clock.monotonic_s() + REJOIN_S
        self._look_at_s, self._is_expected = 0.0, False
        self._uploads: dict[str, int] = {}
        self.inherited: dict[str, Manifest] = {}
        """The abandoned sessions that nodes are still recording."""

    def finish_abandoned(self, uploads: dict[str, int]) -> None:
        """Resume or merge each session whose lease nobody holds, once its nodes have uploaded.

        `uploads` counts the late uploads of each node that answers. Those leave leases, and so may
        a node that has come back: its last worker delivered as it ended.
        """
        if self._start is None:
            uploads = {node: one.uploads for node, one in self._unfinished().items()}
        if not self._may_have_leases(uploads):
            return
        # Copied before the leases are read, so that a session that ends meanwhile is left alone.
        own = set(self._own_ids)
        held = leases.held(self._archive.store)
        self._look_at_s = self._clock.monotonic_s() + (0 if held else _LOOK_EVERY_S)
        own.update(self._own_ids)
        abandoned = [one for one in held if one.session_id not in own and self._is_abandoned(one)]
        states = self._unfinished().values() if abandoned else ()
        busy = {session_id for state in states for session_id in state.sessions}
        self.inherited = {
            manifest.id: manifest
            for lease in abandoned
            if lease.session_id in busy and (manifest := self._running(lease))
        }
        for lease in (one for one in abandoned if one.session_id not in busy):
            try:
                self._finish(lease)
            except OrchError as error:
                log.warning("session %s cannot be finished yet: %s", lease.session_id, error)

    def _unfinished(self) -> dict[str, Unfinished]:
        nodes = self._cluster.nodes()
        return self._cluster.call(nodes, Worker.unfinished, timeout_s=_UPLOAD_TIMEOUT_S).values

    def stop(self, manifest: Manifest) -> None:
        """Close an inherited session's window. It is merged once its nodes have uploaded."""
        if not manifest.is_final:
            self._cluster.call(self._recording_nodes(manifest), Worker.stop, manifest.id)

    def cancel(self, manifest: Manifest) -> None:
        if not manifest.is_final:
            nodes = self._recording_nodes(manifest)
            end_session(self._archive, manifest, "cancelled", CANCELLED, self._clock)
            self._cluster.call(nodes, Worker.cancel, manifest.id)

    def expect_leases(self) -> None:
        """Have the next pass read the store, since a session may have left its lease there."""
        self._is_expected = True

    def _may_have_leases(self, uploads: dict[str, int]) -> bool:
        """Return whether to read the store. An idle service spares it, as requests cost money."""
        is_expected, self._is_expected = self._is_expected, False
        if is_expected or uploads != self._uploads:
            self._uploads, self._look_at_s = uploads, 0
        return self._clock.monotonic_s() >= self._look_at_s

    def _is_abandoned(self, lease: Lease) -> bool:
        if lease.has_expired(self._clock.time_ns()) or lease.owner == own_name():
            return True
        return has_died(lease.owner or "")

    def _running(self, lease: Lease) -> Manifest | None:
        with contextlib.suppress(OrchError):
            manifest = self._archive.load(lease.prefix)
            return manifest if manifest.state == "running" else None
        return None

    def _finish(self, lease: Lease) -> None:
        with contextlib.suppress(NotFoundError):
            manifest = self._archive.load(lease.prefix)
            if manifest.state == "queued" and not manifest.from_launch and self._resume(manifest):
                return
            # A profile's nodes deliver by themselves. Other kinds record in the process that died.
            can_be_merged = manifest.kind == "profile" and not manifest.from_launch
            if manifest.state == "merging" or (can_be_merged and manifest.state != "cancelled"):
                merge_again(self._archive, manifest, self._cluster.tasks)
            elif not manifest.is_final:
                self._fail(manifest, "It was interrupted before anything was stored.")
        leases.drop(self._archive.store, lease.session_id)

    def _resume(self, manifest: Manifest) -> bool:
        """Start, fail or leave waiting a session that never began. False if it is given up."""
        spec = spec_of(manifest)
        late_s = (self._clock.time_ns() - due_ns(manifest, spec)) / 1e9
        if self._start is None:
            return late_s < 0
        if spec.start_step is None and late_s > MAX_LATENESS_S:
            self._fail(manifest, "No controller was running when it was due.")
            return True
        nodes_may_return = self._clock.monotonic_s() < self._rejoin_by_s
        try:
            selection = self._context.select(spec)
        except OrchError as error:
            if not nodes_may_return:
                self._fail(manifest, str(error))
        else:
            if not (selection.missing and nodes_may_return):
                self._start(manifest, selection)
        return True

    def _fail(self, manifest: Manifest, reason: str) -> None:
        end_session(self._archive, manifest, "failed", reason, self._clock)

    def _recording_nodes(self, manifest: Manifest) -> list[str]:
        own = {rank.node for rank in manifest.ranks}
        nodes = [node for node in self._cluster.nodes() if node in own]
        if recording := list(self._cluster.call(nodes, Worker.progress, manifest.id, 0.0).values):
            return recording
        raise OrchError(
            f"Session {manifest.id} is run by another controller, or is still being taken over "
            "from one that has ended. Ask that one, or try again in a minute."
        )
