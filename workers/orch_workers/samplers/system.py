"""CPU, memory, disk and network for the node; CPU, run-queue wait and memory for each rank."""

import contextlib
import os
import time
from pathlib import Path
from typing import Literal

import psutil

from orch_analysis.reduce.metrics import add_system
from orch_analysis.schema import records
from orch_analysis.schema.records import BusyProcess
from orch_storage.manifest import SamplerResult
from orch_workers.discovery.process import LOADER_WORKER
from orch_workers.discovery.scope import is_allowed, pod_of, scope_of
from orch_workers.host import proc
from orch_workers.host.own import OWN_PROCESS_VARIABLE
from orch_workers.samplers.base import SamplerKind, Site, Target, partial
from orch_workers.samplers.table import Rates, Reading, Table, TableSampler

_BUSIEST_KEPT = 8
_HIDDEN = "a process of another user or namespace"
_BUSY_CORES = 0.05


class SystemSampler(TableSampler):
    def __init__(self, site: Site) -> None:
        super().__init__(site, records.SYSTEM_TABLE)
        self._disks = {path.name for path in Path("/sys/block").glob("*") if _is_hardware(path)}

    def start(self) -> None:
        self._ranks = {
            rank: _RankMeter(target, self.site.options.samples_per_point)
            for rank, target in self.site.targets.items()
        }
        self._cpu_before, self._began_s = _cpu_by_process(), time.monotonic()
        self._rates = Rates(self._totals())
        super().start()

    def stop(self) -> dict[int, SamplerResult]:
        results = super().stop()
        self.site.record.busiest = self._busiest()
        for rank, meter in self._ranks.items():
            meter.table.close()
            if meter.exited:
                results[rank] = partial("the process exited")
        return results

    def sample(self, interval_ns: int) -> None:
        rates = self._rates.update(self._totals(), interval_ns)
        busy, idle = rates.pop("cpu_busy_s") or 0, rates.pop("cpu_idle_s") or 0
        memory, disk = psutil.virtual_memory(), psutil.disk_usage("/")
        levels = {
            "cpu_pct": 100 * busy / (busy + idle) if busy + idle else None,
            "memory_used_pct": memory.percent,
            "memory_available_bytes": memory.available,
            "disk_used_pct": disk.percent,
        }
        self.table.add(levels | rates, interval_ns)
        for meter in self._ranks.values():
            meter.sample(interval_ns)

    def _totals(self) -> Reading:
        cpu = psutil.cpu_times()
        by_disk = psutil.disk_io_counters(perdisk=True, nowrap=False)
        disks = [counters for name, counters in by_disk.items() if name in self._disks]
        sent, received = _network_totals()
        return {
            "cpu_busy_s": cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq + cpu.steal,
            "cpu_idle_s": cpu.idle + cpu.iowait,
            "disk_iops": sum(d.read_count + d.write_count for d in disks) if disks else None,
            "disk_read_bytes_per_s": sum(d.read_bytes for d in disks) if disks else None,
            "disk_write_bytes_per_s": sum(d.write_bytes for d in disks) if disks else None,
            "network_sent_bytes_per_s": sent,
            "network_received_bytes_per_s": received,
        }

    def _busiest(self) -> list[BusyProcess]:
        elapsed_s = time.monotonic() - self._began_s
        cores = {
            pid: (cpu_s - self._cpu_before.get(pid, 0)) / elapsed_s
            for pid, cpu_s in _cpu_by_process().items()
        }
        busiest: list[BusyProcess] = []
        for pid in sorted(cores, key=cores.__getitem__, reverse=True):
            if cores[pid] < _BUSY_CORES or len(busiest) >= _BUSIEST_KEPT + len(self._ranks):
                break
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                owner, used = self._owner(process), round(cores[pid], 2)
                is_ours = owner == "job" or (owner == "orch" and _is_like_us(process))
                shown = (pid, _name(pid)) if is_ours else shown_as(self.site, pid)
                busiest.append(
                    BusyProcess(pid=shown[0], name=shown[1], cpu_cores=used, owner=owner)
                )
        return busiest

    def _owner(self, process: psutil.Process) -> Literal["job", "orch", "other"]:
        pids = {target.process.pid for target in self.site.targets.values()}
        if process.pid in pids or (process.name() == LOADER_WORKER and process.ppid() in pids):
            return "job"
        with contextlib.suppress(psutil.AccessDenied):
            # Ray overwrites its workers' environment to give them a title.
            if OWN_PROCESS_VARIABLE in process.environ() or process.pid == os.getpid():
                return "orch"
        return "other"


