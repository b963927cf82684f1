"""Reads GPUs through NVML. Only a node has its binding, so no client may import this."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from orch_analysis.reduce.metrics import COUNTED_POWER
from orch_analysis.schema.records import GpuDevice
from orch_workers.samplers.base import NotApplicable
from orch_workers.samplers.table import BIT_MASK, Rates, Reading


def _newest(newer: str, older: str) -> Callable[..., Any]:
    """Return a function that calls `newer`, or `older` if the driver or the binding lacks it."""

    def call(*args: Any) -> Any:
        with contextlib.suppress(AttributeError, pynvml.NVMLError_FunctionNotFound):
            return getattr(pynvml, newer)(*args)
        return getattr(pynvml, older)(*args)

    return call


_temperature = _newest("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
_clock_events = _newest(
    "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
)

# NVML counts in mW, mJ, bytes and MHz.
FIELDS: dict[str, Callable[[Any], float]] = {
    "utilization_pct": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_free_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).free,
    "power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "temperature_c": lambda gpu: _temperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "sm_clock_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM),
    BIT_MASK: _clock_events,
    COUNTED_POWER: lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
}

# The performance counters of Hopper and later, as shares of the time since the last reading.
# Unlike `utilization_pct`, which changes only every 0.2 s, they do not lag.
COUNTERS = {
    "busy_pct": "GRAPHICS_UTIL",
    "sm_busy_pct": "SM_UTIL",
    "sm_occupancy_pct": "SM_OCCUPANCY",
    "tensor_pct": "ANY_TENSOR_UTIL",
    "fp32_pct": "FP32_UTIL",
    "memory_bandwidth_pct": "DRAM_BW_UTIL",
}


class Counters:
    """A GPU's performance counters (GPM). `unavailable` gets the reason for each refusal."""

    def __init__(self, handle: Any, unavailable: dict[str, str]) -> None:
        self._handle, self._unavailable = handle, unavailable
        self._samples: list[Any] = []
        with self._noting_refusal():
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise pynvml.NVMLError_NotSupported
            self._samples += (pynvml.nvmlGpmSampleAlloc() for _ in range(2))
            pynvml.nvmlGpmSampleGet(handle, self._samples[1])

    def read(self) -> Reading:
        reading: dict[str, float | None] = dict.fromkeys(COUNTERS)
        if not self._samples:
            return reading
        with self._noting_refusal():
            request = pynvml.c_nvmlGpmMetricsGet_t()
            request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(COUNTERS)
            for metric, name in zip(request.metrics, COUNTERS.values(), strict=False):
                metric.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{name}")
            self._samples.reverse()
            request.sample1, request.sample2 = self._samples
            pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
            pynvml.nvmlGpmMetricsGet(request)
            for metric, column in zip(request.metrics, COUNTERS, strict=False):
                if metric.nvmlReturn != pynvml.NVML_SUCCESS:
                    self._unavailable[column] = str(pynvml.NVMLError(metric.nvmlReturn))
                elif math.isfinite(metric.value):
                    reading[column] = metric.value
        return reading

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlGpmSampleFree(self._samples.pop())

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except pynvml.NVMLError as error:
            self._unavailable.update(dict.fromkeys(COUNTERS, str(error)))
            self.close()


class Gpu:
    """One GPU. It is known by its UUID, since NVML and CUDA number GPUs differently."""

    def __init__(self, index: int) -> None:
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.device = GpuDevice(uuid=pynvml.nvmlDeviceGetUUID(self._handle), name=None)
        with contextlib.suppress(pynvml.NVMLError):
            self.device.name = pynvml.nvmlDeviceGetName(self._handle)
        self._energy = Rates({COUNTED_POWER: self._field(COUNTED_POWER)})
        self.counters = Counters(self._handle, self.device.unavailable)

    def read(self, interval_ns: int) -> Reading:
        """Read every field. The energy counter becomes the mean power since the last reading."""
        reading = {name: self._field(name) for name in FIELDS} | dict(self.counters.read())
        return reading | self._energy.update({COUNTED_POWER: reading[COUNTED_POWER]}, interval_ns)

    def processes(self) -> dict[int, int | None] | None:
        """Return the bytes that each process holds, by its pid on the host, or None if refused."""
        try:
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except pynvml.NVMLError as error:
            self.device.unavailable["other_processes"] = str(error)
            return None
        return {user.pid: user.usedGpuMemory for user in users}

    def _field(self, name: str) -> float | None:
        try:
            return FIELDS[name](self._handle)
        except pynvml.NVMLError as error:
            self.device.unavailable[name] = str(error)
            return None


def open_gpus() -> list[Gpu]:
    """Start NVML and return its GPUs. Unless this raises, call `close_gpus` later."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        raise NotApplicable("the node has no NVIDIA driver") from error
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # The count includes GPUs that this container may not open.
        with contextlib.suppress(pynvml.NVMLError):
            gpus.append(Gpu(index))
    if not gpus:
        pynvml.nvmlShutdown()
        raise NotApplicable("the node has no GPU that NVML can open")
    return gpus


def close_gpus(gpus: list[Gpu]) -> None:
    for gpu in gpus:
        gpu.counters.close()
    pynvml.nvmlShutdown()
