"""Turns a trace's limits on events, pause and disk into a number of events that it may hold.

Kineto cannot count events while it runs. So a trial step is traced and dropped to measure what a
step holds, and a subclass estimates the count from then on, also in the middle of a step.
"""

from __future__ import annotations

from typing import NamedTuple

from orch_agent import files
from orch_agent.link.protocol import CapturePlan

# A loop of the smallest operators has made 4.1 million events a second, on a Zen 5 core.
MAX_EVENTS_PER_S = 5_000_000
USUAL_STEP_SLACK = 1.25
# A trace cannot stop inside backward(), which makes about twice the forward pass's events.
SHARE_BEFORE_CUT = 1 / 3
SHORTEST_POLL_S, _LONGEST_POLL_S = 0.001, 0.01

# In the file, an event takes 250 to 700 bytes.
_FILE_BYTES_PER_EVENT = 700
# Stopping a trace and counting its events has taken up to 18 us an event.
_TRIAL_PAUSE_S_PER_EVENT = 30e-6
# A core that makes events faster also stops them faster, so this holds on any.
_TRIAL_PAUSE_PER_BUSY_TIME = 30
_FEWEST_TRIAL_EVENTS = 5000
# A small trial's stop is mostly fixed cost, so it is pooled with this many events at a usual cost.
POOLED_EVENTS, _USUAL_PAUSE_S_PER_EVENT = 2000, 10e-6
# The estimates are upper bounds, which can be a few times too high.
_FAR_OVER = 4

_EVENTS = "the event budget (--max-events)"
_PAUSE = "the pause budget (--max-pause)"
_DISK = "the disk budget (--max-disk, or free space)"


class Usage(NamedTuple):
    """For how long the current step has been busy, and the most events that it can have made."""

    busy_s: float
    events: float


class Budget:
    """How many events a trace may hold: first the trial step, and after `learn` the window."""

    _pause_per_trial_stop = 2.0
    """The longest of the window's pauses, for each event, over the trial's stop.

    Writing a trace of the host takes up to 1.4 times as long as stopping it.
    """

    def __init__(self, plan: CapturePlan) -> None:
        self._plan = plan
        self._disk_bytes = min(plan.max_bytes, files.scratch_free_bytes() // 2)
        events = min(plan.max_events, plan.max_pause_s / _TRIAL_PAUSE_S_PER_EVENT)
        self._allowed, self.name = max(events, _FEWEST_TRIAL_EVENTS), _PAUSE
        self._limit = self._allowed
        # A trial that has been busy for less than this is within the budgets, whatever it did.
        self._safe_s = min(
            plan.max_events / MAX_EVENTS_PER_S, plan.max_pause_s / _TRIAL_PAUSE_PER_BUSY_TIME
        )
        self._step_events = 0.0
        self._spent = 0.0
        self._rate = float(MAX_EVENTS_PER_S)
        """The most events that the job is taken to make in a second."""

    @property
    def poll_s(self) -> float:
        """The interval at which to call `is_spent`, so that a cut comes in time."""
        return min(max(self._allowed / self._rate / 8, SHORTEST_POLL_S), _LONGEST_POLL_S)

    def begin_step(self) -> None:
        raise NotImplementedError

    def usage(self) -> Usage:
        raise NotImplementedError

    def is_spent(self) -> bool:
        """Return whether the current step has used up what is left. Any thread may ask."""
        raise NotImplementedError

    def fits_another_step(self) -> bool:
        return self._spent_by_steps() + self._step_events * USUAL_STEP_SLACK <= self._allowed

    def is_far_over(self) -> bool:
        """Return whether the trace is surely so large that reading it would pause the job too long.

        That happens when it could not be stopped in time, as in one long call of backward().
        """
        return self._counted_events() > _FAR_OVER * self._limit

    def learn(self, events: int, stop_s: float, whole: Usage, cut_at: Usage | None) -> None:
        """Size the window's budget by the trial, which was stopped at `cut_at` or else whole."""
        pause_s = stop_s * self._pause_per_trial_stop + POOLED_EVENTS * _USUAL_PAUSE_S_PER_EVENT
        self._limit, self.name = min(
            (self._plan.max_events, _EVENTS),
            (self._plan.max_pause_s / pause_s * (events + POOLED_EVENTS), _PAUSE),
            (self._disk_bytes / _FILE_BYTES_PER_EVENT, _DISK),
        )
        self._allowed, self._spent, self._safe_s = self._limit, 0, 0
        self._calibrate(max(events, 1), whole, cut_at)

    def _calibrate(self, events: int, whole: Usage, cut_at: Usage | None) -> None:
        """Work out `_step_events` and the window's estimates, from the trial's true count."""
        raise NotImplementedError

    def _spent_by_steps(self) -> float:
        """Return the events so far, at a boundary."""
        raise NotImplementedError

    def _counted_events(self) -> float:
        """Return the events so far, as far as more than time alone shows them."""
        raise NotImplementedError

    def _too_small(self) -> str:
        return (
            f"one step has about {self._step_events:,.0f} events, and {self.name} is too small "
            "even for a part of it"
        )
