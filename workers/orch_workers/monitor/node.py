"""Follows every rank on the node that has an agent, and copies their histories to the store.

It goes on while the controller is away, so that no rank's end is missed.
"""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import psutil
from msgspec import Struct
from msgspec.structs import replace

from orch_analysis.schema.watch import Ending, KeptHistories, KeptRank, Pulse
from orch_storage import layout, watching
from orch_storage.errors import StoreError
from orch_storage.store import Store
from orch_workers import discovery
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.monitor.follower import Follower

log = logging.getLogger(__name__)

Key = tuple[int, int]
"""A process's pid and start time."""

_TICK_S = 1
_SCAN_EVERY_S, _DISCOVER_EVERY_S = 2, 30
_SAVE_EVERY_S, _SAVE_AGAIN_S = 60, 5
# For when no controller comes back to say that an ended rank can be forgotten.
_KEEP_ENDED_S = 86_400


class Orders(Struct, kw_only=True):
    """What the controller knows about a node's ranks."""

    store_url: str
    places: dict[Key, tuple[str, int]]
    """The launch and the rank of each process that has them."""
    settled: set[str]
    """The launches that have ended and been judged."""


class RankReport(Struct, kw_only=True):
    process: RankProcess
    started_ns: int
    launch: str | None
    pulse: Pulse | None
    """Without its stack."""
    idle_s: float
    still_s: float
    ending: Ending | None


class NodeReport(Struct, kw_only=True):
    ranks: dict[Key, RankReport]
    gone: list[Key]
    """The processes in the orders that have ended with nobody following them."""
    is_behind: bool
    """The latest copy to the store failed."""


