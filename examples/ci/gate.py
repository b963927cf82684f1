"""Fails if training is over 5% slower in one checkout than in another, and prints why as Markdown.

Usage: gate.py BASE_FOLDER CANDIDATE_FOLDER COMMAND...

The command must train until it is stopped, or for at least a minute. The exit status is that of
`orch compare`: 0 if the limit holds, 4 if not, and 5 if even the last round cannot tell.
"""

import os
import subprocess
import sys
import time

import orch

# The runs a side after each round. Each look at the result is a chance to be wrong, so take few.
ROUNDS = 3, 6, 12, 24
STEPS, TIMEOUT_S, UNDECIDED = 100, 1800, 5
ORCH = [sys.executable, "-m", "orch"]


def profile(client: orch.Client, folder: str, command: list[str]) -> str:
    """Run the job for STEPS unprofiled steps, which are what is judged, and return a session."""
    name, deadline_s = f"gate-{os.getpid()}", time.monotonic() + TIMEOUT_S
    launch = [*ORCH, "run", "--job", name, "--", *command]
    with subprocess.Popen(launch, cwd=folder, stdout=sys.stderr) as job:
        try:
            while not any(one.name == name and (one.step or 0) >= STEPS for one in client.jobs()):
                if job.poll() is not None or time.monotonic() > deadline_s:
                    sys.exit(f"The job in {folder} did not make {STEPS} steps.")
                time.sleep(1)
            return client.profile(name, modules=True).id
        finally:
            job.terminate()


def compare(runs: list[list[str]]) -> subprocess.CompletedProcess[str]:
    more = [word for b, c in runs[1:] for word in ("--base", b, "--candidate", c)]
    flags = ["--max-regression", "5%", "--markdown", "--report", "comparison.html"]
    command = [*ORCH, "compare", *runs[0], *more, *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True)


def main(base: str, candidate: str, *command: str) -> int:
    runs: list[list[str]] = []
    with orch.Client() as client:
        for count in ROUNDS:
            while len(runs) < count:
                # The sides take turns, so that a runner whose speed drifts favours neither.
                runs.append([profile(client, side, [*command]) for side in (base, candidate)])
            if (compared := compare(runs)).returncode != UNDECIDED:
                break
    print(compared.stdout, end="")
    return compared.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
