"""The interface of an in-process profiler."""

from __future__ import annotations

from typing import Callable, NamedTuple

from orch_agent.cuda import Gpu, Graphs
from orch_agent.probes.gpu import GpuClock
from orch_agent.threads import MainThreadCall


class Rank(NamedTuple):
    """The parts of the agent that a profiler uses."""

    gpu: Callable[[], Gpu | None]
    graphs: Graphs
    clock: GpuClock
    usual_lead_ns: Callable[[], int | None]
    """Returns how far the host was ahead of its GPU before the capture, if that is known."""
    is_busy: Callable[[str | None], bool]
    """Returns whether the process group of that name is in regular use."""
    check_budget: Callable[[], None]
    """Cuts a trace that is over its budget. Call it in mid-step on the training thread."""
    check_on_main_thread: MainThreadCall | None


class Profiler:
    """A profiler that a capture drives. Each method does nothing unless it is overridden.

    `overtake`, `give_way`, `export` and `release` can be called on any thread, and the rest at a
    safe point on the training thread. A method that the job's exception interrupted is called
    again, and must then finish its work.
    """

    @property
    def over_budget(self) -> str | None:
        """The budget that the current step has used up, if the profiler needs a `cut`."""
        return None

    def lead_in(self) -> None:
        """Start the trial step, in which the profiler may measure what it costs."""

    def warm_up(self) -> None:
        """Start the warm-up steps, whose events are discarded."""

    def start(self, step: int) -> None:
        """Start recording the window, whose first step is `step`."""

    def next_step(self, step: int) -> None:
        """Begin another step of the window."""

    def budget_reached(self) -> str | None:
        """Return the budget that another step would exceed, if any."""
        return None

    def enter_range(self, name: str) -> None:
        """Note that the job enters a named range."""

    def exit_range(self, name: str) -> None:
        """Note that the job leaves a named range, which it may have entered before the window."""

    def finish_step(self) -> None:
        """Wait for the last step's work on the GPU, before a warm-up or a stop at a boundary."""

    def cut(self) -> None:
        """Stop recording in the middle of a step."""

    def settle(self) -> bool:
        """Get ready for a warm-up or a stop, and return whether that can be done now."""
        return True

    def stop(self) -> None:
        """Stop all recording. This must be safe at any stage, and more than once."""

    def wind_down(self) -> bool:
        """Clean up at the boundaries after a stop, and return whether that is done."""
        return True

    def overtake(self) -> None:
        """Give up, since the job starts its own profiler on another thread before ours can stop."""

    def give_way(self) -> None:
        """Restore the job's settings, since its own profiler is about to start."""

    def export(self, folder: str) -> dict[str, str]:
        """Write what the window recorded, and return the files' paths by kind."""
        return {}

    def release(self) -> None:
        """Free what was recorded."""
