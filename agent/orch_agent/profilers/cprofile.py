"""cProfile over the window, and on request for each named range."""

from __future__ import annotations

import cProfile
import marshal
import pstats
import sys

from orch_agent import files
from orch_agent.errors import Refused
from orch_agent.link.protocol import CapturePlan
from orch_agent.patches import Patches, in_child, observed
from orch_agent.profilers.base import Profiler

_MAX_PROFILES = 256
_enable = cProfile.Profile.enable


class CProfile(Profiler):
    """Switches between one profile for each nesting of ranges, as only one can run at a time."""

    def __init__(self, plan: CapturePlan) -> None:
        self._per_range = plan.per_range
        self._profiles: dict[tuple[str, ...], cProfile.Profile] = {}
        self._ranges: tuple[str, ...] = ()
        self._running: cProfile.Profile | None = None
        self._patches = Patches()

    def start(self, step: int) -> None:
        self.stop()
        if sys.getprofile() is not None:
            raise Refused("another Python profiler is running in the job")
        # From Python 3.12, the job's own cProfile would raise while ours runs.
        self._patches.set(cProfile.Profile, "enable", observed(_enable, lambda _: self.stop()))
        self._switch(())

    def enter_range(self, name: str) -> None:
        if self._per_range and self._running and len(self._profiles) < _MAX_PROFILES:
            self._switch((*self._ranges, name))

    def exit_range(self, name: str) -> None:
        if self._running and name in self._ranges:
            self._switch(tuple(other for other in self._ranges if other != name))

    def stop(self) -> None:
        if self._running:
            self._running.disable()
            self._running = None
        in_child.pop(self, None)
        self._patches.undo()

    def export(self, folder: str) -> dict[str, str]:
        parts: dict[str, list[pstats.Stats]] = {}
        for ranges, profile in self._profiles.items():
            if profile.getstats():
                stats = pstats.Stats(profile)
                for kind in ("cprofile", *(f"cprofile:{name}" for name in set(ranges))):
                    parts.setdefault(kind, []).append(stats)
        paths = {kind: f"{folder}/{at}.prof" for at, kind in enumerate(parts)}
        for kind, path in paths.items():
            files.write(path, marshal.dumps(vars(pstats.Stats().add(*parts[kind]))["stats"]))
        return paths

    def release(self) -> None:
        self._profiles.clear()

    def _switch(self, ranges: tuple[str, ...]) -> None:
        if self._running:
            self._running.disable()
        # To name a built-in method, cProfile would run signal handlers and drop their exceptions.
        profile = self._profiles.setdefault(ranges, cProfile.Profile(builtins=False))
        self._ranges, self._running = ranges, profile
        in_child[self] = profile.disable
        _enable(profile)
