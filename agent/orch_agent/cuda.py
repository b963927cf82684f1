"""The rank's GPU and its CUDA graphs."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Callable

from orch_agent import threads, torch_state
from orch_agent.errors import suppress_own
from orch_agent.native import time
from orch_agent.patches import WeakMap, observed

_POLL_S = 0.001
# A call of the agent's takes microseconds, and a dump of the flight recorder under a second.
_CALLERS_TIMEOUT_S = 10


def version() -> tuple[int, ...] | None:
    """Return the major and minor version of CUDA, or None for a ROCm or CPU build of torch."""
    text = torch_state.loaded().version.cuda
    return tuple(map(int, text.split(".")[:2])) if text else None


class Gpu:
    """The GPU on which a rank trains.

    A job need not call `set_device`. CUDA's current device is then GPU 0, and any call that used
    it would make a context of about 1 GB there, for each rank.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._cuda = torch_state.loaded().cuda
        properties = self._cuda.get_device_properties(index)
        self.total_bytes: int = properties.total_memory
        self.uuids = [f"GPU-{properties.uuid}"] if hasattr(properties, "uuid") else []

    @classmethod
    def find(cls, parameters: Callable[[], Iterable[Any]]) -> Gpu | None:
        """Return the GPU of the parameters, or else the one with most memory reserved, if any."""
        if not torch_state.uses_cuda():
            return None
        for parameter in parameters():
            if parameter.device.type == "cuda":
                return cls(parameter.device.index)
        # An offloaded optimizer has its parameters on the host.
        cuda = torch_state.loaded().cuda
        index = max(range(cuda.device_count()), key=cuda.memory_reserved, default=None)
        return cls(index) if index is not None and cuda.memory_reserved(index) else None

    def counters(self) -> dict[str, int]:
        """Return the allocator's counters, if it keeps any. This makes no CUDA call."""
        with suppress_own(Exception):
            stats = self._cuda.memory_stats_as_nested_dict(self.index)
            return {
                "gpu_bytes": stats["allocated_bytes"]["all"]["current"],
                "gpu_peak_bytes": stats["allocated_bytes"]["all"]["peak"],
                "gpu_reserved_bytes": stats["reserved_bytes"]["all"]["current"],
                "gpu_allocations": stats["allocation"]["all"]["allocated"],
                "allocator_retries": stats["num_alloc_retries"],
            }
        return {}

    def stream(self) -> Any:
        return self._cuda.current_stream(self.index)

    def selected(self) -> Any:
        return self._cuda.device(self.index)


def selected(gpu: Gpu | None) -> Any:
    """Return a context in which the rank's GPU, if it has one, is the current device."""
    return gpu.selected() if gpu else nullcontext()


class Graphs:
    """Tracks the job's CUDA graphs. A replay runs no hook, but may hold a whole training step."""

    def __init__(self) -> None:
        self.replays = 0
        self.latest: weakref.ref[Any] | None = None
        """The graph whose capture began last, or None if none has been seen."""
        self.may_have_missed = False
        """CUDA was in use before the agent was loaded, or native code has launched a graph."""
        self.may_be_capturing = False
        """A graph that is older than the agent may be in mid-capture."""
        self.capture_not_before_s = 0.0
        self.on_optimizer: Callable[[Any], None] = lambda optimizer: None
        """Called whenever a replay has repeated an optimizer's step."""
        self._with_optimizer = WeakMap()
        self._capturing = WeakMap()
        self._callers: set[object] = set()

    @property
    def may_exist(self) -> bool:
        return self.latest is not None or self.replays > 0 or self.may_have_missed

    def watch(self, torch: Any) -> None:
        def begins(graph: Any) -> None:
            self.latest = weakref.ref(graph)
            self._with_optimizer.pop(graph)
            self._capturing.add(graph)
            threads.wait_until(lambda: not self._callers, _CALLERS_TIMEOUT_S, _POLL_S)
            time.sleep(max(self.capture_not_before_s - time.monotonic(), 0))

        def replayed(graph: Any) -> None:
            self.replays += 1
            if optimizer := self._with_optimizer.get(graph):
                self.on_optimizer(optimizer())

        self.may_have_missed = torch_state.uses_cuda()
        cls = torch.cuda.CUDAGraph
        cls.capture_begin = observed(cls.capture_begin, before=begins)
        cls.capture_end = observed(cls.capture_end, after=self._capturing.pop)
        cls.replay = observed(cls.replay, after=replayed)

    def outside_capture(self, action: Callable[..., Any], *args: Any) -> Any:
        """Return what `action` does, or None if any thread is capturing a graph.

        Querying an event or a stream spoils another thread's capture. So one that is about to begin
        waits for `action`.
        """
        caller = object()
        try:
            self._callers.add(caller)
            return (
                None
                if self.latest and (self._capturing or self.may_be_capturing)
                else action(*args)
            )
        finally:
            self._callers.discard(caller)

    def is_capturing(self, optimizer: Any) -> bool:
        """Return whether the optimizer's step went into a graph, and if so remember which."""
        graph = self.latest() if self.latest else None
        if graph is None or not torch_state.loaded().cuda.is_current_stream_capturing():
            return False
        if graph not in self._with_optimizer:
            self._with_optimizer.add(graph, weakref.ref(optimizer))
        return True
