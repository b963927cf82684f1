"""Times each command through the CLI, the SDK and the HTTP API, on a small input and on one that is
a hundred times as large. Exits 1 if a small one takes over 1 s, or a large one 150 times as long.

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
# Work that is in proportion to its input would pass exactly SCALE half of the time, by noise.
GROWTH = 1.5 * SCALE
WAYS = "CLI", "SDK", "HTTP"
WINDOW_S = 1
# The least of these many runs counts, unless they have taken this long already.
RUNS, ENOUGH_S = 3, 1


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
    return time.process_time() + sum(os.times()[2:4])


class Site:
    """The inputs of one scale, and a service on their store."""

    def __init__(self, folder: Path, scale: int, cleanup: contextlib.ExitStack) -> None:
        self.given = Inputs(folder, scale)
        flags = "--port", 0, "--ray-port", 0, "--store", self.given.store
        self.up = cleanup.enter_context(Up(folder / "up", *flags)).wait_until_ready()
        self.http = httpx.Client(
            base_url=f"{self.up.facts['address']}/v1",
            headers={"Authorization": f"Bearer {self.up.token}"},
            event_hooks={"response": [httpx.Response.raise_for_status]},
            timeout=120,
            trust_env=False,
        )
        cleanup.enter_context(self.http)

    def times_s(self, command: Command, by_cpu: bool) -> list[float | None]:
        """Return a time for each of `WAYS`, or None where it has no such command."""

        def time_s(call: Callable[[], object] | None, by_cpu: bool) -> float | None:
            if call is None:
                return None
            if by_cpu:
                return least_s(call, cpu_s)
            return least_s(call, time.monotonic) - command.window_s

        cli = partial(self._run, command)
        return [time_s(cli, by_cpu), time_s(command.sdk, by_cpu), time_s(command.http, False)]

    def _run(self, command: Command) -> None:
        # BROWSER makes `orch open` start a program that does nothing.
        env = os.environ | {"ORCH_STORE": str(self.given.store), "BROWSER": "true"}
        env |= self.up.client_env if command.needs_service else {}
        words = [*ORCH, *command.words.split()]
        done = subprocess.run(words, env=env, cwd=self.given.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"orch {command.words} failed: {done.stderr or done.stdout}")


def commands(small: Site, large: Site) -> Iterator[tuple[Command, Command | None]]:
    stored = (stored_commands(site.given, site.http, site.up.client()) for site in (small, large))
    yield from zip(*stored, strict=True)
    with LightJob(ranks=1) as job:
        job.seen_by(small.up.client())
        yield from ((one, None) for one in live_commands(job.name, small.given, small.http))


def print_row(name: str, small_s: list[float | None], large_s: list[float | None]) -> bool:
    """Return whether a limit was missed."""
    pairs = list(zip(small_s, large_s, strict=True))
    is_missed = any(s > LIMIT_S or (big or 0) > GROWTH * s for s, big in pairs if s)
    cells = (f"{'-' if s is None else f'{s:.2f}':>8}" for pair in pairs for s in pair)
    print(f"{name:<26}{''.join(cells)}{'  MISSED' * is_missed}", flush=True)
    return is_missed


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
    is_missed = False
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="orch-bench-")))
        os.environ["ORCH_STATE_DIR"] = str(scratch / "state")
        small, large = (Site(scratch / str(scale), scale, cleanup) for scale in (1, SCALE))
        print(f"{'Seconds':<26}" + "".join(f"{way:>8}{f'x{SCALE}':>8}" for way in WAYS))
        for one, twin in commands(small, large):
            word = one.words.split()[0]
            if word in (options.only or [word]):
                large_s = large.times_s(twin, options.cpu) if twin else [None] * len(WAYS)
                is_missed |= print_row(one.name or word, small.times_s(one, options.cpu), large_s)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