def shown_as(site: Site, pid: int) -> tuple[int, str]:
    """Return the pid and the name of another process, if the job's own team may know of it."""
    with contextlib.suppress(OSError, psutil.Error):
        pod, scopes = pod_of(pid), {target.process.scope for target in site.targets.values()}
        if is_allowed(pod) and scope_of(pid, pod) in scopes:
            return pid, _name(pid)
    return 0, _HIDDEN


def _is_like_us(process: psutil.Process) -> bool:
    """Return whether it has this worker's user and pod, as another team's own orch has not."""
    return process.uids().real == os.getuid() and pod_of(process.pid) == pod_of(os.getpid())


def _name(pid: int) -> str:
    return psutil.Process(pid).name().encode(errors="replace").decode()


class _RankMeter:
    def __init__(self, target: Target, samples_per_point: int) -> None:
        self.table = Table(target.folder, records.PROCESS_TABLE, samples_per_point)
        self.exited = False
        self._pid = pid = target.process.pid
        thread_id = target.process.agent and target.process.agent.native_thread_id
        thread = proc.thread_folders(pid).get(thread_id) if thread_id else None
        self._schedstat = (thread or Path(f"/proc/{pid}/task/{pid}")) / "schedstat"
        self._rates = Rates({})
        self._read(1)

    def sample(self, interval_ns: int) -> None:
        if reading := self._read(interval_ns):
            self.table.add(reading, interval_ns)

    def _read(self, interval_ns: int) -> Reading | None:
        if self.exited:
            return None
        try:
            process = psutil.Process(self._pid)
            cpu, rss_bytes = process.cpu_times(), process.memory_info().rss
        except psutil.Error:
            rss_bytes = 0
        # A zombie has no memory.
        self.exited = not rss_bytes
        if self.exited:
            return None
        totals = {"cpu_pct": 100 * (cpu.user + cpu.system), "runqueue_wait_pct": self._wait()}
        return self._rates.update(totals, interval_ns) | {"rss_bytes": rss_bytes}

    def _wait(self) -> float | None:
        """Return the total wait for a core in hundredths of a second: its rate is a percentage."""
        try:
            return int(self._schedstat.read_text().split()[1]) / 1e7
        except (OSError, IndexError):
            return None


def _is_hardware(block_device: Path) -> bool:
    """Return False for partitions, RAID and LVM, which repeat the traffic of their disks."""
    return (block_device / "device").exists()


def _network_totals() -> tuple[int | None, int | None]:
    """Return the bytes sent and received, as process 1 sees them: a pod has its own network."""
    sent = received = 0
    try:
        lines = Path("/proc/1/net/dev").read_text().splitlines()[2:]
    except OSError:
        return None, None
    for line in lines:
        name, _, counters = line.strip().partition(":")
        # Loopback never leaves the node, and the others repeat what a real interface carries.
        if not name.startswith(("lo", "veth", "cali", "lxc", "cni", "docker", "br-", "bond")):
            received += int(counters.split()[0])
            sent += int(counters.split()[8])
    return sent, received


def _cpu_by_process() -> dict[int, float]:
    used = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            used[pid] = times.user + times.system
    return used


SYSTEM = SamplerKind(
    name="system",
    make=SystemSampler,
    files=(records.table_parts(records.SYSTEM_TABLE), records.table_parts(records.PROCESS_TABLE)),
    reduce=add_system,
    columns=(
        *("cpu_pct", "memory_used_pct", "memory_available_bytes", "disk_used_pct", "disk_iops"),
        *("disk_read_bytes_per_s", "disk_write_bytes_per_s"),
        *("network_sent_bytes_per_s", "network_received_bytes_per_s"),
    ),
    is_default=True,
    is_bounded=True,
)
