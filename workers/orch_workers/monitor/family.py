"""Finds the ranks below one process, at little cost, and samples them until they have an agent."""

import contextlib
import os
import time
from pathlib import Path

from orch_agent.link import protocol
from orch_workers import discovery
from orch_workers.capture.snapshot import main_stack
from orch_workers.discovery import RankProcess
from orch_workers.host import proc
from orch_workers.monitor.startup import StartupSamples

# Processes are looked for often while a launch starts, and otherwise when a new agent listens.
_STARTING_S, _IN_ANY_CASE_S = 60, 30
_EARLY_SAMPLE_S, _LATE_HELPERS_S = 0.5, 6


class Family:
    def __init__(self, node: str, root: int) -> None:
        self._node, self._root = node, root
        namespace = Path("/proc/self/ns/user").stat().st_ino
        self._folders = protocol.socket_folders(os.geteuid(), namespace)
        self._sockets: set[str] = set()
        self._starting_until_s = time.monotonic() + _STARTING_S
        self._search_at_s = self._sample_at_s = 0.0
        self._early: dict[int, StartupSamples] = {}

    @property
    def is_starting(self) -> bool:
        return time.monotonic() < self._starting_until_s

    def expect_launch(self) -> None:
        """Note that all ranks have ended, after which a launcher may start them again."""
        self._starting_until_s, self._search_at_s = time.monotonic() + _STARTING_S, 0

    def find(self) -> list[RankProcess] | None:
        """Return the ranks that have agents, or None if nothing can have changed."""
        sockets, now_s = self._list_sockets(), time.monotonic()
        has_news, self._sockets = not sockets <= self._sockets, sockets
        if not has_news and now_s < self._search_at_s:
            return None
        ranks = discovery.find_ranks(self._node, below=self._root)
        if any(rank.step > 1 for rank in ranks) and all(
            rank.does != "may_update" for rank in ranks
        ):
            self._starting_until_s = min(self._starting_until_s, now_s + _LATE_HELPERS_S)
        if ranks and all(rank.has_agent and rank.rank is not None for rank in ranks):
            expected = max(int(rank.world_size or 1) for rank in ranks)
            if len(ranks) == expected or all(rank.agent and rank.agent.step for rank in ranks):
                self._starting_until_s = 0
        elif ranks and all(rank.agent and rank.agent.step for rank in ranks):
            self._starting_until_s = 0
        self._search_at_s = now_s + (_EARLY_SAMPLE_S if self.is_starting else _IN_ANY_CASE_S)
        if self.is_starting and (early := [rank for rank in ranks if not rank.has_agent]):
            self._sample(min(early, key=lambda rank: rank.rank or 0))
        return [rank for rank in ranks if rank.has_agent]

    def take_early(self, pid: int) -> StartupSamples | None:
        return self._early.pop(pid, None)

    def _sample(self, rank: RankProcess) -> None:
        """The agent comes with torch, so only py-spy can see the imports before that."""
        if stack := main_stack(rank.pid):
            new = StartupSamples(proc.started_ns(rank.start_ticks))
            self._early = {rank.pid: self._early.get(rank.pid, new)}
            self._early[rank.pid].add(time.time_ns(), stack)

    def _list_sockets(self) -> set[str]:
        names: set[str] = set()
        for folder in self._folders:
            with contextlib.suppress(OSError):
                names.update(os.listdir(folder))  # noqa: PTH208
        return names
