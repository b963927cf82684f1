"""GPU utilisation, memory, power, energy, temperature, clocks, counters and processes."""

from orch_analysis.reduce.metrics import COUNTED_POWER, add_gpus
from orch_analysis.schema import records
from orch_analysis.schema.records import GpuDevice, GpuProcess
from orch_storage.manifest import SamplerResult
from orch_workers.host.hardware import Hardware
from orch_workers.samplers.base import SamplerKind, Site, Target
from orch_workers.samplers.system import shown_as
from orch_workers.samplers.table import BIT_MASK, TableSampler


class NvmlSampler(TableSampler):
    def __init__(self, site: Site) -> None:
        super().__init__(site, records.GPU_TABLE)

    def start(self) -> None:
        from orch_workers.samplers.gpus import open_gpus

        self._gpus = open_gpus()
        self._hardware = Hardware()
        super().start()

    def stop(self) -> dict[int, SamplerResult]:
        from orch_workers.samplers.gpus import close_gpus

        try:
            results = super().stop()
            self._tie_to_ranks()
            self.site.record.hardware = self._hardware.recent()
        finally:
            self._hardware.close()
            close_gpus(self._gpus)
        self.site.record.gpus = [gpu.device for gpu in self._gpus]
        return results

    def sample(self, interval_ns: int) -> None:
        for gpu in self._gpus:
            self.table.add(gpu.read(interval_ns), interval_ns, gpu.device.uuid)

    def _tie_to_ranks(self) -> None:
        users = {gpu.device.uuid: gpu.processes() for gpu in self._gpus}
        for rank, target in self.site.targets.items():
            target.record.gpu_uuids = target.record.gpu_uuids or _gpus_of(target, users)
            for gpu in self._gpus:
                if gpu.device.uuid in target.record.gpu_uuids:
                    gpu.device.ranks.append(rank)
        for gpu in self._gpus:
            if (found := users[gpu.device.uuid]) is not None:
                self._note_others(gpu.device, found)

    def _note_others(self, device: GpuDevice, found: dict[int, int | None]) -> None:
        ranks = {self.site.targets[rank].process.pid for rank in device.ranks}
        if not ranks <= found.keys():
            device.unavailable["other_processes"] = "NVML's pids are of another namespace"
            return
        device.other_processes = []
        for pid in sorted(found.keys() - ranks):
            shown_pid, name = shown_as(self.site, pid)
            device.other_processes.append(
                GpuProcess(pid=shown_pid, name=name, memory_bytes=found[pid])
            )


def _gpus_of(target: Target, users: dict[str, dict[int, int | None] | None]) -> list[str]:
    """Return the GPU of a rank whose agent named none, or no GPU if that is in doubt."""
    visible = (target.process.visible_gpus or "").strip()
    named = [uuid for uuid in users if visible.startswith("GPU-") and uuid.startswith(visible)]
    used = [uuid for uuid, pids in users.items() if target.process.pid in (pids or ())]
    return next((uuids for uuids in (named, used) if len(uuids) == 1), [])


NVML = SamplerKind(
    name="nvml",
    make=NvmlSampler,
    files=(records.table_parts(records.GPU_TABLE),),
    reduce=add_gpus,
    columns=(
        *("utilization_pct", "memory_used_bytes", "memory_free_bytes", "power_w"),
        *("temperature_c", "sm_clock_mhz", "memory_clock_mhz", BIT_MASK, COUNTED_POWER),
        *("busy_pct", "sm_busy_pct", "sm_occupancy_pct", "tensor_pct", "fp32_pct"),
        "memory_bandwidth_pct",
    ),
    is_default=True,
    is_bounded=True,
)
