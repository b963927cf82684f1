"""Follows every rank on the node that has an agent, and copies their histories to the store.

It goes on while the controller is away, so that no rank's end is missed.
"""

import contextlib
import hashlib
import logging
import math
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import psutil
from msgspec.structs import replace

from orch_analysis.schema.records import HardwareError
from orch_analysis.schema.watch import KeptHistories, KeptRank
from orch_storage import layout, watching
from orch_storage.errors import StoreError
from orch_storage.store import Store, absolute_url
from orch_workers import discovery
from orch_workers.capture.snapshot import read_dumps, take_snapshots
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.host.hardware import Hardware
from orch_workers.monitor.family import Family
from orch_workers.monitor.follower import Follower
from orch_workers.monitor.reports import Key, NodeReport, Orders, Placement, RankReport

log = logging.getLogger(__name__)

_TICK_S, _STARTING_S = 1, 600
_SCAN_EVERY_S, _DISCOVER_EVERY_S = 2, 30
_SAVE_EVERY_S, _SAVE_AGAIN_S, _HARDWARE_EVERY_S = 50, 5, 30
# A stalled rank is looked at once it has waited this share of the job's timeout. A look reads the
# flight recorder, which is not safe enough for every long checkpoint of a healthy job.
_STALL_SHARE, _LOOK_GAP_S, _LOOK_AGAIN_S = 0.5, 1, 30
# For when no controller comes back to say that an ended rank can be forgotten.
_KEEP_ENDED_S = 86_400
_OUTLIVED_NS = 5 * 10**9


