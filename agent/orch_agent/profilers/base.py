"""What a capture asks of a profiler."""

from __future__ import annotations


class Refused(Exception):
    """The profiler will not run, for a reason that the user should read."""


class Profiler:
    """All but `export` and `release` are called at a safe point on the training thread."""

    step_limit: tuple[int, str] | None = None
    """How many steps fit this profiler's budget and which budget that is, once known."""

    def lead_in(self) -> None:
        """The first step before the window begins."""

    def warm_up(self) -> None:
        """The second begins."""

    def start(self, step: int) -> None:
        """The window opens."""

    def next_step(self, step: int) -> None:
        """Another step of the window begins."""

    def enter_range(self, name: str) -> None:
        """The job enters a named range."""

    def exit_range(self, name: str) -> None:
        """The job leaves a named range, which it may have entered before the window."""

    def settle(self) -> bool:
        """Comes before a warm-up or a stop, and returns whether that is safe yet."""
        return True

    def stop(self) -> None:
        """Leaves nothing running. Safe at any stage, and more than once."""

    def export(self, folder: str) -> dict[str, str]:
        """Writes what the window recorded. Returns each file's path, by what it holds."""
        return {}

    def release(self) -> None:
        """Frees what was recorded."""
