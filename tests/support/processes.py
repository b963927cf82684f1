"""Starting, waiting for and ending processes in tests."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time

import psutil

ORCH = [sys.executable, "-m", "orch"]


def wait_for(condition, what="the condition", timeout_s=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    """A port below the kernel's own range, from which any connection could take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20000, 32768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def job_pid(popen):
    """The pid of the command that `orch run` started, or that of any other command."""

    def started():
        root = psutil.Process(popen.pid)
        if "--job" not in root.cmdline() and "orch.launch.supervisor" not in root.cmdline():
            return root.cmdline() and root.pid
        lines = {child.pid: " ".join(child.cmdline()) for child in root.children()}
        return next((pid for pid, line in lines.items() if line and "orch.launch" not in line), 0)

    return wait_for(started, "the job's process")


def end_tree(popen):
    """Kills a process that a test started, and all below it."""
    with contextlib.suppress(psutil.Error):
        if popen.poll() is None:
            root = psutil.Process(popen.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    popen.wait()


def orch(*args, env=None, status=0, cwd=None):
    """Runs the real CLI and checks its exit status."""
    done = subprocess.run(
        [*ORCH, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def orch_json(*args, **options):
    return json.loads(orch(*args, "--json", **options).stdout)
