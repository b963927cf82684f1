"""The process that keeps a node's record of a job that `orch run` started, and says why it failed.

Its input ends when the job does. It then writes the verdict, if any, and closes its output.
"""

import contextlib
import json
import os
import select
import shlex
import socket
import sys
import time

from orch.errors import OrchError
from orch.launch.supervisor import LaunchRequest, outlast_the_job
from orch.sessions.launches import endings_of, generations, nodes_of, stored_launches
from orch.sessions.runs import group_runs
from orch.settings import load_settings
from orch_analysis.history.endings import Outcome, outcome
from orch_analysis.history.run import moment
from orch_analysis.schema.watch import KeptHistories
from orch_analysis.wording import printable
from orch_storage import layout, watching
from orch_storage.errors import StoreError
from orch_storage.store import Store
from orch_workers.monitor.family import Family
from orch_workers.monitor.node import Monitor
from orch_workers.monitor.reports import Key, NodeReport, Orders, Placement

_STARTING_TICK_S, _TICK_S, _POLL_S = 0.25, 1, 0.01
# After the job's end: how long its ranks have to end too, other nodes to store theirs, and a store
# that is away to come back.
_RANKS_S, _OTHER_NODES_S, _STORE_S = 0.3, 2, 60
_LAUNCHES_KEPT = 100
_EVIDENCE_SHOWN = 4
_NOT_STORED = "The store cannot be written, so this may be the only record."


class Keeper:
    def __init__(self, store_url: str, job_pid: int) -> None:
        self._store_url, node = store_url, socket.gethostname()
        self._family = Family(node, job_pid)
        self._orders = Orders(store_url=store_url, places={}, settled=set())
        self._monitor = Monitor(node, self._orders, self._family)
        self._latest: str | None = None

    def tick(self) -> NodeReport:
        """Look for new ranks, and give each its place in a launch, as a controller would."""
        self._monitor.discover()
        report = self._monitor.report(self._orders)
        places: dict[Key, Placement] = {}
        settled: set[str] = set()
        for generation in generations(report.ranks.values()):
            for run in group_runs(one.process for one in generation):
                own = {rank: (p.pid, p.start_ticks) for rank, p in run.ranks.items()}
                reports = [report.ranks[key] for key in own.values()]
                name = next((one.launch for one in reports if one.launch), None)
                name = name or layout.launch_name(moment(reports[0].started_ns), run.id)
                places |= {
                    key: Placement(name, rank, run.ranks[rank].part) for rank, key in own.items()
                }
                settled |= {name} if all(one.ending for one in reports) else set()
                self._latest = name
        self._orders = Orders(
            store_url=self._store_url, places=places, settled=settled - {self._latest}
        )
        return self._monitor.report(self._orders)

    def follow(self) -> str:
        """Keep the record until the job has ended, and return the supervisor's last line."""
        while True:
            self.tick()
            tick_s = _STARTING_TICK_S if self._family.is_starting else _TICK_S
            if select.select([sys.stdin], [], [], tick_s)[0]:
                return sys.stdin.readline()

    def wait_for_ranks(self, timeout_s: float, poll_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while any(not one.ending for one in self.tick().ranks.values()):
            if time.monotonic() > deadline_s:
                return
            time.sleep(poll_s)

    def verdict(self) -> Outcome | None:
        """Judge the latest launch by this node's ranks."""
        return _judged([kept]) if (kept := self._monitor.histories(self._latest)) else None

    def verdict_of_all_nodes(self, own: Outcome) -> Outcome:
        """Judge it again with the other nodes' records, which they are storing at this moment."""
        kept, deadline_s = self._monitor.histories(self._latest), time.monotonic() + _OTHER_NODES_S
        while kept and (kept.world_size or 0) > len(kept.ranks) and time.monotonic() < deadline_s:
            store = Store(self._store_url)
            folders = watching.history_folders(store, kept.job, frozenset([kept.scope]))
            launch = next(stored_launches(store, folders), None)
            files = [*(launch.files if launch and launch.holds(kept) else ()), kept]
            own, endings = _judged(files) or own, endings_of(files).values()
            if sum(one.was_seen for one in endings) == kept.world_size:
                break
            time.sleep(_STARTING_TICK_S)
        return own

    def store(self, timeout_s: float) -> bool:
        """Store what has not been stored yet, and return whether that worked."""
        deadline_s = time.monotonic() + timeout_s
        while not self._monitor.save_due():
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_TICK_S)
        return True

    def drop_oldest(self) -> None:
        """Delete the job's oldest records that `orch run` made, past a limit."""
        if kept := self._monitor.histories(self._latest):
            store = Store(self._store_url)
            folders = watching.history_folders(store, kept.job, frozenset([kept.scope]))
            launches = (
                list(stored_launches(store, folders)) if len(folders) > _LAUNCHES_KEPT else []
            )
            for launch in launches[_LAUNCHES_KEPT:]:
                for folder, first in zip(launch.folders, launch.firsts, strict=True):
                    if first.is_from_run:
                        store.delete_folder(folder)


def _judged(files: list[KeptHistories]) -> Outcome | None:
    endings = endings_of(files)
    return outcome(endings, nodes_of(files)) if endings else None


def _tell(job: str, ended: Outcome | None, *, is_stored: bool = True) -> None:
    """Write a verdict as one line. The supervisor prints the last that it gets in time."""
    lines = []
    if ended and ended.findings:
        first, *more = ended.findings
        lines = [ended.sentence if ended.crash else f"{ended.sentence} {first.title}"]
        lines += [f"  Where: {first.location}"] * bool(first.location)
        lines += [f"  {one}" for one in first.evidence[:_EVIDENCE_SHOWN]]
        lines += [f"  {one.title} {one.advice}" for one in more if one.cause == "hardware"]
        rest = f"`orch history --job {shlex.quote(job)}` has the rest."
        lines += [f"  Next: {first.advice}", f"  {rest if is_stored else _NOT_STORED}"]
    _send(lines)


def _send(lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(list(map(printable, lines))).encode() + b"\n")


def main(request: LaunchRequest, job_pid: int) -> None:
    keeper = Keeper(load_settings(store=request.store).store_url, job_pid)
    has_failed = keeper.follow().strip() != "0"
    keeper.wait_for_ranks(_RANKS_S, _POLL_S)
    ended = keeper.verdict() if has_failed else None
    _tell(request.job, ended)
    with contextlib.suppress(StoreError, OrchError):
        if not keeper.store(0):
            _tell(request.job, ended, is_stored=False)
        elif ended and ended.findings:
            _tell(request.job, keeper.verdict_of_all_nodes(ended))
    os.dup2(2, 1)
    # If `orch run` itself was killed, the ranks may live on.
    keeper.wait_for_ranks(float("inf"), _TICK_S)
    if keeper.store(_STORE_S):
        keeper.drop_oldest()


if __name__ == "__main__":
    outlast_the_job()
    try:
        main(LaunchRequest(*json.loads(sys.argv[1])), int(sys.argv[2]))
    except OrchError as error:
        _send([f"no record of the job was kept: {error}"])
