"""Takes snapshots of ranks that may be hung, with no pause and no help from a stuck thread."""

import contextlib
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import msgspec
import psutil
from msgspec import Struct

from orch_analysis.errors import InputError
from orch_analysis.read.recorder import read_recorder
from orch_analysis.schema.hang import GLOO_SIDE, RankSnapshot, ThreadSnapshot
from orch_analysis.schema.stacks import Frame, Stack
from orch_analysis.stacks.code import (
    activity_of,
    is_called_from_native,
    loader_part,
    training_thread_score,
    waits_for_autograd,
)
from orch_storage import layout
from orch_storage.manifest import Artifact
from orch_storage.store import Store
from orch_workers.agent_link import AgentError, AgentLink, AgentStatus
from orch_workers.discovery import RankProcess
from orch_workers.discovery.process import loader_pids
from orch_workers.host import proc
from orch_workers.host.children import dying_with_parent
from orch_workers.samplers import pyspy

_RANKS_AT_ONCE = 16
_MAX_LOADERS = 16
_MAX_FRAMES = 256
_SPY_TIMEOUT_S = 5
_SPY_ATTEMPTS = 3
_AGENT_TIMEOUT_S = 2
_OVERDUE_STEPS, _OVERDUE_MIN_S = 2, 1
_MAX_DUMPS = 3


class _SpyFrame(Struct):
    name: str
    filename: str
    line: int | None


class _Thread(Struct):
    """A thread as `py-spy dump --json` writes it."""

    thread_id: int
    thread_name: str | None
    frames: list[_SpyFrame]
    """Innermost first."""
    os_thread_id: int | None = None
    owns_gil: bool = False

    @property
    def stack(self) -> Stack:
        frames = reversed(self.frames[:_MAX_FRAMES])
        return tuple(Frame(frame.name, frame.filename, frame.line or None) for frame in frames)


def take_snapshots(ranks: dict[int, RankProcess]) -> list[RankSnapshot]:
    """Return each rank's state, stack and flight recorder, as far as they can be read."""
    with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
        return list(pool.map(_snapshot, ranks, ranks.values()))


def save_dumps(ranks: dict[int, RankProcess], store_url: str, prefix: str) -> list[Artifact]:
    """Upload the raw dumps of the ranks whose agents answer, for PyTorch's own tools."""
    store = Store(store_url)

    def save(rank: int, process: RankProcess) -> list[Artifact]:
        artifacts = []
        for number, dump in enumerate(read_dumps(process)):
            key = layout.flight_recorder_key(rank, number)
            store.write(f"{prefix}/{key}", dump)
            artifacts.append(Artifact.of_bytes(key, dump))
        return artifacts

    with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
        return [artifact for saved in pool.map(save, ranks, ranks.values()) for artifact in saved]


def read_dumps(process: RankProcess) -> list[bytes]:
    with contextlib.suppress(AgentError), AgentLink(process.pid, _AGENT_TIMEOUT_S) as link:
        return link.flight_recorder()[:_MAX_DUMPS] if _is_overdue(link.status()) else []
    return []


def main_stack(pid: int) -> Stack:
    """Return the stack of any Python process's main thread, or none if py-spy cannot read it."""
    threads = _spy(pid, [])
    return next((one.stack for one in threads if one.thread_name in ("MainThread", None)), ())


