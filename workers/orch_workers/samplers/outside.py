"""Runs the samplers that need no agent. One that fails never stops another."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orch_agent.history import snapshot
from orch_storage.manifest import SamplerResult
from orch_workers.samplers.base import NotApplicable, Sampler, Site, failed, skipped
from orch_workers.samplers.nvml import NvmlSampler
from orch_workers.samplers.pyspy import PySpySampler
from orch_workers.samplers.system import SystemSampler

SAMPLERS: dict[str, Callable[[Site], Sampler]] = {
    "pyspy": PySpySampler,
    "nvml": NvmlSampler,
    "system": SystemSampler,
}


class OutsideSamplers:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._lock = threading.Lock()
        self._stopped = False
        self._running: dict[str, Sampler] = {}
        self._results: dict[str, dict[int, SamplerResult]] = {}

    def start(self) -> None:
        with self._lock:
            for name in self._site.spec.active_samplers:
                if name in SAMPLERS and not self._stopped:
                    self._start(name)

    def stop(self) -> dict[int, dict[str, SamplerResult]]:
        """Each rank's results. Calling it again gives the same."""
        with self._lock, ThreadPoolExecutor() as pool:
            self._stopped = True
            list(pool.map(self._stop, list(self._running)))
        return {
            rank: {name: self._results[name][rank] for name in SAMPLERS if name in self._results}
            for rank in self._site.targets
        }

    def recent_points(self) -> dict[str, list[dict[str, Any]]]:
        """The newest rows of the node's tables, for a live chart."""
        return {
            name: snapshot(sampler.table.recent)
            for name, sampler in list(self._running.items())
            if isinstance(sampler, SystemSampler | NvmlSampler)
        }

    def _start(self, name: str) -> None:
        try:
            sampler = SAMPLERS[name](self._site)
            sampler.start()
        except Exception as error:
            self._note(name, error)
        else:
            self._running[name] = sampler

    def _stop(self, name: str) -> None:
        try:
            self._results[name] = self._running.pop(name).stop()
        except Exception as error:
            self._note(name, error)

    def _note(self, name: str, error: Exception) -> None:
        result = skipped if isinstance(error, NotApplicable) else failed
        self._results[name] = dict.fromkeys(self._site.targets, result(str(error) or repr(error)))
