"""Real jobs for tests."""

import functools
import json
import os
import secrets
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.processes import ORCH, end_tree, free_port, job_pid, wait_for

JOBS = Path(__file__).parents[1] / "jobs"
PERIOD = 16
# Set it to run the jobs, and so the agent, under another Python or torch.
JOB_PYTHON = os.environ.get("JOB_PYTHON") or sys.executable
_STATE = """
    from torch._dynamo.utils import counters
    result = torch.autograd._profiler_enabled(), counters["frames"]["total"]
"""


@functools.cache
def job_torch():
    """The major and minor version of the jobs' torch."""
    code = "from importlib.metadata import version; print(version('torch'))"
    text = subprocess.check_output([JOB_PYTHON, "-c", code], text=True)
    return tuple(map(int, text.split(".")[:2]))


class LiveJob:
    """Runs a script of tests/jobs, whose first argument is a folder for its output.

    With `ranks=None` it is started by plain Python, and not by torchrun. `wrapper` is a command
    that runs all the rest.
    """

    def __init__(
        self,
        out,
        *args,
        script="train.py",
        ranks=2,
        agent=True,
        env=None,
        launcher=(),
        run=(),
        wrapper=(),
    ):
        self.out = Path(out)
        self.out.mkdir(parents=True, exist_ok=True)
        self.name = f"job-{secrets.token_hex(4)}"
        self.ranks = range(ranks or 1)
        command = [JOB_PYTHON]
        if ranks:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            command += [f"--rdzv-id={self.name}", *launcher]
        command += [str(JOBS / script), str(self.out), *map(str, args)]
        if agent:
            command = [*ORCH, "run", "--job", self.name, *run, "--", *command]
        self.log = self.out / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *command],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
            )

    def __enter__(self):
        try:
            self.wait_for_steps(PERIOD)
        except BaseException:
            self.end()
            raise
        return self

    def __exit__(self, *_):
        self.end()

    @property
    def pid(self):
        return job_pid(self.process)

    def end(self):
        end_tree(self.process)

    def losses(self, rank=0):
        path = self.out / f"losses-{rank}"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def wait_for_steps(self, count):
        """Until every rank has made that many more."""
        goals = {rank: len(self.losses(rank)) + count for rank in self.ranks}

        def reached():
            assert self.process.poll() is None, f"the job ended:\n{self.log.read_text()}"
            return all(len(self.losses(rank)) >= goal for rank, goal in goals.items())

        wait_for(reached, f"{count} steps", timeout_s=150)

    def trigger(self, event, rank):
        """Sets off one of the job's events, and waits until the rank has taken it."""
        flag = self.out / f"{event}-{rank}"
        flag.touch()
        wait_for(lambda: not flag.exists(), event)

    def execute(self, code, rank=0):
        """Runs code at the start of the rank's next step. Returns the `result` that it sets."""
        answer = self.out / f"result-{rank}"
        answer.unlink(missing_ok=True)
        (self.out / f"code-{rank}").write_text(textwrap.dedent(code))
        self.trigger("execute", rank)

        def is_answered():
            assert self.process.poll() is None, f"the job ended:\n{self.log.read_text()}"
            return answer.exists()

        wait_for(is_answered, "the code's result")
        return json.loads(answer.read_text())

    def state(self, rank=0):
        """Whether a torch profiler is running in the rank, and how many frames were compiled."""
        return tuple(self.execute(_STATE, rank))

    def assert_unharmed(self):
        """It still trains, no profiler is left on, and every loss is as it was unprofiled."""
        self.wait_for_steps(3)
        for rank in self.ranks:
            wait_for(lambda rank=rank: not self.state(rank)[0], "the profiler to stop", 30)
        self.assert_losses_unchanged()

    def assert_losses_unchanged(self):
        for rank in self.ranks:
            # DDP regroups gradients after its first step, which reorders a sum over three or more.
            losses = self.losses(rank)[PERIOD * (len(self.ranks) > 2) :]
            assert losses == [losses[step % PERIOD] for step in range(len(losses))]


class EventfulJob(LiveJob):
    def __init__(self, out, *args, **options):
        super().__init__(out, *args, script="eventful.py", **options)

    def begin(self, event, *ranks):
        """Sets off an event, and returns the step that the job is at."""
        step = len(self.losses())
        for rank in ranks:
            (self.out / f"{event}-{rank}").touch()
        return step

    def undo(self, event):
        for flag in self.out.glob(f"{event}-*"):
            flag.unlink()