class Monitor:
    """With a `family`, it follows only those ranks, and its owner calls `discover`."""

    def __init__(self, node: str, orders: Orders, family: Family | None = None) -> None:
        self._node, self._orders, self._family = node, orders, family
        # A job is told no more of a service's store than that.
        self._store_mark = hashlib.sha256(os.fsencode(absolute_url(orders.store_url))).hexdigest()
        self._hardware: Hardware | None = None
        self._reading_hardware, self._saving = threading.Lock(), threading.Lock()
        self._followers: dict[Key, Follower] = {}
        self._places: dict[Key, Placement] = {}
        # A worker that replaces this one must not overwrite the ranks that only this one saw.
        self._own_id = secrets.token_hex(3)
        self._saved: dict[str, tuple[float, tuple[int, ...]]] = {}
        self._is_behind = self._is_running = False
        self._retry_at_s = 0.0
        self._agent_pids: set[int] = set()
        self._discover_at_s = 0.0
        self._is_over = threading.Event()
        chores: list[tuple[Callable[[], object], float]] = [
            (self.save_due, _TICK_S),
            (self._look_at_stalls, _TICK_S),
            (self.hardware_errors, _HARDWARE_EVERY_S),
        ]
        if family is None:
            self.discover()
            chores.append((self.discover, _SCAN_EVERY_S))
        for chore, every_s in chores:
            self.repeat(chore, every_s)

    @property
    def has_ranks(self) -> bool:
        return bool(self._followers)

    def report(self, orders: Orders) -> NodeReport:
        followers = dict(self._followers)
        self._places = {k: p for k, p in (self._places | orders.places).items() if k in followers}
        self._orders = orders
        for key, place in self._places.items():
            followers[key].process.part = place.part
        ranks = {
            key: RankReport(
                process=one.latest_process(),
                started_ns=one.started_ns,
                launch=self._places.get(key, (None,))[0],
                pulse=one.pulse and replace(one.pulse, frames=[], raised=None, handling=None),
                idle_s=one.idle_s,
                still_s=one.still_s,
                awaits=one.awaits,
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

    def hardware_errors(self) -> list[HardwareError]:
        """Return the node's recent errors. A call into a driver that has hung is not waited for."""
        if not self._followers or not self._reading_hardware.acquire(timeout=_TICK_S):
            return []
        try:
            self._hardware = self._hardware or Hardware()
            return self._hardware.recent()
        finally:
            self._reading_hardware.release()

    def histories(self, launch: str | None) -> KeptHistories | None:
        """Return what is known of a launch's ranks on this node."""
        followers = self._launches(self._places, dict(self._followers)).get(launch or "")
        return self._kept(followers) if followers else None

    def repeat(self, chore: Callable[[], object], every_s: float) -> None:
        """Run a chore on a thread of its own, again and again until this is closed."""

        def loop() -> None:
            while not self._is_over.wait(every_s):
                try:
                    chore()
                except Exception:
                    log.exception("%s failed", chore.__name__)

        threading.Thread(target=loop, daemon=True).start()

    def discover(self) -> None:
        """Follow new ranks."""
        was_running = self._is_running
        self._is_running = any(one.ending is None for one in list(self._followers.values()))
        if self._family and was_running and not self._is_running:
            self._family.expect_launch()
        found = self._family.find() if self._family else self._find_on_node()
        if found is None:
            return
        ranks = {(rank.pid, rank.start_ticks): rank for rank in found}
        for key, rank in ranks.items():
            if key in self._followers and rank.agent:
                self._followers[key].process = replace(
                    rank, agent=None, part=self._followers[key].process.part
                )
            elif key not in self._followers and (self._family or _is_rank(rank, found)):
                early = self._family.take_early(rank.pid) if self._family else None
                with contextlib.suppress(OSError, psutil.Error):
                    self._followers[key] = Follower(
                        rank,
                        self.hardware_errors,
                        early,
                        None if self._family else self._store_mark,
                    )
                self._is_running = True
        if ranks and self._hardware is None:
            threading.Thread(target=self.hardware_errors, daemon=True).start()
        for key, follower in list(self._followers.items()):
            pulse = follower.pulse
            has_no_part = pulse and not (pulse.step or pulse.is_exiting or pulse.world_size)
            if found and key not in ranks and has_no_part and proc.is_running(*key):
                self._followers.pop(key).drop()
        self._forget_helpers()

    def _forget_helpers(self) -> None:
        """Drop the helpers whose job has gone on without them."""
        followers = dict(self._followers)
        for key, helper in followers.items():
            if (
                (ending := helper.ending)
                and ending.is_helper
                and any(
                    one.pulse
                    and one.pulse.boundaries
                    and one.pulse.boundaries[-1].time_ns > ending.time_ns + _OUTLIVED_NS
                    for one in followers.values()
                    if one.process.rendezvous == helper.process.rendezvous
                )
            ):
                self._followers.pop(key, None)

    def _find_on_node(self) -> list[RankProcess] | None:
        """Return the ranks with agents. A search is costly, so it waits for a new agent."""
        pids = discovery.agent_pids()
        if pids <= self._agent_pids and time.monotonic() < self._discover_at_s:
            return None
        found = (
            [rank for rank in discovery.find_ranks(self._node) if rank.has_agent] if pids else []
        )
        self._agent_pids = pids
        # Until its first step, a process may yet learn its rank, or turn out to start the ranks.
        is_starting = any(
            rank.agent
            and not rank.agent.step
            and (rank.does == "may_update" or _age_s(rank) < _STARTING_S)
            for rank in found
        )
        self._discover_at_s = time.monotonic() + (
            2 * _SCAN_EVERY_S if is_starting else _DISCOVER_EVERY_S
        )
        return found

    def _look_at_stalls(self) -> None:
        """Take two snapshots of each launch that is on its way to its timeout."""
        for ranks in self._launches(self._places, dict(self._followers)).values():
            running = {rank: one for rank, one in ranks.items() if not one.ending}
            if any(map(_is_due_a_look, running.values())):
                processes = {rank: one.process for rank, one in running.items()}
                steps = [one.pulse and one.pulse.step for one in running.values()]
                before = take_snapshots(processes)
                self._is_over.wait(_LOOK_GAP_S)
                pairs = zip(running.values(), steps, before, take_snapshots(processes), strict=True)
                for one, step, *looks in pairs:
                    # A look that the job's end cut short would show the end, and not the hang.
                    if (
                        one.pulse
                        and one.pulse.step == step
                        and all(look.state != "dead" for look in looks)
                    ):
                        one.looks = looks
                for one in running.values():
                    one.dumps = read_dumps(one.process) or one.dumps

    @staticmethod
    def _launches(
        places: dict[Key, Placement], followers: dict[Key, Follower]
    ) -> dict[str, dict[int, Follower]]:
        launches: dict[str, dict[int, Follower]] = defaultdict(dict)
        for key in followers.keys() & places:
            launches[places[key][0]][places[key][1]] = followers[key]
        return launches

    def save_due(self) -> bool:
        """Store what has changed or is due, and return whether the store took it."""
        with self._saving:
            if self._is_behind and time.monotonic() < self._retry_at_s:
                return False
            self._save_due()
            return not self._is_behind

    def _save_due(self) -> None:
        # In the reverse of the order in which `report` sets them, so that a launch is never
        # forgotten without a rank that the same orders placed in it.
        settled, places, followers = self._orders.settled, self._places, dict(self._followers)
        launches = self._launches(places, followers)
        unplaced = [followers[key] for key in followers.keys() - places]
        done, is_behind = set[str](), False
        for name, ranks in launches.items():
            try:
                if not _end_lacks_a_rank(ranks.values(), unplaced) and self._save(name, ranks):
                    done.add(name)
            except StoreError:
                is_behind, self._retry_at_s = True, time.monotonic() + _SAVE_AGAIN_S
        self._is_behind = is_behind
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
        histories = self._kept(followers)
        ranks, folder = (
            histories.ranks,
            layout.history_folder(histories.scope, histories.job, launch),
        )
        key = layout.history_key(folder, self._node, self._own_id)
        is_final = all(rank.ending for rank in ranks)
        is_left_to_service = bool(self._family) and all(
            one.pulse and self._store_mark in one.pulse.store_marks for one in followers.values()
        )
        state = (
            is_left_to_service,
            sum(bool(rank.history and rank.history.segments) for rank in ranks),
            sum(rank.ending is not None for rank in ranks),
            sum(bool(one.looks) + bool(one.dumps) for one in followers.values()),
        )
        saved_s, saved_state = self._saved.get(launch, (-math.inf, None))
        is_due = (
            not (is_final or is_left_to_service) and time.monotonic() - saved_s >= _SAVE_EVERY_S
        )
        if state == saved_state and not is_due:
            return is_final
        store = Store(self._orders.store_url)
        if not is_left_to_service:
            watching.save_histories(store, key, histories)
            for rank, one in followers.items():
                for name, data in _raw_files(rank, one):
                    store.write(f"{folder}/{name}", data)
        elif saved_state and not saved_state[0]:
            store.delete(key)
        self._saved[launch] = time.monotonic(), state
        return is_final

    def _kept(self, followers: dict[int, Follower]) -> KeptHistories:
        first = min(followers.values(), key=lambda follower: follower.started_ns)
        return KeptHistories(
            job=first.process.names[0],
            scope=first.process.scope,
            node=self._node,
            world_size=first.process.world_size,
            rendezvous=first.process.rendezvous,
            is_from_run=bool(self._family),
            started_ns=first.started_ns,
            saved_ns=time.time_ns(),
            ranks=[
                KeptRank(
                    rank=rank,
                    history=one.history,
                    part=one.process.part,
                    ending=(ending := one.ending),
                    last_seen=None if ending else one.last_seen(),
                )
                for rank, one in sorted(followers.items())
            ],
        )


def _raw_files(rank: int, follower: Follower) -> Iterator[tuple[str, bytes]]:
    """Yield the files that PyTorch's own tools read, each with its name."""
    if follower.ending and follower.ending.memory and follower.at_error and follower.at_error.data:
        yield layout.snapshot_name(rank), follower.at_error.data
    for number, dump in enumerate(follower.dumps):
        yield layout.flight_recorder_name(rank, number), dump


def _is_due_a_look(follower: Follower) -> bool:
    """Return whether it has stalled for half its timeout, or half as long again since a look."""
    pulse, still_s = follower.pulse, follower.last_seen().still_s
    if pulse is None or pulse.timeout_s is None or pulse.is_exiting:
        return False
    since_look_s = (
        (time.time_ns() - follower.looks[-1].time_ns) / 1e9 if follower.looks else math.inf
    )
    return still_s >= _STALL_SHARE * pulse.timeout_s and since_look_s >= max(
        still_s / 3, _LOOK_AGAIN_S
    )


def _end_lacks_a_rank(launch: Collection[Follower], unplaced: Iterable[Follower]) -> bool:
    """Return whether a launch has begun to end, and one of its ranks may not be placed in it yet.

    That rank may be the one that failed, so the end would be put down to the wrong cause.
    """
    jobs = {(one.process.scope, one.process.names[0]) for one in launch}
    end_ns = min((one.ending.time_ns for one in launch if one.ending), default=0)
    # A process that started after that belongs to a restart.
    earlier = (one.process for one in unplaced if one.started_ns < end_ns)
    return any((process.scope, process.names[0]) in jobs for process in earlier)


def _is_rank(process: RankProcess, found: list[RankProcess]) -> bool:
    """Return whether it or its run has a rank or makes steps, or it serves a named job's model.

    A job's other scripts have agents too, and so may any notebook.
    """
    run = (one for one in found if one.rendezvous == process.rendezvous)
    is_named = bool(process.agent and "ORCH_JOB" in process.agent.environment)
    return any(
        one.rank is not None or one.step or (is_named and one.does == "infers") for one in run
    )


def _age_s(process: RankProcess) -> float:
    return (time.time_ns() - proc.started_ns(process.start_ticks)) / 1e9
