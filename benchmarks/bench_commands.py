"""Times each command through the CLI, the SDK and the HTTP API, on a small input and on one that is
a hundred times as large. Exits 1 if a small one takes over 1 s, or a time grows faster than that.

The CLI and the SDK run with no service, unless the command needs one. The SDK's imports are done.
A running job has one rank and no large twin, since a hundred ranks would only time the machine.
"""

import argparse
import compileall
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

import orch
from benchmarks.command_inputs import ENDED_JOB, Inputs
from benchmarks.released import PACKAGES, ROOT
from tests.support.processes import ORCH
from tests.support.service import LightJob, Up

SCALE, LIMIT_S = 100, 1
WAYS = "CLI", "SDK", "HTTP"
WINDOW_S = 1
# The least of these many runs counts, unless they have taken this long already.
RUNS, ENOUGH_S = 3, 1.5

Times = dict[tuple[str, str], float]


class Command(NamedTuple):
    words: str
    """The command line, in the input's folder."""
    sdk: Callable[[], object] | None = None
    http: Callable[[], object] | None = None
    name: str = ""
    needs_service: bool = False
    window_s: float = 0
    """The time for which it was asked to record, which does not count."""


def stored_commands(given: Inputs, http: httpx.Client, service: orch.Client) -> Iterator[Command]:
    client, session, traces = orch.Client(store=given.store), given.session, given.traces
    stretches = f"{ENDED_JOB}@-900", f"{ENDED_JOB}@1100-"
    compare = partial(orch.compare, store=given.store)

    def get(path: str) -> Callable[[], object]:
        return partial(http.get, path)

    def download() -> None:
        shutil.rmtree(client.session().download(given.folder / "copy"))

    yield Command("--help")
    yield Command("analyze traces", partial(orch.analyze, traces))
    yield Command(
        "analyze traces --report r.html",
        partial(orch.analyze, traces, report=given.folder / "r.html"),
        name="analyze --report",
    )
    yield Command("operators traces")
    yield Command("timeline traces")
    yield Command("stacks stacks.txt", lambda: orch.load_stacks(given.stacks).report())
    yield Command("hang dumps", partial(orch.analyze_hang, given.dumps), name="hang PATH")
    yield Command("memory snapshots", partial(orch.analyze_memory, given.snapshots))
    yield Command("compare latest traces", partial(compare, session, traces))
    yield Command(
        f"compare {' '.join(stretches)}",
        partial(compare, *stretches),
        partial(http.post, "/history/stretch?first_step=0&end_step=900", json={"job": ENDED_JOB}),
        name="compare JOB@STEPS",
    )
    yield Command(
        f"history --job {ENDED_JOB}",
        partial(client.history, ENDED_JOB),
        partial(http.post, "/history", json={"job": ENDED_JOB}),
        name="history, ended",
    )
    yield Command(
        "show", lambda: client.session().summary, get("/sessions/latest/files/summary.json")
    )
    yield Command("sessions", client.sessions, get("/sessions?limit=20"))
    yield Command("incidents", client.incidents, get("/incidents?limit=50"))
    yield Command(
        "link", lambda: client.session().link(), get("/sessions/latest/links/report.html")
    )
    yield Command("open", http=get("/sessions/latest/files/report.html"))
    yield Command("download -o copy", download)
    yield Command(
        f"merge {given.capture}",
        lambda: client.session(given.capture).merge(),
        partial(http.post, f"/sessions/{given.capture}/merge"),
    )
    yield Command("prune --keep 1 --dry-run", partial(client.prune, keep=1, dry_run=True))
    yield Command("schedules", service.schedules, get("/schedules"), needs_service=True)
    yield Command("watch", service.watched, get("/watches"), needs_service=True)


