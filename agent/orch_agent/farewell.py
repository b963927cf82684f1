"""Tells a worker that follows the rank how Python is ending, while the agent can still answer."""

from __future__ import annotations

import sys
from traceback import walk_tb
from typing import Any

from orch_agent import threads
from orch_agent.native import thread

# The longest that the rank's exit is delayed. A worker needs some milliseconds, and more for the
# snapshot of an out-of-memory error.
_MAX_DELAY_S, _MAX_DELAY_AFTER_ERROR_S = 0.25, 1
_MAX_MESSAGE, _MAX_FRAMES = 2000, 128


class Farewell:
    def __init__(self) -> None:
        self.followers: set[object] = set()
        self.has_begun = False
        self._until_news = _held_lock()
        self.exception: dict[str, Any] | None = None
        self._watches_child = False

    def follow(self, follower: object) -> None:
        self.followers.add(follower)
        # multiprocessing keeps a child's exception to itself, and a forked one skips `atexit`.
        util = sys.modules.get("multiprocessing.util")
        if util and util.process.parent_process() and not self._watches_child:
            self._watches_child = True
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
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = error.__context__ if error.code else None
        self.exception = _described(error) if error else None
        self.has_begun = True
        self.wake()
        limit_s = _MAX_DELAY_AFTER_ERROR_S if self.exception else _MAX_DELAY_S
        threads.wait_until(lambda: not self.followers, limit_s, 0.002)


def _held_lock() -> Any:
    lock = thread.allocate_lock()
    lock.acquire()
    return lock


def _described(error: BaseException) -> dict[str, Any]:
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line)
        for frame, line in walk_tb(error.__traceback__)
    ]
    return {
        "name": type(error).__name__,
        "message": str(error)[:_MAX_MESSAGE].encode(errors="replace").decode(),
        "frames": frames[-_MAX_FRAMES:],
    }
