"""Records a job from its launch, before it can be known which of its processes are ranks."""

import contextlib
import dataclasses
import socket
import threading
from collections import Counter
from pathlib import Path

import psutil
from msgspec.structs import replace

from orch_storage import layout
from orch_storage.manifest import RankResult, SamplerResult
from orch_workers.capture import recording
from orch_workers.capture.reducer import Reducers
from orch_workers.discovery import RankProcess, find_processes, find_ranks
from orch_workers.discovery.process import family_pids, is_python, loader_pids
from orch_workers.host import proc
from orch_workers.samplers.base import OK, Sampler, Site, failed
from orch_workers.samplers.pyspy import PYSPY, Spy, default_rate_hz
from orch_workers.spec import SessionSpec

_FIND_RANKS_EVERY_S = 0.5
# Each py-spy takes CPU from the job, so those on anything but a rank are rationed.
_MAX_OTHERS_AT_ONCE = 16
_MAX_OTHERS = 64
_MAX_LOADERS_PER_RANK = 2
# py-spy fails on an interpreter that is still starting.
_MAX_ATTEMPTS = 5
_FORKED_WITHOUT_EXEC = 0x40

_RankSet = frozenset[tuple[int, int | None]]
"""The pid and the rank, if known, of each process that seemed to be a rank at one moment."""


class LaunchCapture:
    """Samples the process `root_pid` and its descendants, and their node, into `folder`.

    Create it and call `poll` on one thread that outlives it, since py-spy dies with that thread.
    """

    def __init__(self, spec: SessionSpec, folder: Path, root_pid: int, start_ns: int) -> None:
        self._spec, self._start_ns, self._end_ns = spec, start_ns, start_ns
        self._site = site = recording.make_site(socket.gethostname(), folder, spec, {})
        self._finder = _RankFinder(site.record.node, root_pid)
        self._stacks = _TreeSampler(site, root_pid, self._finder)
        others = [kind for kind in site.samplers if kind is not PYSPY]
        site.samplers = [dataclasses.replace(PYSPY, make=lambda _: self._stacks), *others]
        self._samplers = recording.OutsideSamplers(site)
        self._samplers.start()

    def poll(self) -> None:
        """Attach to the processes that have started since the last call."""
        self._stacks.attach_to_new_processes()

    def stop(self) -> list[RankProcess]:
        """Close the window, and return the ranks that were seen."""
        self._end_ns = self._site.clock.now_ns()
        self._stacks.interrupt()
        return self._finder.stop()

    def finish(self, ranks: dict[int, RankProcess]) -> tuple[list[RankResult], list[str]]:
        """Fill the node's and these ranks' folders. Return the ranks' results, and warnings."""
        recording.add_ranks(self._site, ranks)
        results = self._samplers.stop()
        if not ranks:
            return [], []
        recording.mark_window(self._site, self._start_ns, self._end_ns, by_steps=False)
        reducers = Reducers(len(self._site.targets))
        recording.begin_digests(self._site, reducers)
        recording.finish_digests(self._site, reducers)
        return [
            recording.rank_result(self._spec, rank, process, results[rank])
            for rank, process in ranks.items()
        ], self._warnings()

    def _warnings(self) -> list[str]:
        site, others = self._site, layout.stacks_name("process", "PID")
        starts_ns = [file.origin_ns for t in site.targets.values() for file in t.record.stacks]
        if not (starts_ns and any(site.folder.glob(layout.STACK_FILES))):
            return []
        delay_s = (min(starts_ns) - self._start_ns) / 1e9
        return [
            f"The ranks' samples begin {delay_s:.1f} s after the launch. Those of the launcher "
            f"and other processes are in {site.folder.name}/{others}, which `orch stacks` opens."
        ]


class _RankFinder:
    """Searches for ranks below a process. It has a thread, as a busy agent answers slowly."""

    def __init__(self, node: str, root_pid: int) -> None:
        self.pids: set[int] = set()
        """The ranks that the latest search found."""
        self._node, self._root_pid = node, root_pid
        self._root_alone = find_processes(node, [root_pid], None)
        self._times_found: Counter[_RankSet] = Counter()
        self._found: dict[_RankSet, list[RankProcess]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._search, daemon=True)
        self._thread.start()

    def stop(self) -> list[RankProcess]:
        """Return the ranks, or the root process if there were none.

        A launcher looks like a rank until its own have started, and again once they have ended.
        So this takes the set with the most known ranks, then the largest, then the longest seen.
        """
        self._stopping.set()
        self._thread.join()

        def merit(ranks: _RankSet) -> tuple[int, int, int]:
            return sum(rank is not None for _, rank in ranks), len(ranks), self._times_found[ranks]

        return self._found[max(self._found, key=merit)] if self._found else self._root_alone

    def _search(self) -> None:
        while not self._stopping.is_set():
            if ranks := find_ranks(self._node, below=self._root_pid):
                key = frozenset((process.pid, process.rank) for process in ranks)
                self._times_found[key] += 1
                self._found[key], self.pids = ranks, {process.pid for process in ranks}
            self._stopping.wait(_FIND_RANKS_EVERY_S if self._found else 0.05)


