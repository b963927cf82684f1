"""Notes what goes wrong in a node's GPUs and links: Xid events, ECC errors and error counts."""

import contextlib
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

from orch_analysis.schema.records import HardwareError

INFINIBAND = Path("/sys/class/infiniband")

_LINK_COUNTERS = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")
_NVLINK_COUNTERS = {"REPLAY": "replays", "RECOVERY": "recoveries", "CRC_DATA": "CRC errors"}
_KEPT, _RECENT_S = 64, 900


class Hardware:
    """Only what changes after this is made counts: a counter's total may be years old."""

    def __init__(self) -> None:
        self._errors: deque[HardwareError] = deque(maxlen=_KEPT)
        self._gpus = _Gpus()
        self._counts = self._read()

    def recent(self) -> list[HardwareError]:
        """Read the counters again, and return the errors of the last quarter of an hour."""
        before, now_ns = self._counts, time.time_ns()
        self._counts = counts = self._read()
        new = Counter({key: counts[key] - before.get(key, counts[key]) for key in counts})
        new.update(self._gpus.xids())
        self._errors += [
            HardwareError(time_ns=now_ns, device=device, kind=kind, count=count)
            for (device, kind), count in new.items()
            if count > 0
        ]
        return [error for error in list(self._errors) if now_ns - error.time_ns < _RECENT_S * 1e9]

    def close(self) -> None:
        self._gpus.close()

    def _read(self) -> dict[tuple[str, str], int]:
        counts = self._gpus.counts()
        for port in INFINIBAND.glob("*/ports/*"):
            for name in _LINK_COUNTERS:
                with contextlib.suppress(OSError, ValueError):
                    device = f"InfiniBand {port.parent.parent.name} port {port.name}"
                    counts[device, name] = int((port / "counters" / name).read_text())
        return counts


class _Gpus:
    """NVML may refuse any call, and a node may have no driver."""

    def __init__(self) -> None:
        import pynvml

        self._nvml, self._handles = pynvml, dict[str, Any]()
        self._events: Any = None
        self._is_open = False
        with self._refusals():
            pynvml.nvmlInit()
            self._is_open = True
            for index in range(pynvml.nvmlDeviceGetCount()):
                with self._refusals():
                    self._handles[f"GPU {index}"] = pynvml.nvmlDeviceGetHandleByIndex(index)
            self._events = pynvml.nvmlEventSetCreate()
        for handle in self._handles.values() if self._events else ():
            with self._refusals():
                pynvml.nvmlDeviceRegisterEvents(
                    handle, pynvml.nvmlEventTypeXidCriticalError, self._events
                )

    def counts(self) -> dict[tuple[str, str], int]:
        nvml, counts = self._nvml, {}
        fields = [
            getattr(nvml, f"NVML_FI_DEV_NVLINK_{name}_ERROR_COUNT_TOTAL")
            for name in _NVLINK_COUNTERS
        ]
        for device, handle in self._handles.items():
            with self._refusals():
                counts[device, "uncorrected ECC errors"] = nvml.nvmlDeviceGetTotalEccErrors(
                    handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
                )
            with self._refusals():
                values = nvml.nvmlDeviceGetFieldValues(handle, fields)
                for name, value in zip(_NVLINK_COUNTERS.values(), values, strict=True):
                    if value.nvmlReturn == nvml.NVML_SUCCESS:
                        counts[device, f"NVLink {name}"] = value.value.ullVal
        return counts

    def xids(self) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        with self._refusals():  # An empty queue is a timeout.
            while self._events and len(found) < _KEPT:
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0)
                found.append(
                    (f"GPU {self._nvml.nvmlDeviceGetIndex(event.device)}", f"Xid {event.eventData}")
                )
        return found

    def close(self) -> None:
        events, self._events, self._handles = self._events, None, {}
        with self._refusals():
            if events:
                self._nvml.nvmlEventSetFree(events)
            if self._is_open:
                self._nvml.nvmlShutdown()

    def _refusals(self) -> contextlib.suppress:
        return contextlib.suppress(self._nvml.NVMLError)
