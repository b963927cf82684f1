"""Python stacks of each rank and its loader workers, read from outside by py-spy."""

import contextlib
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import Literal

import psutil
from isal import igzip

from orch_analysis.records import StackFile
from orch_storage.manifest import SamplerResult
from orch_storage.spec import MAX_TRACED_S, SessionSpec
from orch_workers.discovery.process import LOADER_WORKER, is_python
from orch_workers.samplers.base import OK, Site, Target, failed, partial, skipped
from orch_workers.spool import whole_file

# A sample takes py-spy about a millisecond, so this holds it to a twentieth of the node.
_SAMPLES_PER_CORE_S = 50
_LOWEST_RATE_HZ, _HIGHEST_RATE_HZ = 20, 100
# A rank's loader workers all do the same work, so a few, sampled less often, stand for the rest.
_MAX_LOADERS_AT_ONCE = 2
_LOADER_RATE_DIVISOR = 4
_MAX_LOADERS = 32
_LOOK_FOR_LOADERS_EVERY_S = 0.25
_ATTACH_TIMEOUT_S = 5
_EXIT_TIMEOUT_S = 20


def executable() -> str:
    """Beside our own interpreter first, as a service's PATH may not hold its environment."""
    folders = f"{sysconfig.get_path('scripts')}:{Path(sys.executable).parent}"
    found = shutil.which("py-spy", path=folders) or shutil.which("py-spy")
    if found is None:
        raise FileNotFoundError("py-spy is not installed: pip install py-spy")
    return found


def default_rate_hz(ranks: int, cores: int | None) -> int:
    """Lower on a crowded node, where every sample is time taken from a rank."""
    affordable = _SAMPLES_PER_CORE_S * (cores or 1) // max(ranks, 1)
    return min(max(affordable, _LOWEST_RATE_HZ), _HIGHEST_RATE_HZ)


def explain(output: str) -> str:
    if "ermission" in output or "not permitted" in output:
        return "py-spy may not read the process: run orch as root, or give it SYS_PTRACE"
    errors = [line for line in output.splitlines() if line.startswith("Error")]
    return f"py-spy failed: {errors[0] if errors else output.strip()[-200:] or 'it was killed'}"