def live_commands(job: str, given: Inputs, http: httpx.Client) -> Iterator[Command]:
    """The job's ranks make steps with no torch, so a profile takes the system's metrics alone."""
    options = {"samplers": ["system"], "duration_s": WINDOW_S}

    def over_http() -> None:
        progress = http.post("/sessions", json={"job": job, **options}).json()
        while progress["status"] not in ("complete", "partial", "failed"):
            progress = http.get(f"/sessions/{progress['id']}/progress?wait_s=5").json()

    with orch.Client(store=given.store) as client:
        yield Command("jobs", client.jobs, partial(http.get, "/jobs"))
        yield Command(
            f"history --job {job}",
            partial(client.history, job),
            partial(http.post, "/history", json={"job": job}),
            name="history, running",
        )
        yield Command("doctor", client.doctor, partial(http.get, "/doctor"))
        yield Command(
            f"hang --job {job}",
            partial(client.hang, job),
            partial(http.post, "/hangs", json={"job": job}),
            name="hang --job",
        )
        yield Command(
            f"profile --job {job} --samplers system --duration {WINDOW_S}s",
            partial(client.profile, job, **options),
            over_http,
            name="profile, less its window",
            window_s=WINDOW_S,
        )


def least_s(call: Callable[[], object], clock: Callable[[], float]) -> float:
    times_s: list[float] = []
    end_s = time.monotonic() + ENOUGH_S
    while not times_s or (len(times_s) < RUNS and time.monotonic() < end_s):
        began_s = clock()
        call()
        times_s.append(clock() - began_s)
    return min(times_s)


def cpu_s() -> float:
    return sum(os.times()[:4])


def measure(folder: Path, scale: int, options: argparse.Namespace) -> Times:
    given, times = Inputs(folder, scale), {}
    # BROWSER makes `orch open` start a program that does nothing.
    env = os.environ | {"ORCH_STORE": str(given.store), "BROWSER": "true"}

    def run(words: str, more_env: dict[str, str]) -> None:
        command = [*ORCH, *words.split()]
        done = subprocess.run(command, env=env | more_env, cwd=folder, capture_output=True)
        if done.returncode:
            sys.exit(f"orch {words} failed: {done.stderr.decode() or done.stdout.decode()}")

    def time_each(commands: Iterator[Command]) -> None:
        for one in commands:
            name = one.name or one.words.split()[0]
            if options.only and name.split()[0].rstrip(",") not in options.only:
                continue
            cli = partial(run, one.words, up.client_env if one.needs_service else {})
            for way, call in zip(WAYS, (cli, one.sdk, one.http), strict=True):
                if call and options.cpu and way != "HTTP":
                    times[name, way] = least_s(call, cpu_s)
                elif call:
                    times[name, way] = least_s(call, time.monotonic) - one.window_s

    flags = "--port", 0, "--ray-port", 0, "--store", given.store
    with contextlib.ExitStack() as stack:
        up = stack.enter_context(Up(folder / "up", *flags)).wait_until_ready()
        http = httpx.Client(
            base_url=f"{up.facts['address']}/v1",
            headers={"Authorization": f"Bearer {up.token}"},
            event_hooks={"response": [httpx.Response.raise_for_status]},
            timeout=120,
            trust_env=False,
        )
        time_each(stored_commands(given, stack.enter_context(http), up.client()))
        if scale == 1:
            job = stack.enter_context(LightJob(ranks=1))
            job.seen_by(up.client())
            time_each(live_commands(job.name, given, http))
    return times


def print_table(small: Times, large: Times) -> int:
    """Return the exit status."""

    def cell(times: Times, key: tuple[str, str]) -> str:
        return f"{times[key]:.2f}" if key in times else "-"

    status = 0
    print(f"{'Seconds':<26}" + "".join(f"{way:>9}{f'x{SCALE}':>7}" for way in WAYS))
    for name in dict.fromkeys(name for name, _ in small):
        keys = [(name, way) for way in WAYS]
        cells = (f"{cell(small, key):>9}{cell(large, key):>7}" for key in keys)
        # The CPU clock ticks every 10 ms.
        is_missed = any(
            small[k] > LIMIT_S or large.get(k, 0) > SCALE * max(small[k], 0.01)
            for k in keys
            if k in small
        )
        print(f"{name:<26}{''.join(cells)}{'  MISSED' * is_missed}".rstrip())
        status |= is_missed
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="COMMAND", help="time only these")
    parser.add_argument(
        "--cpu", action="store_true", help="the CLI's and the SDK's own CPU time, on a busy machine"
    )
    options = parser.parse_args()
    # pip compiles what it installs, but not an editable install.
    for package in PACKAGES:
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch:
        os.environ["ORCH_STATE_DIR"] = f"{scratch}/state"
        return print_table(*(measure(Path(scratch, str(n)), n, options) for n in (1, SCALE)))


if __name__ == "__main__":
    sys.exit(main())
