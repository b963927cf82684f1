"""What a probe implements, and what it is given."""

from __future__ import annotations

from typing import Any, Callable

from orch_agent.cuda import Gpu, Graphs
from orch_agent.gpu_memory import GpuMemory

Row = dict[str, Any]
"""Values by the name of their series, at the moment `time_ns` at which `step` began."""


class Subject:
    """What the probes observe. `parameters` returns the model's, which know the rank's GPU."""

    def __init__(
        self, parameters: Callable[[], list[Any]], graphs: Graphs, memory: GpuMemory
    ) -> None:
        self.parameters, self.graphs, self.memory = parameters, graphs, memory
        self.gpu: Gpu | None = None
        """None until the rank is seen to use one."""
        self.in_session = False
        self.skipped_updates = 0
        """How many in a row `GradScaler` has skipped."""


class Probe:
    """Adds its series to the rows that it is given. Each method does nothing unless overridden.

    A probe that raises is dropped, and the others go on.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def each_step(self, boundary: Row) -> None:
        """Called on the training thread, between steps. It may take a few microseconds."""

    def each_second(self, reading: Row) -> None:
        """Called there too, at most once a second. Its values must be whole numbers."""

    def complete(self, reading: Row) -> None:
        """Called soon after `each_second` on the agent's thread, where CUDA must not be used."""

    def is_due_each_step(self) -> bool:
        """Return whether `each_step` has anything to do. It is asked once a second."""
        return False