class Spy:
    """One py-spy for each process: it keys threads by an id that forked processes share."""

    def __init__(self, spec: SessionSpec, folder: Path, role: Literal["rank", "loader"], pid: int):
        # chrometrace alone has times, but it fills the gaps between GIL-only samples.
        form, suffix = ("raw", "txt") if spec.gil else ("chrometrace", "json")
        stem = "stacks" if role == "rank" else f"stacks-loader-{pid}"
        rate_hz = spec.rate_hz or _HIGHEST_RATE_HZ
        if role == "loader":
            rate_hz = max(1, rate_hz // _LOADER_RATE_DIVISOR)
        self.file = StackFile(
            name=f"{stem}.{suffix}.gz", role=role, pid=pid, origin_ns=0, rate_hz=rate_hz
        )
        self._folder, self._raw = folder, folder / f".{stem}.raw"
        self._output = ""
        self.attached = threading.Event()
        command = [
            *(executable(), "record", "--pid", str(pid), "--output", str(self._raw)),
            *("--format", form, "--rate", str(rate_hz), "--threads", "--full-filenames"),
            # Without --idle, a rank that sleeps or blocks is invisible.
            "--gil" if spec.gil else "--idle",
            # Pausing the rank for each sample costs it 5%, and with native frames about half.
            "--native" if spec.native else "--nonblocking",
            *("--duration", str(2 * MAX_TRACED_S)),
        ]
        # At normal priority. Niced, it stalled ranks by up to 26 ms on a busy node, probably by
        # losing its core while it held a lock on their memory map.
        self._process = subprocess.Popen(
            [*_dies_with_us(), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def finish(self) -> str | None:
        """Compresses what it wrote. Returns why there is nothing, if so."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_S)
            self._process.kill()
            self._reader.join(_EXIT_TIMEOUT_S)
            if self._process.wait() != 0 or not self.file.origin_ns or not self._raw.exists():
                return explain(self._output)
            with (
                whole_file(self._folder / self.file.name) as part,
                self._raw.open("rb") as source,
                igzip.open(part, "wb", compresslevel=1) as target,
            ):
                shutil.copyfileobj(source, target)
        except OSError as error:
            return f"its samples could not be spooled: {error.strerror}"
        finally:
            self._raw.unlink(missing_ok=True)
        return None

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if "Sampling process" in line:
                    self.file.origin_ns = time.time_ns()
                    self.attached.set()
                elif line.strip() and "py-spy>" not in line:
                    self._output = (self._output + line)[-2000:]
        self.attached.set()


def _dies_with_us() -> list[str]:
    """py-spy would otherwise go on sampling the job after its worker was killed."""
    setpriv = shutil.which("setpriv")
    return [setpriv, "--pdeathsig", "KILL"] if setpriv else []


class PySpySampler:
    def __init__(self, site: Site) -> None:
        self._site = site
        rate_hz = site.spec.rate_hz or default_rate_hz(len(site.targets), site.record.cpu_count)
        self._spec = site.spec.model_copy(update={"rate_hz": rate_hz})
        self._spies: dict[int, dict[int, Spy]] = {rank: {} for rank in site.targets}
        self._stopping = threading.Event()
        self._launching = threading.Lock()
        self._launched = threading.Event()
        self._stopped = threading.Event()
        self._error: Exception | None = None

    def start(self) -> None:
        executable()
        # A child's death signal comes when the thread that started it ends, so one starts them all.
        threading.Thread(target=self._launch_until_stopped, daemon=True).start()
        deadline_s = time.monotonic() + _ATTACH_TIMEOUT_S
        self._launched.wait(_ATTACH_TIMEOUT_S)
        for spy in self._all():
            spy.attached.wait(max(0, deadline_s - time.monotonic()))

    def stop(self) -> dict[int, SamplerResult]:
        self._stopping.set()
        with self._launching:
            spies = self._all()
        try:
            ended_early = {spy for spy in spies if not spy.is_running}
            for spy in spies:
                spy.interrupt()
            return {rank: self._finish(rank, ended_early) for rank in self._spies}
        finally:
            self._stopped.set()

    def _finish(self, rank: int, ended_early: set[Spy]) -> SamplerResult:
        target = self._site.targets[rank]
        problems = {pid: spy.finish() for pid, spy in self._spies[rank].items()}
        spies = self._spies[rank]
        target.record.stacks = [spy.file for pid, spy in spies.items() if problems[pid] is None]
        pid = target.process.pid
        if pid not in spies:
            if self._error:
                return failed(f"py-spy could not be started: {self._error}")
            return skipped("the process does not run Python")
        if problem := problems[pid]:
            return failed(problem)
        return partial("the process exited") if spies[pid] in ended_early else OK

    def _all(self) -> list[Spy]:
        return [spy for spies in self._spies.values() for spy in list(spies.values())]

    def _launch_until_stopped(self) -> None:
        # Ray blocks this in its threads, and py-spy, which it stops, would inherit that.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        try:
            while True:
                with self._launching:
                    if self._stopping.is_set():
                        break
                    for rank, target in self._site.targets.items():
                        self._launch(target, self._spies[rank])
                self._launched.set()
                self._stopping.wait(_LOOK_FOR_LOADERS_EVERY_S)
        except OSError as error:
            self._error = error
        self._launched.set()
        self._stopped.wait()

    def _launch(self, target: Target, spies: dict[int, Spy]) -> None:
        """Loader workers come and go with each epoch."""
        spec, pid = self._spec, target.process.pid
        if not self._launched.is_set() and _runs_python(target):
            spies[pid] = Spy(spec, target.folder, "rank", pid)
        for loader in loader_pids(pid):
            running = sum(spy.is_running for spy in spies.values())
            has_room = running <= _MAX_LOADERS_AT_ONCE and len(spies) <= _MAX_LOADERS
            if loader not in spies and has_room:
                spies[loader] = Spy(spec, target.folder, "loader", loader)


def _runs_python(target: Target) -> bool:
    """A process that is gone counts, so that py-spy reports it."""
    try:
        maps = Path(f"/proc/{target.process.pid}/maps").read_bytes()
        return b"libpython" in maps or is_python(psutil.Process(target.process.pid))
    except (OSError, psutil.Error):
        return True


def loader_pids(pid: int) -> list[int]:
    """Children, or under a fork server grandchildren. psutil would read every process for this."""
    found = []
    for child in _children(pid):
        with contextlib.suppress(OSError):
            is_loader = Path(f"/proc/{child}/comm").read_bytes().strip() == LOADER_WORKER.encode()
            if is_loader:
                found.append(child)
            elif b"forkserver" in Path(f"/proc/{child}/cmdline").read_bytes():
                found += loader_pids(child)
    return found


def _children(pid: int) -> list[int]:
    try:
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        if lists:
            return [int(child) for child in " ".join(lists).split()]
        # Not every kernel has those files.
        return [child.pid for child in psutil.Process(pid).children()]
    except (OSError, psutil.Error):
        return []
