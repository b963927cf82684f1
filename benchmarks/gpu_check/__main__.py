"""Runs the GPU check and prints its table: `make gpu-check`, or with DEVICE=cpu for a dry run."""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.running import Job, JobFailed, Profile, running

LIMIT_S = 540
SOAK_CAPTURES = 5
MAX_SLOWDOWN = 1.1
MAX_SAVING_ERROR, MAX_STEP_ERROR, MAX_BUSY_ERROR_PCT = 0.3, 0.07, 8
MAX_LOST_MS, MAX_PAUSE_MS = 1000, 300
MAX_KEPT_BYTES = 800_000


class Row(NamedTuple):
    what: str
    passed: bool
    detail: str
    needs_gpu: bool = False
    """Whether a dry run leaves it unjudged."""


Keep = Callable[[Profile], Profile]


def soak(job: Job, keep: Keep) -> Iterator[Row]:
    """Profile again and again. A teardown killed every job with graphs by its second capture."""
    before_ms = job.step_ms()
    profiles = [keep(job.profile()), *(job.profile("--steps=2") for _ in range(SOAK_CAPTURES))]
    after_ms = job.step_ms()
    problems = [problem for profile in profiles for problem in profile.problems]
    yield Row("captures", not problems, "; ".join(problems) or f"lived through {len(profiles)}")
    with_kernels = sum(profile.has_kernels for profile in profiles)
    yield Row("kernels in each", with_kernels == len(profiles), str(with_kernels), needs_gpu=True)
    times = f"{before_ms:.2f} ms before, {after_ms:.2f} ms after"
    # A CPU's own drift is as large as what this looks for.
    yield Row("step time", after_ms < MAX_SLOWDOWN * before_ms, times, needs_gpu=True)


def whole(job: Job, keep: Keep) -> Iterator[Row]:
    profile = keep(job.profile())
    yield Row("capture", not profile.problems, "; ".join(profile.problems))
    yield Row("kernels", profile.has_kernels, "", needs_gpu=True)


def healthy(job: Job, keep: Keep) -> Iterator[Row]:
    step_ms = job.step_ms()
    profile, lost_ms = job.time_lost(step_ms, lambda: keep(job.profile()))
    summary = profile.summary
    yield Row("capture", not profile.problems, "; ".join(profile.problems))
    yield Row("kernels", profile.has_kernels, "", needs_gpu=True)
    causes = [finding["cause"] for finding in summary["findings"]]
    yield Row("no finding", not causes, ", ".join(causes), needs_gpu=True)
    usual_ms = summary["unprofiled_step_ms"] or 0
    is_near = abs(usual_ms / step_ms - 1) < MAX_STEP_ERROR
    yield Row("usual step", is_near, f"{usual_ms} ms, measured {step_ms:.2f}", needs_gpu=True)
    pause_ms = summary["ranks"][0]["overhead"]["longest_pause_ms"] or 0
    is_cheap = lost_ms < MAX_LOST_MS and pause_ms < MAX_PAUSE_MS
    yield Row("cost", is_cheap, f"{lost_ms:.0f} ms, longest pause {pause_ms:.0f}", needs_gpu=True)
    used = [gpu for node in summary["nodes"] for gpu in node["gpus"] if gpu["ranks"]]
    refused = [gpu["unavailable"] for gpu in used if gpu["unavailable"]]
    yield Row("NVML", len(used) == 1 and not refused, str(refused), needs_gpu=True)
    counted = [one["mean"] for gpu in used if (one := gpu["metrics"]["busy_pct"])]
    busy_pct = summary["gpu_busy_pct"] or 0
    agrees = busy_pct > 0 and all(abs(busy_pct - pct) < MAX_BUSY_ERROR_PCT for pct in counted)
    yield Row("GPU busy", agrees, f"{busy_pct}%, by the GPU's counter {counted}", needs_gpu=True)


def part_of_a_step(job: Job, keep: Keep) -> Iterator[Row]:
    profile = keep(job.profile("--steps=1", "--max-events=30000"))
    is_cut = "only its start was traced" in "".join(profile.problems)
    yield Row("a cut trace", is_cut, "; ".join(profile.problems))
    yield Row("its kernels", profile.has_kernels, "", needs_gpu=True)


def autograd_thread(job: Job, keep: Keep) -> Iterator[Row]:
    functions = [row["function"] for row in job.profile().summary["python_functions"]]
    yield Row("a hook's stack", "clip_slowly" in "".join(functions[:1]), ", ".join(functions[:2]))


