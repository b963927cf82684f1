"""Tells a worker that follows the rank how Python is ending, while the agent can still answer."""

from __future__ import annotations

import sys
from traceback import walk_tb
from typing import Any

from orch_agent import threads
from orch_agent.native import thread

# The longest that the rank's exit is delayed. A worker needs some milliseconds.
_MAX_DELAY_S = 0.25
_MAX_MESSAGE, _MAX_FRAMES = 500, 128


class Farewell:
    def __init__(self) -> None:
        self.followers: set[object] = set()
        self.has_begun = False
        self._until_end = thread.allocate_lock()
        self._until_end.acquire()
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
        """Wait for that long, or until Python begins to exit."""
        if self._until_end.acquire(timeout=timeout_s):
            self._until_end.release()

    def say(self) -> None:
        """Wake the followers, and wait briefly for them to hang up. Call it as the process ends."""
        if self.has_begun:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = error.__context__ if error.code else None
        self.exception = _described(error) if error else None
        self.has_begun = True
        self._until_end.release()
        threads.wait_until(lambda: not self.followers, _MAX_DELAY_S, 0.002)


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
