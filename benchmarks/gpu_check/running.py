"""Starts one of the check's jobs with `orch run`, times it, and runs `orch profile` on it."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_TIMEOUT_S = 150
_TIMING_S = 1.5


class JobFailed(Exception):
    pass


class Profile(NamedTuple):
    summary: dict[str, Any]
    folder: Path

    @property
    def problems(self) -> list[str]:
        """Return the reason of each rank that is not `ok`."""
        return [rank["reason"] for rank in self.summary["ranks"] if rank["status"] != "ok"]

    @property
    def has_kernels(self) -> bool:
        return all(rank["gpu"] and rank["gpu"]["compute_us"] for rank in self.summary["ranks"])


class Mark(NamedTuple):
    """A moment at which the job had waited for its GPU."""

    time_s: float
    step: float
    is_faulty: float


class Job:
    def __init__(
        self, name: str, folder: Path, process: subprocess.Popen[bytes], end_s: float
    ) -> None:
        self._name, self._folder, self._process = name, folder, process
        self._end_s = min(end_s, time.monotonic() + _TIMEOUT_S)

    def step_ms(self, *, faulty: bool = False) -> float:
        """Turn the fault on or off, and return the mean step as the job itself times it."""
        flag = self._folder / "faulty"
        flag.touch() if faulty else flag.unlink(missing_ok=True)
        since_s = time.monotonic()

        def mean_ms() -> float | None:
            marks = [m for m in self._marks() if m.time_s > since_s and m.is_faulty == faulty]
            if not marks or (span_s := marks[-1].time_s - marks[0].time_s) < _TIMING_S:
                return None
            return 1000 * span_s / (marks[-1].step - marks[0].step)

        return float(self._wait_for(mean_ms, "steps"))

    def time_lost(self, step_ms: float, action: Callable[[], Profile]) -> tuple[Profile, float]:
        """Return the action's result, and by how many ms the job fell behind its pace meanwhile."""
        first, result = self._marks()[-1], action()
        self.step_ms()
        last = self._marks()[-1]
        return result, 1000 * (last.time_s - first.time_s) - step_ms * (last.step - first.step)

    def profile(self, *flags: str) -> Profile:
        store = self._folder / "store"
        command = ["orch", "profile", "--job", self._name, "--store", str(store), "--json", *flags]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=self._end_s - time.monotonic()
            )
        except subprocess.TimeoutExpired:
            raise JobFailed("time ran out while waiting for `orch profile`") from None
        self._require_alive()
        summary = json.loads(done.stdout or "{}")
        if "ranks" not in summary:
            raise JobFailed(f"`orch profile` failed: {done.stderr.strip()[-600:]}")
        return Profile(summary, next(store.rglob(summary["session"]["id"])))

    def findings_after_its_end(self) -> list[dict[str, Any]]:
        """Turn the fault on, wait for the job to die of it, and return what its record says."""
        (self._folder / "faulty").touch()
        try:
            self._process.wait(self._end_s - time.monotonic())
        except subprocess.TimeoutExpired:
            raise JobFailed("time ran out while waiting for its end") from None
        command = ["orch", "history", "--job", self._name, "--store", str(self._folder / "store")]
        done = subprocess.run([*command, "--json"], capture_output=True, timeout=_TIMEOUT_S)
        return list(json.loads(done.stdout or "{}").get("findings", []))

    def _marks(self) -> list[Mark]:
        lines = (self._folder / "steps").read_text().split("\n")[:-1]
        return [Mark(*map(float, line.split())) for line in lines]

    def _require_alive(self) -> None:
        if self._process.poll() is not None:
            log = (self._folder / "log").read_text(errors="replace").strip()
            raise JobFailed(f"it ended with status {self._process.returncode}: {log[-600:]}")

    def _wait_for(self, condition: Callable[[], Any], what: str) -> Any:
        while not (value := condition()):
            self._require_alive()
            if time.monotonic() > self._end_s:
                raise JobFailed(f"time ran out while waiting for {what}")
            time.sleep(0.1)
        return value


@contextlib.contextmanager
def running(folder: Path, workload: str, ranks: int, device: str, end_s: float) -> Iterator[Job]:
    """Yield the job once it has warmed up. No wait for it goes past the monotonic time `end_s`."""
    folder.mkdir()
    (folder / "steps").touch()
    name = f"gpu-check-{secrets.token_hex(4)}"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    script = [Path(__file__).with_name("job.py"), folder, workload, device]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [
                "orch",
                "run",
                "--job",
                name,
                "--store",
                folder / "store",
                "--",
                sys.executable,
                *launcher,
                *script,
            ],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=log,
            stderr=log,
        )
    try:
        job = Job(name, folder, process, end_s)
        job.step_ms()
        yield job
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
