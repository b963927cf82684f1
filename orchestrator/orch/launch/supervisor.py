"""Stands between a job and whoever started it, passing on signals and the exit status.

The job dies with this process, so it does as little as it can. The record and any profile are
left to other processes, which may fail or be killed at any time.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple, NoReturn

from orch_workers.host.own import OWN_PROCESS_VARIABLE, SUPERVISOR, python_module

# Job control is left to act on the whole process group, as it would with no orch.
_HANDLED = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_IMPATIENT = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP}
_PR_SET_PDEATHSIG = 1
_READY_TIMEOUT_S = 10
_STORE_TIMEOUT_S = 120
# How long the exit of a job that succeeded, and of one that failed, may wait for its record.
_RECORD_TIMEOUT_S, _VERDICT_TIMEOUT_S = 0.7, 3
# A scheduler signals a job's processes one at a time.
_BROADCAST_S = 0.05


class LaunchRequest(NamedTuple):
    """What `orch run` tells the processes that record the job."""

    job: str
    duration_s: float | None
    """None without `--profile`."""
    rate_hz: int | None
    store: str | None


def become_supervisor(
    words: list[str], environment: dict[str, str], request: LaunchRequest
) -> NoReturn:
    """Replace this process with one that holds none of the command line's libraries."""
    variables = {
        name: environment[name] for name in environment if os.environ.get(name) != environment[name]
    }
    os.execv(sys.executable, python_module(SUPERVISOR, json.dumps([request, variables]), *words))


def supervise(words: list[str], environment: dict[str, str], request: LaunchRequest) -> NoReturn:
    """Run the job, and exit as it does. Raises OSError or ValueError if it cannot be started."""
    recorder = _Recorder(request) if request.duration_s else None
    job = _start_job(words, environment)
    if recorder:
        recorder.follow(job.pid)
    keeper = _Keeper(request, job.pid)
    decoy = _Decoy()
    # The job is not collected yet, so that the keeper can read its status too.
    while (ended := os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
        got = signal.sigwaitinfo(_HANDLED)
        with contextlib.suppress(OSError):
            if got.si_signo != signal.SIGCHLD and _is_news_to(job.pid, got, decoy):
                os.kill(job.pid, got.si_signo)
    verdict = keeper.finish(ended.si_status)
    if recorder:
        recorder.finish()
    for line in verdict:
        say(line)
    _exit_like(job.wait())


def outlast_the_job() -> None:
    """Ignore the signals that a scheduler sends to the whole job."""
    # py-spy inherits the mask, and is stopped with SIGINT.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGINT})
    signal.signal(signal.SIGINT, lambda *_: None)


def _is_news_to(pid: int, got: signal.struct_siginfo, decoy: "_Decoy") -> bool:
    """Return whether the job has yet to get a signal that we got, and did not send it."""
    # A job can leave our process group, as `timeout` does.
    was_broadcast = decoy.also_got(got.si_signo) and os.getpgid(pid) == os.getpgrp()
    return not was_broadcast and got.si_pid != pid


def _start_job(words: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start the job with the signal state and descriptors that we were given, and block ours."""
    prctl = ctypes.CDLL(None).prctl
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)

    def prepare() -> None:
        # SIGKILL cannot be caught and passed on.
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=prepare)


def _exit_like(returncode: int) -> NoReturn:
    if returncode < 0:
        # A core of ours would overwrite the job's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-returncode})
        os.kill(os.getpid(), -returncode)
    # Process 1 of a container cannot be ended by its own signal.
    sys.exit(returncode if returncode >= 0 else 128 - returncode)


class _Decoy:
    """An idle child that tells a signal meant for us from one sent to the whole job.

    Nobody knows its pid, so what reaches it has reached the job too, and must not be passed on: a
    second Ctrl-C or SIGTERM often cuts short the checkpoint that the first began.
    """

    def __init__(self) -> None:
        self._link: socket.socket | None = None
        with contextlib.suppress(OSError):
            ours, theirs = socket.socketpair()
            if os.fork() == 0:
                self._answer(theirs)
            theirs.close()
            ours.settimeout(2)
            self._link = ours

    def also_got(self, number: int) -> bool:
        try:
            return bool(self._link and self._link.send(bytes([number])) and any(self._link.recv(1)))
        except OSError:
            self._link = None
            return False

    @staticmethod
    def _answer(link: socket.socket) -> NoReturn:
        try:
            os.closerange(0, link.fileno())
            os.closerange(link.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            while asked := link.recv(1):
                link.send(bytes([signal.sigtimedwait(asked, _BROADCAST_S) is not None]))
        finally:
            os._exit(0)


def _start_own(module: str, *args: str, stderr: int | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        python_module(module, *args),
        env=os.environ
        | {OWN_PROCESS_VARIABLE: "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        bufsize=0,
        start_new_session=True,
    )


class _Keeper:
    """The process that keeps the record. It has none of the job's output, which it may outlive."""

    def __init__(self, request: LaunchRequest, pid: int) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            arguments = json.dumps(request), str(pid)
            self._process = _start_own("orch.launch.keeper", *arguments, stderr=subprocess.DEVNULL)

    def finish(self, status: int) -> list[str]:
        """Tell it that the job has ended, and return the last verdict that it gives in time."""
        if self._process is None:
            return []
        timeout_s = _VERDICT_TIMEOUT_S if status else _RECORD_TIMEOUT_S
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            pipe.write(f"{status}\n".encode())
        deadline_s, said, output = time.monotonic() + timeout_s, b"", self._process.stdout
        while select.select([output], [], [], max(deadline_s - time.monotonic(), 0))[0]:
            if not (more := output.read(1 << 16)):
                break
            said += more
        return list(json.loads(said.split(b"\n")[-2])) if b"\n" in said else []


class _Recorder:
    """The recorder process. It says when it is ready, reads a pid, and stops at end of input."""

    def __init__(self, request: LaunchRequest) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = process = _start_own("orch.launch.recorder", json.dumps(request))
            assert process.stdout
            select.select([process.stdout], [], [], _READY_TIMEOUT_S)
        except (OSError, ValueError) as error:
            say(f"the job runs without a profile: {error}.")

    def follow(self, pid: int) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(f"{pid} {time.time_ns()}\n".encode())

    def finish(self) -> None:
        """Wait for the session to be stored. If a signal ends the wait, the recorder goes on."""
        if self._process is None or self._process.stdin is None:
            return
        self._process.stdin.close()
        deadline_s = time.monotonic() + _STORE_TIMEOUT_S
        while self._process.poll() is None:
            left_s = max(0, deadline_s - time.monotonic())
            got = signal.sigtimedwait({signal.SIGCHLD, *_IMPATIENT}, left_s)
            if got is None or got.si_signo != signal.SIGCHLD:
                say("not waiting for the profile to be stored.")
                return
        if self._process.returncode < 0:
            say("no profile was stored: its recorder was killed.")


def say(text: str) -> None:
    """Tell the user something on stderr, unless that is closed."""
    with contextlib.suppress(OSError):
        os.write(2, f"orch: {text}\n".encode(errors="replace"))


if __name__ == "__main__":
    (_request, _variables), _words = json.loads(sys.argv[1]), sys.argv[2:]
    try:
        supervise(_words, os.environ | _variables, LaunchRequest(*_request))
    except (OSError, ValueError) as error:
        _cause = getattr(error, "strerror", error)
        say(f"Cannot run {_words[0]!r}: {_cause}. Check the command after --.")
        sys.exit(2)
