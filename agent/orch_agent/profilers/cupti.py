"""Has Kineto tear CUPTI down after a capture, where that is safe and gains something.

While CUPTI stays attached, each launch takes about 2 us longer, which only a host-bound job feels.
A teardown kills a job that replays CUDA graphs, and wipes the GPU times of any unsaved trace.

Kineto reads TEARDOWN_CUPTI when a trace is prepared, when it stops, and again on its teardown
thread at some later CUDA call, to decide whether CUPTI stays detached. So the variable is off from
the first prepare, on for one empty trace at the end, and put back only a step later.
"""

from __future__ import annotations

from os import environ

from orch_agent.errors import Refused
from orch_agent.native import time
from orch_agent.profilers import exclusive
from orch_agent.profilers.base import Rank
from orch_agent.profilers.kineto import KinetoSession

GRAPH_LAUNCH = "GraphLaunch"
"""A part of the name of each call that launches a graph, whichever library makes it."""

_VARIABLE = "TEARDOWN_CUPTI"
# Before this CUDA version, torch itself avoids a teardown, so only the job's setting asks for one.
_TEARDOWN_BY_DEFAULT = (12, 6)
# Before this one, a profiler that first starts after a graph was captured can crash.
_SAFE_LATE_START = (12, 0)
_TEARDOWN_THREAD_S = 0.5
# On an H100, host-bound jobs were at most 1.4 ms ahead of their GPU, and the others 5 ms or more.
_AHEAD_NS = 3_000_000


class Cupti:
    def __init__(self, version: tuple[int, ...], rank: Rank) -> None:
        if version < _SAFE_LATE_START and rank.graphs.latest is not None:
            raise Refused("the job uses CUDA graphs, which tracing can crash before CUDA 12")
        self._is_new = version >= _TEARDOWN_BY_DEFAULT
        self._rank = rank
        self._has_seen_a_step = False
        self._jobs_value = self._our_value = environ.get(_VARIABLE)
        self._teardown: KinetoSession | None = None
        self._restore_at_s: float | None = None
        self._is_done = False

    def keep_attached(self) -> None:
        """Turn teardown off. Call it before each prepare and stop of a capture."""
        # The Kineto of old builds tests only whether the variable is set.
        self._set("0" if self._is_new else None)

    def note_trace(self, *, launches_graphs: bool, is_whole: bool) -> None:
        """Learn from a trace whether native code launches graphs, which no hook would show."""
        self._rank.graphs.may_have_missed |= launches_graphs
        self._has_seen_a_step |= is_whole

    def wind_down(self) -> bool:
        """Advance the teardown and return whether it is done.

        Call it at each boundary, once the capture's trace has been saved and freed.
        """
        if self._is_done:
            return True
        if self._restore_at_s is None and self._wants_teardown():
            self._tear_down()
        elif self._restore_at_s is None or time.monotonic() >= self._restore_at_s:
            self._restore()
        return self._is_done

    def give_way(self) -> None:
        """Give the job its setting back, after any teardown: a trace would lose its kernels."""
        if self._restore_at_s is not None and not self._is_done:
            time.sleep(max(self._restore_at_s - time.monotonic(), 0))
        self._restore()

    def _restore(self) -> None:
        """Stop the empty trace, if it runs, and give the variable the job's value again."""
        if self._teardown is not None:
            self._teardown.stop()
        if not self._is_done:
            self._set(self._jobs_setting())
            self._is_done = True

    def _wants_teardown(self) -> bool:
        if self._rank.graphs.may_exist or not self._has_seen_a_step:
            return False
        if self._teardown is not None:
            return True
        lead_ns, setting = self._rank.usual_lead_ns(), self._jobs_setting()
        if lead_ns is None or lead_ns >= _AHEAD_NS or exclusive.obstacle():
            return False
        return self._is_new if setting is None else setting == "1"

    def _tear_down(self) -> None:
        if self._teardown is None:
            self.keep_attached()
            self._teardown = KinetoSession(cuda=True)
        self._teardown.start()
        self._set("1")
        self._teardown.stop()
        self._restore_at_s = time.monotonic() + _TEARDOWN_THREAD_S
        # The teardown begins in the next CUDA call, and must be over before any graph exists.
        self._rank.clock.wait(0)
        self._rank.graphs.capture_not_before_s = self._restore_at_s

    def _jobs_setting(self) -> str | None:
        """Return the job's own value, which it may have changed during the capture."""
        if environ.get(_VARIABLE) not in (self._our_value, self._jobs_value):
            self._jobs_value = environ.get(_VARIABLE)
        return self._jobs_value

    def _set(self, value: str | None) -> None:
        self._jobs_setting()
        if value is not None:
            environ[_VARIABLE] = value
        elif _VARIABLE in environ:
            del environ[_VARIABLE]
        self._our_value = value
