"""A connection to the agent in one process. Nothing that an agent sends is trusted."""

import base64
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean, median
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from orch_agent.link import protocol
from orch_analysis.schema.hang import Raised
from orch_analysis.schema.history import RankHistory, StartupRecord
from orch_analysis.schema.records import AgentRecord, Boundary, finished, idle_s, step_spans
from orch_analysis.schema.roles import Does
from orch_analysis.schema.watch import Pulse
from orch_workers.host import proc

T = TypeVar("T")
Text = Annotated[str, Meta(max_length=4096)]
Count = Annotated[int, Meta(ge=0, le=2**62)]

_TIMEOUT_S = 5
_BLOCK_BYTES = 1 << 20


class AgentError(Exception):
    """The agent is gone or silent, refused, or sent something that makes no sense."""


class OtherRelease(AgentError):
    """The agent speaks another version of the protocol."""


class AgentStatus(Struct, kw_only=True):
    environment: Annotated[dict[Text, Text], Meta(max_length=32)]
    time_ns: Count
    step: Count
    step_source: Literal["optimizer", "manual", "forward"] | None
    thread_id: int | None
    native_thread_id: Count | None
    boundaries: Annotated[list[Boundary], Meta(max_length=64)]
    busy: bool
    torch_version: Text | None
    winding_down: bool = False
    """An earlier session is over, and its capture will stop at the next step boundary."""
    rank: Annotated[int, Meta(ge=0, lt=10**7)] | None = None
    world_size: Annotated[int, Meta(ge=1, le=10**7)] | None = None
    groups: dict[Text, list[int]] = {}
    store: Text | None = None
    torch_problems: Annotated[dict[Text, Text], Meta(max_length=16)] = {}
    """The agent's features that the job's torch cannot support, each with the reason."""
    on_gpu: bool = False
    allocations_per_step: float | None = None
    skipped_updates: Count = 0
    handling: Raised | None = None
    does: Does | None = None
    task: Text | None = None
    """The job's function that multiprocessing started it to run."""
    ray_job: Text | None = None
    cycle_s: Annotated[float, Meta(ge=0)] | None = None
    """How long its pattern of long and short steps takes to come round."""

    @property
    def step_s(self) -> float | None:
        """Return the mean length of the recent steps."""
        lengths_ms = [span.ms for span in step_spans(self.boundaries)]
        return max(mean(lengths_ms) / 1000, 1e-6) if lengths_ms else None

    @property
    def median_step_s(self) -> float:
        return median([span.ms for span in step_spans(self.boundaries)] or [0]) / 1000

    @property
    def since_step_s(self) -> float | None:
        return idle_s(self.boundaries, self.time_ns)

    @property
    def finished_step(self) -> int:
        """Return the step count by the GPU, which trails the host's."""
        return finished(self.boundaries)[-1].step if self.boundaries else self.step


class CaptureProgress(Struct, kw_only=True):
    state: Literal["armed", "lead_in", "warming_up", "recording", "ended"]
    step: int
    steps_done: int
    failures: Annotated[dict[Text, Text], Meta(max_length=16)]
    gpu_uuids: Annotated[list[Text], Meta(max_length=64)]


class AgentFrame(Struct):
    file: str
    function: str
    line: int | None


class AgentThread(Struct):
    thread_id: int
    name: str | None
    frames: list[AgentFrame]
    """Outermost first."""


class StackSamples(Struct):
    frames: list[tuple[str, str, int | None]]
    """File, function and line."""
    samples: list[tuple[Count, list[tuple[int, str | None, list[int]]]]]
    """A time, and each thread's id, name and indices into `frames`, outermost first."""


class _Header(Struct):
    protocol: int
    error: Text | None = None


class _Reply(Struct):
    late: bool = False
    files: Annotated[dict[Text, Count], Meta(max_length=512)] = {}
    threads: list[AgentThread] = []
    dumps: list[str] = []
    errors: Count = 0


def socket_path(pid: int) -> Path | None:
    """Return the agent's socket, if any, under the process's own root: no volume is shared."""
    folder = Path(f"/proc/{pid}")
    try:
        name = protocol.socket_name((folder / "ns/pid").stat().st_ino, proc.own_id(folder))
        user_namespace = (folder / "ns/user").stat().st_ino
        uid = int(proc.read_status(folder)["Uid"][1])
        if user_namespace != Path("/proc/self/ns/user").stat().st_ino:
            uid = _uid_inside(pid, uid)
        folders = protocol.socket_folders(uid, user_namespace)
        paths = (Path(f"/proc/{pid}/root{folder}/{name}") for folder in folders)
        return next((path for path in paths if path.is_socket()), None)
    except OSError:
        return None


def _uid_inside(pid: int, uid: int) -> int:
    """Return the uid as a rootless container sees it."""
    for line in Path(f"/proc/{pid}/uid_map").read_text().splitlines():
        inside, outside, count = map(int, line.split())
        if outside <= uid < outside + count:
            return inside + uid - outside
    return uid