def _snapshot(rank: int, process: RankProcess) -> RankSnapshot:
    pid = process.pid
    snapshot = RankSnapshot(rank=rank, node=process.node, pid=pid, time_ns=time.time_ns())
    snapshot.monotonic_ns, snapshot.part = time.monotonic_ns(), process.part
    if not process.is_running():
        snapshot.state = "dead"
        return snapshot
    if _is_stopped(pid):
        snapshot.state = "stopped"
    # Before the agent is asked, since its thread takes the GIL to answer.
    threads = _spy(pid, snapshot.problems)
    status = _ask_agent(snapshot, threads) if process.has_agent else None
    if thread := _training_thread(threads, status or process.agent, snapshot.agent == "silent"):
        known = status and status.thread_id == thread.thread_id and status.native_thread_id
        snapshot.thread = _thread_snapshot(pid, thread, thread.stack, known or None)
        helpers = [t for t in threads if t is not thread and is_called_from_native(t.stack)]
        if helpers and waits_for_autograd(thread.stack):
            snapshot.thread = _thread_snapshot(pid, helpers[0], thread.stack + helpers[0].stack)
        if activity_of(thread.stack) == "data_loading":
            snapshot.loaders = _loader_snapshots(pid)
            with contextlib.suppress(OSError):
                shm = shutil.disk_usage(f"/proc/{pid}/root/dev/shm")
                snapshot.shm_bytes = shm.free, shm.total
    return snapshot


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _spy(pid: int, problems: list[str]) -> list[_Thread]:
    """Dump a process's threads, with retries, since py-spy fails if a stack changes under it."""
    try:
        command = dying_with_parent([pyspy.executable(), "dump", "--pid", str(pid)])
        for _ in range(_SPY_ATTEMPTS):
            done = subprocess.run(
                [*command, "--nonblocking", "--json", "--full-filenames"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SPY_TIMEOUT_S,
            )
            if done.returncode == 0:
                return msgspec.json.decode(done.stdout, type=list[_Thread])
        problems.append(pyspy.explain(done.stderr))
    except subprocess.TimeoutExpired:
        problems.append(f"py-spy did not answer in {_SPY_TIMEOUT_S} s")
    except (OSError, msgspec.DecodeError) as error:
        problems.append(f"py-spy failed: {error}")
    return []


def _ask_agent(snapshot: RankSnapshot, threads: list[_Thread]) -> AgentStatus | None:
    """Add what the agent knows to `snapshot`, and its stacks to `threads` if py-spy gave none."""
    snapshot.agent = "silent"
    if snapshot.state == "stopped" or snapshot.pid is None:
        return None
    status = None
    try:
        with AgentLink(snapshot.pid, _AGENT_TIMEOUT_S) as link:
            status = link.status()
            snapshot.agent, snapshot.step = "answers", status.step or None
            snapshot.handling, snapshot.skipped_updates = status.handling, status.skipped_updates
            # The first step holds start-up and compilation, which say nothing about the pace.
            times_ns = [boundary.time_ns for boundary in status.boundaries if boundary.step > 0]
            snapshot.longest_step_ns = max((b - a for a, b in pairwise(times_ns)), default=None)
            if not threads:
                threads += _agent_threads(link)
            if _is_overdue(status):
                _add_recorder(snapshot, link.flight_recorder(), status)
    except (AgentError, InputError) as error:
        snapshot.problems.append(str(error))
    return status


def _is_overdue(status: AgentStatus) -> bool:
    """Return whether the rank is late by its own pace, or has none yet.

    Only such a rank is asked for its flight recorder. A dump holds a rank up for tens of
    milliseconds, and beside running collectives torch 2.13 reads freed memory.
    """
    limit_s = max(_OVERDUE_MIN_S, _OVERDUE_STEPS * (status.step_s or 0))
    return status.since_step_s is None or status.since_step_s > limit_s


def _agent_threads(link: AgentLink) -> list[_Thread]:
    return [
        _Thread(
            thread.thread_id,
            thread.name,
            [_SpyFrame(f.function, f.file, f.line) for f in reversed(thread.frames)],
        )
        for thread in link.stacks()
    ]


def _add_recorder(snapshot: RankSnapshot, dumps: list[bytes], status: AgentStatus) -> None:
    recorder = read_recorder(dumps, f"Rank {snapshot.rank}'s answer")
    # A recorder that is turned off is empty, and must not pass for a rank with nothing to do.
    if recorder.newest_ns:
        for name, group in recorder.groups.items():
            group.ranks = group.ranks or status.groups.get(name.removesuffix(GLOO_SIDE), [])
        snapshot.recorder = recorder


def _training_thread(
    threads: list[_Thread], status: AgentStatus | None, is_silent: bool
) -> _Thread | None:
    """Return the training thread or, if the agent is silent, the one that holds the GIL."""
    return max(
        (thread for thread in threads if thread.frames),
        key=lambda thread: (
            is_silent and thread.owns_gil,
            status is not None and thread.thread_id == status.thread_id,
            training_thread_score(thread.thread_name or "", thread.stack),
        ),
        default=None,
    )


def _loader_snapshots(pid: int) -> list[ThreadSnapshot]:
    return [
        _thread_snapshot(loader, thread, part, loader)
        for loader in sorted(loader_pids(pid))[:_MAX_LOADERS]
        for thread in _spy(loader, [])
        if (part := loader_part(thread.stack))
    ]


def _thread_snapshot(
    pid: int, thread: _Thread, stack: Stack, native_id: int | None = None
) -> ThreadSnapshot:
    snapshot = ThreadSnapshot(stack=stack, holds_gil=thread.owns_gil)
    task_id = pid if thread.thread_name == "MainThread" else native_id or thread.os_thread_id
    # The agent gives the id that a thread has inside its container, and py-spy the host's.
    for own_id, folder in proc.thread_folders(pid).items():
        if task_id in (int(folder.name), own_id):
            with contextlib.suppress(OSError, KeyError, ValueError):
                snapshot.wakeups = int(proc.read_status(folder)["voluntary_ctxt_switches"][0])
                snapshot.cpu_ns = int((folder / "schedstat").read_text().partition(" ")[0])
                snapshot.kernel_wait = proc.kernel_wait(folder)
            break
    return snapshot
