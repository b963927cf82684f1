"""`orch up` on one host, and jobs that cost next to nothing."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import orch
from orch_workers.discovery import find_ranks
from tests.support.live import JOBS
from tests.support.processes import ORCH, end_tree, is_alive, wait_for


class Up:
    """One `orch up --foreground`, with a state folder of its own. `prefix` runs it elsewhere."""

    def __init__(self, folder, *flags, env=None, prefix=()):
        self.folder, self.flags, self.prefix = Path(folder), flags, prefix
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {"ORCH_STATE_DIR": str(self.folder)} | (env or {})
        self.log = self.folder / "log"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = [*self.prefix, *ORCH, "up", "--foreground", "--json", *map(str, self.flags)]
        with self.log.open("a") as log, (self.folder / "facts").open("w") as facts:
            self.process = subprocess.Popen(
                command, env=os.environ | self.env, stdout=facts, stderr=log, cwd=self.folder
            )
        self.facts = wait_for(self._facts, "orch up to begin")

    def stop(self):
        for supervisor in self.processes("--foreground")[-1:]:
            supervisor.terminate()
            self.process.wait(60)
        end_tree(self.process)

    def processes(self, word=""):
        """Those whose command line holds `word`, oldest first."""
        if self.process.poll() is not None:
            return []
        root, found = psutil.Process(self.process.pid), []
        for process in [root, *root.children(recursive=True)]:
            try:
                if word in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.Error:
                continue
        return sorted(found, key=lambda process: process.pid)

    def kill(self, word):
        victim = self.processes(word)[0]
        victim.kill()
        wait_for(lambda: not is_alive(victim), f"{word} to end")

    def wait_until_ready(self, prefix=()):
        command = [*prefix, *ORCH, "ready", "--wait", "150s"]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + self.log.read_text()
        return self

    @property
    def token(self):
        return self.env.get("ORCH_TOKEN") or Path(self.facts["token_file"]).read_text().strip()

    @property
    def client_env(self):
        return {"ORCH_ADDRESS": self.facts["address"], "ORCH_TOKEN": self.token}

    def client(self):
        return orch.Client(self.facts["address"], token=self.token)

    def _facts(self):
        assert self.process.poll() is None, self.log.read_text()
        text = (self.folder / "facts").read_text()
        return text.endswith("}\n") and json.loads(text)


class LightJob:
    """Ranks of tests/jobs/light.py, dealt out in turn to the hosts that `prefixes` lead to."""

    def __init__(self, ranks=2, step_s=0.05, prefixes=((),), name=None, env=lambda rank: {}):
        self.name, self.size = name or f"light-{secrets.token_hex(4)}", ranks
        command = [sys.executable, JOBS / "light.py", str(time.time()), str(step_s)]
        shared = os.environ | {"ORCH_JOB": self.name, "WORLD_SIZE": str(ranks)}
        self.processes = [
            subprocess.Popen(
                [*prefixes[r % len(prefixes)], *command], env=shared | {"RANK": str(r)} | env(r)
            )
            for r in range(ranks)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            end_tree(process)

    def crash(self, rank):
        """Crashes one rank and stops the rest. None is collected, so workers can read why."""
        crashed = self.processes[rank]
        crashed.send_signal(signal.SIGSEGV)
        for process in self.processes:
            if process is not crashed:
                process.terminate()

    def seen_by(self, client):
        """The job as `client` lists it, once all its ranks are there and making steps."""

        def whole():
            found = (job for job in client.jobs() if job.name == self.name)
            return next((j for j in found if len(j.ranks) == self.size and j.step_ms), None)

        def agents():
            return sum(p.has_agent for p in find_ranks("test") if self.name in p.names)

        # A rank is listed as soon as it starts, which can be well before its first step.
        wait_for(lambda: agents() == self.size, "every rank's agent")
        return wait_for(whole, "the job's ranks")