class SharedStep:
    """A rank's step count in a memory file of its agent's, which can be read after a kill."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._descriptor: int | None = None

    def open(self, theirs: int | None) -> None:
        if self._descriptor is None and theirs is not None:
            with contextlib.suppress(OSError):
                # The job chooses that number, so its file is only named until it is known.
                named = os.open(f"/proc/{self._pid}/fd/{theirs}", os.O_PATH)
                own = Path(f"/proc/self/fd/{named}")
                try:
                    if (
                        str(own.readlink()) == f"/memfd:{protocol.STEP_FILE} (deleted)"
                        and own.is_file()
                    ):
                        self._descriptor = os.open(own, os.O_RDONLY)
                finally:
                    os.close(named)

    def read(self) -> int | None:
        if self._descriptor is None:
            return None
        return min(int.from_bytes(os.pread(self._descriptor, 8, 0), sys.byteorder), 2**62)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class AgentLink:
    """A connection to an agent. Closing it ends its capture, and any failure closes it."""

    def __init__(self, pid: int, timeout_s: float = _TIMEOUT_S) -> None:
        path = socket_path(pid)
        if path is None:
            raise AgentError("the process has no agent")
        self._timeout_s = timeout_s
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        with self._exchange(timeout_s):
            self._socket.connect(os.fspath(path))
            # The job controls that path, and could point it at any socket on the host.
            if protocol.peer(self._socket)[0] != pid:
                raise ConnectionError("its socket belongs to another process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def status(self) -> AgentStatus:
        return self._ask("status", AgentStatus)

    def count_forwards(self) -> None:
        self._ask("count_forwards", _Reply)

    def renumber(self, by: int) -> None:
        """Have the agent add to its step count, at its next step."""
        self._ask("renumber", _Reply, by=by)

    def arm(self, plan: protocol.CapturePlan) -> bool:
        """Schedule a capture. Return False if the rank is too close to its first step."""
        return not self._ask("arm", _Reply, plan=plan._asdict()).late

    def progress(self, wait_s: float, timeout_s: float) -> CaptureProgress:
        return self._ask("progress", CaptureProgress, timeout_s, wait_s=wait_s)

    def end(self, timeout_s: float) -> None:
        self._ask("end", _Reply, timeout_s)

    def collect(
        self, save: Callable[[str, Iterator[bytes]], None], max_bytes: int, timeout_s: float
    ) -> CaptureProgress:
        """Fetch the files. `save` gets each one's kind and blocks, and must read them all."""
        with self._exchange(timeout_s):
            files = self._ask("collect", _Reply, timeout_s).files
            if sum(files.values()) > max_bytes:
                raise ConnectionError("its files are over the disk budget (--max-disk)")
            for kind, size in files.items():
                save(kind, self._blocks(size))
            return self._receive(CaptureProgress)

    def record(self) -> AgentRecord:
        return self._ask("record", AgentRecord)

    def history(self, *, with_stacks: bool = True) -> RankHistory:
        return self._ask("history", RankHistory, stacks=with_stacks)

    def pulse(self, wait_s: float, store_mark: str | None) -> Pulse:
        """Return the rank's state after `wait_s`, or as Python exits."""
        return self._ask("pulse", Pulse, wait_s=wait_s, store_mark=store_mark)

    def keep_startup(self, record: StartupRecord) -> None:
        self._ask("keep_startup", _Reply, startup=msgspec.to_builtins(record))

    def memory(self, wait_s: float) -> tuple[bytes, int]:
        """Return a pickled snapshot of GPU memory, and how often that has run out.

        With no `wait_s` it is that of the last error, and empty if there is none.
        """
        with self._exchange(self._timeout_s):
            reply = self._ask("memory", _Reply, self._timeout_s + wait_s, wait_s=wait_s)
            return base64.b64decode("".join(reply.dumps)), reply.errors

    def stacks(self) -> list[AgentThread]:
        return self._ask("stacks", _Reply).threads

    def sample_stacks(self, duration_s: float, rate_hz: int) -> StackSamples:
        return self._ask("sample_stacks", StackSamples, duration_s=duration_s, rate_hz=rate_hz)

    def allow_tracer(self) -> None:
        """Let this process and its children trace the rank despite Yama, until the link closes."""
        self._ask("allow_tracer", _Reply)

    def flight_recorder(self) -> list[bytes]:
        """Return the rank's dumps. They are pickles, to be loaded as plain data only."""
        with self._exchange(self._timeout_s):
            return [base64.b64decode(dump) for dump in self._ask("flight_recorder", _Reply).dumps]

    def _ask(self, op: str, reply: type[T], timeout_s: float | None = None, **fields: Any) -> T:
        with self._exchange(timeout_s or self._timeout_s):
            protocol.send(self._socket, {"op": op, "protocol": protocol.VERSION, **fields})
            return self._receive(reply)

    def _receive(self, reply: type[T]) -> T:
        raw = protocol.receive(self._socket)
        header = msgspec.json.decode(raw, type=_Header)
        if header.protocol < protocol.VERSION:
            raise OtherRelease("its agent is from an earlier release: restart the job")
        if header.protocol > protocol.VERSION:
            raise OtherRelease("its agent is from a later release: upgrade orch")
        if header.error:
            raise AgentError(header.error)
        return msgspec.json.decode(raw, type=reply)

    def _blocks(self, size: int) -> Iterator[bytes]:
        while size:
            block = self._socket.recv(min(size, _BLOCK_BYTES))
            if not block:
                raise ConnectionError("the connection closed")
            size -= len(block)
            yield block

    @contextlib.contextmanager
    def _exchange(self, timeout_s: float) -> Iterator[None]:
        with self._lock:
            if self._failure:
                raise AgentError(self._failure)
            try:
                self._socket.settimeout(timeout_s)
                yield
            except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
                self._failure = _describe(error, timeout_s)
                self.close()
                raise AgentError(self._failure) from error


def _describe(error: Exception, timeout_s: float) -> str:
    if isinstance(error, TimeoutError):
        return f"the agent did not answer in {timeout_s:.0f} s"
    if isinstance(error, ConnectionError):
        return f"the link to the agent broke: {error.strerror or error}"
    if isinstance(error, OSError):
        return str(error.strerror or error)
    return f"the agent's answer makes no sense: {error}"
