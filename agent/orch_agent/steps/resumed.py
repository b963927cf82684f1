"""Finds the step from which a launch resumed, by the counters that the job keeps itself."""

from __future__ import annotations

import sys
from typing import Any

from orch_agent import torch_state

STEPS_COMPARED = 3


class Resumption:
    """A counter is a number that grows by one in each of the first steps, whatever its name.

    Only the main script's globals are read: asking for a function's locals keeps them alive.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.is_by_optimizer = False
        self._offsets: dict[str | None, int] | None = None

    def note(self, step: int, optimizer: Any) -> None:
        """Call it at the end of each of the first steps."""
        names = getattr(sys.modules.get("__main__"), "__dict__", {})
        counts: dict[str | None, int] = {k: v for k, v in list(names.items()) if type(v) is int}
        if (updates := _updates(optimizer)) is not None:
            counts[None] = updates - 1
        offsets = {name: count - step + 1 for name, count in counts.items()}
        self._offsets = (
            offsets if self._offsets is None else dict(offsets.items() & self._offsets.items())
        )
        if step == STEPS_COMPARED and self._offsets:
            self.is_by_optimizer = None in self._offsets
            # Beside the count of all steps there may be one of this epoch's batches.
            self.step = max(self._offsets.get(None, max(self._offsets.values())), 0)


def _updates(optimizer: Any) -> int | None:
    """Return an optimizer's own count, unless reading it would wait for a GPU."""
    state: object = next(iter(getattr(optimizer, "state", {}).values()), {})
    count = state.get("step") if isinstance(state, dict) else None
    if count is None or type(count) is int:
        return count
    return int(count) if type(count) is torch_state.loaded().Tensor and count.is_cpu else None
