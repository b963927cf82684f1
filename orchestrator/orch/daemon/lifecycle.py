"""Starts and ends this host's supervisor, from the command line's side."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

import filelock
import psutil

from orch.daemon.options import UpOptions, make_plan
from orch.daemon.plan import UpPlan
from orch.daemon.record import Record, log_path, why_not_ready
from orch.daemon.supervisor import LONGEST_EXIT_S, Supervisor
from orch.errors import InputError, OrchError
from orch_workers.host import heartbeat
from orch_workers.host.children import kill_all, start_module

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = LONGEST_EXIT_S + 6


def run_in_foreground(options: UpOptions, announce: Callable[[UpPlan], None]) -> None:
    with _only_one():
        plan = make_plan(options)
        announce(plan)
        Supervisor(plan).run()


def start_in_background(options: UpOptions) -> UpPlan:
    """Start the supervisor, and return once the node is ready. If it never is, end it."""
    with _only_one():
        plan = make_plan(options)
        with log_path().open("wb") as log:
            supervisor = start_module(Supervisor.__module__, plan, log=log, pass_fds=plan.sockets)
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        try:
            while problem := why_not_ready():
                if supervisor.poll() is not None or time.monotonic() > deadline_s:
                    raise OrchError(f"{_last_words() or problem} The log is {log_path()}.")
                time.sleep(0.1)
        except BaseException:
            supervisor.terminate()
            supervisor.wait(_STOP_TIMEOUT_S)
            raise
    return plan


def stop() -> bool:
    """End the supervisor and all that it started. Returns False if nothing was running."""
    record = Record.running()
    if record is None:
        return False
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor = psutil.Process(record.pid)
        started = [*supervisor.children(recursive=True), supervisor]
        supervisor.send_signal(signal.SIGTERM)
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        while record.is_running and time.monotonic() < deadline_s:
            time.sleep(0.05)
        if record.is_running:
            kill_all(started)
    return True


@contextlib.contextmanager
def _only_one() -> Iterator[None]:
    """Refuse a second `orch up`. The lock covers the time until a supervisor writes its record."""
    folder = heartbeat.host_dir()
    running = InputError("`orch up` is already running on this host. `orch down` ends it.")
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / "up.lock").touch(mode=0o600)
        except OSError as error:
            raise OrchError(
                f"Cannot write to {folder}: {error.strerror}. Set ORCH_STATE_DIR to another folder."
            ) from None
        try:
            held.enter_context(filelock.FileLock(folder / "up.lock", blocking=False))
        except filelock.Timeout:
            raise running from None
        except (OSError, NotImplementedError):
            pass  # Some cluster file systems have no locks.
        if Record.running():
            raise running
        heartbeat.clear()
        yield


def _last_words() -> str:
    line = log_path().read_text(errors="replace").strip().rpartition("\n")[2]
    return line.lstrip("0123456789-: ")
