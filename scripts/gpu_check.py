"""Checks orch's agent and NVML readings on a real GPU: python scripts/gpu_check.py

Run it from a checkout. It needs only torch and nvidia-ml-py. With `--device cpu` it runs the
same steps on a machine with no GPU, where the check for kernels must fail.
"""

import argparse
import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "agent"), str(ROOT / "workers")]
os.environ["ORCH_JOB"] = "gpu-check"

import pynvml  # noqa: E402
import torch  # noqa: E402

import orch_agent.auto  # noqa: E402, F401
from orch_agent import protocol  # noqa: E402
from orch_workers.samplers.nvml_fields import FIELDS  # noqa: E402

CAPTURES = 3
TIMED_STEPS = 200


def make_step(device: str):
    """Many small kernels, which is where CUPTI's lasting cost would show."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(20))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(32, 128, device=device)

    def step() -> float:
        began_s = time.perf_counter()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return (time.perf_counter() - began_s) * 1000

    return step


def capture() -> tuple[list[dict], dict]:
    """Asks this process's own agent for five steps, as a worker would."""
    name = protocol.socket_name(Path("/proc/self/ns/pid").stat().st_ino, os.getpid())
    folders = [Path(protocol.socket_folder(root, os.geteuid())) for root in protocol.SOCKET_ROOTS]
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(next(str(folder / name) for folder in folders if (folder / name).exists()))

        def ask(op: str, **fields: object) -> dict:
            protocol.send(link, {"op": op, "protocol": protocol.VERSION, **fields})
            reply = json.loads(protocol.receive(link))
            if "error" in reply:
                raise RuntimeError(reply["error"])
            return reply

        ask("arm", plan={"first_step": ask("status")["step"] + 100, "steps": 5, "deadline_s": 120})
        while (progress := ask("progress", wait_s=1))["state"] != "ended":
            pass
        size = ask("collect")["files"].get("trace", 0)
        trace = b""
        while len(trace) < size:
            trace += link.recv(size - len(trace))
        protocol.receive(link)
    return json.loads(trace or "{}").get("traceEvents", []), progress


def check(passed: bool, what: str) -> bool:
    print(f"{'ok  ' if passed else 'FAIL'}  {what}")
    return passed


def check_agent(device: str) -> tuple[list[bool], list[str]]:
    step = make_step(device)
    before_ms = median([step() for _ in range(2 * TIMED_STEPS)][TIMED_STEPS:])
    results = []
    for number in range(1, CAPTURES + 1):
        with ThreadPoolExecutor(1) as pool:
            captured = pool.submit(capture)
            while not captured.done():
                step()
        events, progress = captured.result()
        kernels = sum(event.get("cat") == "kernel" for event in events)
        found = f"{len(events)} events, {kernels} kernels {progress['failures'] or ''}"
        results.append(check(kernels > 0, f"capture {number}: {found}"))
        after_ms = median([step() for _ in range(2 * TIMED_STEPS)][TIMED_STEPS:])
        times = f"step time: {before_ms:.2f} ms before, {after_ms:.2f} ms after"
        results.append(check(after_ms < 1.1 * before_ms, times))
    return results, progress["gpu_uuids"]


def check_nvml(rank_uuids: list[str]) -> list[bool]:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    results = []
    for name, read in FIELDS.items():
        try:
            results.append(check(True, f"NVML {name}: {read(gpu)}"))
        except pynvml.NVMLError as error:
            results.append(check(False, f"NVML {name}: {error}"))
    known = bool(rank_uuids) and all(map(pynvml.nvmlDeviceGetHandleByUUID, rank_uuids))
    return [*results, check(known, f"NVML knows the rank's GPU: {rank_uuids}")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Run this on a machine with one, under a CUDA build of torch.")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
    results, uuids = check_agent(device)
    return int(not all([*results, *check_nvml(uuids)]))


if __name__ == "__main__":
    sys.exit(main())
