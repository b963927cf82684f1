"""Tells those who follow the rank how Python is ending, while the agent can still answer."""

from __future__ import annotations

import sys
from mmap import mmap
from os import environ
from typing import Any

from orch_agent import raised, threads
from orch_agent.errors import suppress_own
from orch_agent.link.protocol import RECORDED_VARIABLE, STEP_FILE
from orch_agent.native import posix, thread, time

# The longest that the rank's exit is delayed. A follower needs some milliseconds, and more for what
# it copies after an error, which is lost if a busy node holds it up for longer.
_MAX_DELAY_S, _MAX_DELAY_AFTER_ERROR_S = 0.25, 3
# `orch run` finds a new rank within this time.
_FOUND_WITHIN_S = 2


class Farewell:
    def __init__(self) -> None:
        self.followers: dict[object, str | None] = {}
        """Each that is a service's worker has a mark of the store to which it copies the record."""
        self.has_begun = False
        self.exception: dict[str, Any] | None = None
        self.step: Any = [0]
        """Its one item is the step count. A follower can read it even after a kill."""
        self.step_descriptor: int | None = None
        self._until_news = _held_lock()
        self._awaited_until_s = time.monotonic() + _FOUND_WITHIN_S * (RECORDED_VARIABLE in environ)

    def follow(self, follower: object, store_mark: str | None) -> None:
        self.followers[follower] = store_mark
        if self._awaited_until_s:
            self._awaited_until_s = 0
            self._share_step()
            # multiprocessing keeps a child's exception to itself, and a forked one skips `atexit`.
            util = sys.modules.get("multiprocessing.util")
            if util and util.process.parent_process():
                util.Finalize(None, self.say, exitpriority=0)

    def wait(self, timeout_s: float) -> None:
        """Wait for that long, or until there is news, as when Python begins to exit."""
        lock = self._until_news
        if not self.has_begun and lock.acquire(timeout=timeout_s):
            lock.release()

    def wake(self) -> None:
        lock, self._until_news = self._until_news, _held_lock()
        lock.release()

    def say(self) -> None:
        """Wake the followers, and wait briefly for them to hang up. Call it as the process ends."""
        if self.has_begun:
            return
        self.exception = raised.fatal()
        self.has_begun = True
        self.wake()
        if self.exception and "RANK" in environ:
            left_s = self._awaited_until_s - time.monotonic()
            threads.wait_until(lambda: not self._awaited_until_s, left_s, 0.002)
        limit_s = _MAX_DELAY_AFTER_ERROR_S if self.exception else _MAX_DELAY_S
        threads.wait_until(lambda: not self.followers, limit_s, 0.002)

    def _share_step(self) -> None:
        with suppress_own(OSError, AttributeError):
            descriptor = posix.memfd_create(STEP_FILE)
            posix.ftruncate(descriptor, 8)
            shared = memoryview(mmap(descriptor, 8)).cast("q")
            shared[0] = self.step[0]
            self.step, self.step_descriptor = shared, descriptor


def _held_lock() -> Any:
    lock = thread.allocate_lock()
    lock.acquire()
    return lock