class _TreeSampler(Sampler):
    """Runs py-spy on each Python process in a tree, and sorts the files by rank at the end."""

    def __init__(self, site: Site, root_pid: int, finder: _RankFinder) -> None:
        self._site, self._root_pid, self._finder = site, root_pid, finder
        self._spies: dict[int, Spy] = {}
        self._attempts: Counter[int] = Counter()
        self._owners: dict[int, int] = {}
        """For each loader worker, its rank's pid."""

    def start(self) -> None:
        self.attach_to_new_processes()

    def attach_to_new_processes(self) -> None:
        ranks = self._finder.pids
        self._owners |= {loader: rank for rank in ranks for loader in loader_pids(rank)}
        wanted = [pid for pid in family_pids(self._root_pid) if self._is_wanted(pid, ranks)]
        # Any of these may turn out to be a rank, and each costs as much to sample as one.
        count = sum(pid not in self._owners for pid in wanted)
        rate_hz = self._site.options.rate_hz or default_rate_hz(count, self._site.record.cpu_count)
        for pid in wanted:
            if self._is_unsampled(pid) and (pid in ranks or self._has_room(pid, ranks)):
                with contextlib.suppress(OSError):
                    self._attach(pid, rate_hz)

    def interrupt(self) -> None:
        for spy in self._spies.values():
            spy.interrupt()

    def stop(self) -> dict[int, SamplerResult]:
        """Move each process's samples to its rank's folder, or else to the node's."""
        by_pid = {target.process.pid: target for target in self._site.targets.values()}
        problems = {pid: spy.finish() for pid, spy in self._spies.items()}
        for pid in sorted(pid for pid, problem in problems.items() if problem is None):
            spy = self._spies[pid]
            if target := by_pid.get(pid) or by_pid.get(self._owners.get(pid, 0)):
                file = replace(spy.file, role="rank" if pid in by_pid else "loader")
                file.name = self._name(file.role, pid)
                spy.path.rename(target.folder / file.name)
                target.record.stacks.append(file)
            else:
                spy.path.rename(self._site.folder / self._name("process", pid))
        results = {}
        for pid, target in by_pid.items():
            problem = problems.get(pid, "no Python was seen running in it")
            results[target.record.rank] = failed(problem) if problem else OK
        return results

    def _name(self, role: str, pid: int) -> str:
        return layout.stacks_name(role, pid, is_timed=not self._site.options.gil)

    def _is_wanted(self, pid: int, ranks: set[int]) -> bool:
        try:
            is_known = pid in ranks or pid in self._owners
            return is_python(psutil.Process(pid)) and (is_known or _has_its_own_start(pid))
        except (OSError, psutil.Error):
            return False

    def _is_unsampled(self, pid: int) -> bool:
        spy = self._spies.get(pid)
        return not spy or (
            spy.has_failed and not spy.is_running and self._attempts[pid] < _MAX_ATTEMPTS
        )

    def _has_room(self, pid: int, ranks: set[int]) -> bool:
        others = self._spies.keys() - ranks
        running = [other for other in others if self._spies[other].is_running]
        if len(others) >= _MAX_OTHERS or len(running) >= _MAX_OTHERS_AT_ONCE:
            return False
        owners = [self._owners.get(other) for other in running]
        return pid not in self._owners or owners.count(self._owners[pid]) < _MAX_LOADERS_PER_RANK

    def _attach(self, pid: int, rate_hz: int) -> None:
        self._attempts[pid] += 1
        folder = self._site.folder.parent / ".processes" / str(pid)
        folder.mkdir(parents=True, exist_ok=True)
        is_loader = pid in self._owners
        self._spies[pid] = Spy(self._site, folder, "loader" if is_loader else "rank", pid, rate_hz)


def _has_its_own_start(pid: int) -> bool:
    """Return False for a mere fork, such as a pool's worker, which has no start-up to measure."""
    is_tracker = b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return not (proc.read_stat(pid).flags & _FORKED_WITHOUT_EXEC or is_tracker)