class Monitor:
    def __init__(self, node: str, orders: Orders) -> None:
        self._node, self._orders = node, orders
        self._followers: dict[Key, Follower] = {}
        self._places: dict[Key, tuple[str, int]] = {}
        # A worker that replaces this one must not overwrite the ranks that only this one saw.
        self._own_id = secrets.token_hex(3)
        self._saved: dict[str, tuple[float, tuple[int, int]]] = {}
        self._is_behind = False
        self._agent_pids: set[int] = set()
        self._discover_at_s = 0.0
        self._is_over = threading.Event()
        self._discover()
        for chore, every_s in (self._discover, _SCAN_EVERY_S), (self._save_due, _TICK_S):
            threading.Thread(target=self._repeat, args=(chore, every_s), daemon=True).start()

    @property
    def has_ranks(self) -> bool:
        return bool(self._followers)

    def report(self, orders: Orders) -> NodeReport:
        followers = dict(self._followers)
        self._places = {k: p for k, p in (self._places | orders.places).items() if k in followers}
        self._orders = orders
        ranks = {
            key: RankReport(
                process=one.process,
                started_ns=one.started_ns,
                launch=self._places.get(key, (None,))[0],
                pulse=one.pulse and replace(one.pulse, frames=[], raised=None),
                idle_s=one.idle_s,
                still_s=one.still_s,
                ending=one.ending,
            )
            for key, one in followers.items()
        }
        gone = [key for key in orders.places.keys() - followers if not proc.is_running(*key)]
        return NodeReport(ranks=ranks, gone=gone, is_behind=self._is_behind)

    def close(self) -> None:
        self._is_over.set()
        for follower in list(self._followers.values()):
            follower.drop()

    def _repeat(self, chore: Callable[[], None], every_s: float) -> None:
        while not self._is_over.wait(every_s):
            try:
                chore()
            except Exception:
                log.exception("%s failed", chore.__name__)

    def _discover(self) -> None:
        """Follow new ranks. A full search is costly, so it waits for a change among the agents."""
        pids = discovery.agent_pids()
        if pids <= self._agent_pids and time.monotonic() < self._discover_at_s:
            return
        found = (
            [rank for rank in discovery.find_ranks(self._node) if rank.has_agent] if pids else []
        )
        self._agent_pids = pids
        # Until its first step, a process may yet learn its rank, or turn out to start the ranks.
        is_starting = any(rank.agent and not rank.agent.step for rank in found)
        self._discover_at_s = time.monotonic() + (
            2 * _SCAN_EVERY_S if is_starting else _DISCOVER_EVERY_S
        )
        ranks = {(rank.pid, rank.start_ticks): rank for rank in found}
        for key, rank in ranks.items():
            if key in self._followers and rank.agent:
                self._followers[key].process = replace(rank, agent=None)
            elif key not in self._followers and _is_rank(rank):
                with contextlib.suppress(OSError, psutil.Error):
                    self._followers[key] = Follower(rank)
        for key, follower in list(self._followers.items()):
            pulse = follower.pulse
            is_wrapper = key[0] in pids and key not in ranks and pulse and not pulse.step
            if is_wrapper and proc.is_running(*key):
                self._followers.pop(key).drop()

    def _save_due(self) -> None:
        launches: dict[str, dict[int, Follower]] = defaultdict(dict)
        # In the reverse of the order in which `report` sets them, so that a launch is never
        # forgotten without a rank that the same orders placed in it.
        settled, places, followers = self._orders.settled, self._places, dict(self._followers)
        for key in followers.keys() & places:
            launches[places[key][0]][places[key][1]] = followers[key]
        unplaced = [followers[key] for key in followers.keys() - places]
        try:
            done = {
                name
                for name, ranks in launches.items()
                if not _end_lacks_a_rank(ranks.values(), unplaced) and self._save(name, ranks)
            }
        except StoreError:
            self._is_behind, done = True, set()
            self._is_over.wait(_SAVE_AGAIN_S)
        else:
            self._is_behind = False
        done &= settled
        for key, follower in followers.items():
            is_old = (
                follower.ending and time.time_ns() - follower.ending.time_ns > _KEEP_ENDED_S * 1e9
            )
            if is_old or places.get(key, ("",))[0] in done:
                self._followers.pop(key, None)
        self._saved = {name: saved for name, saved in self._saved.items() if name in launches}

    def _save(self, launch: str, followers: dict[int, Follower]) -> bool:
        """Store the launch's ranks in one file, if that is due. Return whether it is final."""
        ranks = [KeptRank(rank=r, history=f.history, ending=f.ending) for r, f in followers.items()]
        stepped = sum(bool(rank.history and rank.history.segments) for rank in ranks)
        ended = sum(rank.ending is not None for rank in ranks)
        saved_s, state = self._saved.get(launch, (-math.inf, None))
        is_final = ended == len(ranks)
        if state != (stepped, ended) or (
            not is_final and time.monotonic() - saved_s >= _SAVE_EVERY_S
        ):
            first = min(followers.values(), key=lambda follower: follower.started_ns)
            histories = KeptHistories(
                job=first.process.names[0],
                scope=first.process.scope,
                node=self._node,
                world_size=first.process.world_size,
                started_ns=first.started_ns,
                saved_ns=time.time_ns(),
                ranks=ranks,
            )
            folder = layout.history_folder(first.process.scope, first.process.names[0], launch)
            key = layout.history_key(folder, self._node, self._own_id)
            store = Store(self._orders.store_url)
            for rank, one in followers.items():
                if one.ending and one.ending.memory and one.at_error and one.at_error.data:
                    store.write(f"{folder}/{layout.snapshot_name(rank)}", one.at_error.data)
                    one.at_error = None
            watching.save_histories(store, key, histories)
            self._saved[launch] = time.monotonic(), (stepped, ended)
        return is_final


def _end_lacks_a_rank(launch: Collection[Follower], unplaced: Iterable[Follower]) -> bool:
    """Return whether a launch has begun to end, and one of its ranks may not be placed in it yet.

    That rank may be the one that failed, so the end would be put down to the wrong cause.
    """
    jobs = {(one.process.scope, one.process.names[0]) for one in launch}
    end_ns = min((one.ending.time_ns for one in launch if one.ending), default=0)
    # A process that started after that belongs to a restart.
    earlier = (one.process for one in unplaced if one.started_ns < end_ns)
    return any((process.scope, process.names[0]) in jobs for process in earlier)


def _is_rank(process: RankProcess) -> bool:
    """Return whether it has a rank or makes steps. A job's other scripts have agents too."""
    return process.rank is not None or bool(process.agent and process.agent.step)