def out_of_memory(job: Job, keep: Keep) -> Iterator[Row]:
    found = [(f["cause"], f["ranks"], f["location"] or "") for f in job.findings_after_its_end()]
    yield Row("the rank", [one[:2] for one in found[:1]] == [("crash", [1])], str(found[:1]))
    is_right = any(one[:2] == ("memory_growth", [1]) and "keep_logits" in one[2] for one in found)
    yield Row("cause and line", is_right, str(found[1:]), needs_gpu=True)


def planted(cause: str, ranks: tuple[int, ...] = (0,)) -> Callable[[Job, Keep], Iterator[Row]]:
    """Return a check that the first finding has this cause, and the measured saving."""

    def check(job: Job, keep: Keep) -> Iterator[Row]:
        fixed_ms, faulty_ms = job.step_ms(), job.step_ms(faulty=True)
        profile = keep(job.profile())
        first = next(iter(profile.summary["findings"]), {})
        yield Row("capture", not profile.problems, "; ".join(profile.problems))
        found = first.get("cause"), tuple(first.get("ranks", ()))
        yield Row(
            "cause", found == (cause, ranks), f"{found} {first.get('location')}", needs_gpu=True
        )
        predicted_ms, saved_ms = first.get("predicted_step_ms"), faulty_ms - fixed_ms
        is_near = bool(predicted_ms and abs(predicted_ms - fixed_ms) < MAX_SAVING_ERROR * saved_ms)
        detail = f"measured {faulty_ms:.1f} to {fixed_ms:.1f} ms, predicted {predicted_ms}"
        yield Row("saving", is_near, detail, needs_gpu=True)

    return check


# Each check's name, its workload, its number of ranks, and what it does. The gravest come first.
CHECKS = [
    ("CUDA graph", "graph", 1, soak),
    ("reduce-overhead", "reduce_overhead", 1, soak),
    ("eager", "eager", 1, soak),
    ("healthy", "transformer", 1, healthy),
    ("large", "large", 1, whole),
    ("NCCL, slow rank", "data_parallel", 2, planted("python", ranks=(1,))),
    ("NCCL, FSDP", "sharded", 2, whole),
    ("out of memory", "leaking", 3, out_of_memory),
    ("long step", "long_step", 1, part_of_a_step),
    ("autograd thread", "slow_backward", 1, autograd_thread),
    *(
        (cause, cause, 1, planted(cause))
        for cause in (
            *("host_bound", "synchronization", "allocator"),
            *("memory_copy", "precision", "compilation"),
        )
    ),
]


def describe_torch(device: str) -> str:
    code = "import torch; print('torch', torch.__version__, 'with CUDA', torch.version.cuda)"
    code += "; print(torch.cuda.get_device_name())" if device == "cuda" else ""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"{done.stderr.splitlines()[-1]}\nThe check needs torch and a GPU, or DEVICE=cpu.")
    return " on ".join(done.stdout.splitlines())


def run_checks(names: list[str], device: str, kept: tarfile.TarFile) -> Iterator[tuple[str, Row]]:
    end_s = time.monotonic() + LIMIT_S
    for name, workload, ranks, check in CHECKS:

        def keep(profile: Profile, name: str = name) -> Profile:
            files = profile.folder.glob("*/*")
            if sum(path.stat().st_size for path in files) < MAX_KEPT_BYTES:
                kept.add(profile.folder, name.replace(",", "").replace(" ", "-").lower())
            return profile

        if names and name not in names:
            continue
        with tempfile.TemporaryDirectory(prefix="orch-gpu-check-") as scratch:
            try:
                with running(Path(scratch, "job"), workload, ranks, device, end_s) as job:
                    yield from ((name, row) for row in check(job, keep))
            except JobFailed as error:
                yield name, Row("the job", False, str(error))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the checks to run; by default, all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="where results go")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {name for name, *_ in CHECKS}:
        parser.error(f"no check is named {unknown.pop()!r}")
    began_s, failures = time.monotonic(), 0
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (
        tarfile.open(arguments.out / "sessions.tar", "w") as kept,
        (arguments.out / "table.txt").open("w") as table,
    ):

        def say(line: str) -> None:
            for file in (sys.stdout, table):
                print(line, file=file, flush=True)

        say(describe_torch(arguments.device))
        for name, row in run_checks(arguments.names, arguments.device, kept):
            is_judged = arguments.device == "cuda" or not row.needs_gpu
            failures += is_judged and not row.passed
            status = "-" if not is_judged else "ok" if row.passed else "FAIL"
            say(f"{status:5}{name:17}{row.what:17}{row.detail}")
        say(f"{failures} failed, in {time.monotonic() - began_s:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
