"""The wire protocol, which the worker imports too: socket paths, framing and the capture plan.

A message is a 4-byte length and that much JSON. A request has `op` and `protocol`; a reply has
`protocol`, and `error` if it failed. Each side refuses a message of any other version than its own.
"""

from __future__ import annotations

import struct
from _socket import SO_PEERCRED, SOL_SOCKET
from json import JSONDecoder, JSONEncoder
from typing import Any, NamedTuple

from orch_agent.files import TEMPORARY_ROOTS
from orch_agent.native import Socket

VERSION = 4
MAX_MESSAGE_BYTES = 64 << 20
STEP_FILE = "orch-step"
"""The name of the memory file that holds a rank's step count."""
RECORDED_VARIABLE = "ORCH_RECORDED"
"""Set by `orch run`, which is about to follow the job's ranks."""
LAUNCH_VARIABLE = "ORCH_LAUNCH"
"""The same in all that one `orch run` starts."""

_ENCODER, _DECODER = JSONEncoder(separators=(",", ":")), JSONDecoder()
_TEXT_ENCODER = JSONEncoder(separators=(",", ":"), ensure_ascii=False)
_LENGTH = struct.Struct("!I")
_CREDENTIALS = struct.Struct("iII")


Message = dict[str, Any]


class CapturePlan(NamedTuple):
    """What a worker asks one rank to capture. The field names are keys in the `arm` request."""

    first_step: int
    """The window's first step, in the rank's own count."""
    step_offset: int = 0
    """Added to the rank's own count to give the job's step numbers."""
    steps: int | None = None
    duration_s: float | None = None
    deadline_s: float = 600
    """The time after arming at which the capture ends, even if its window is not complete."""
    warmup_steps: int = 1
    profilers: tuple[str, ...] = ("torch",)
    max_events: int = 500_000
    max_pause_s: float = 3
    max_bytes: int = 2 << 30
    shapes: bool | None = None
    """None records them on a GPU alone."""
    stacks: bool = False
    memory: bool = False
    flops: bool = False
    modules: bool = False
    per_range: bool = False
    """Whether to keep a cProfile for each named range."""

    @property
    def lead_in_step(self) -> int:
        """The trial step, which measures what tracing costs. The warm-up steps follow it."""
        return self.first_step - self.warmup_steps - 1


def socket_folders(uid: int, user_namespace: int) -> list[str]:
    """Return the folders in which an agent may listen, in order of preference.

    Rootless containers share the host's /tmp, and each of them can take itself for uid 0.
    """
    names = (f"orch-agent-{uid}", f"orch-agent-{uid}-{user_namespace}")
    return [f"{root}/{name}" for name in names for root in TEMPORARY_ROOTS]


def socket_name(pid_namespace: int, pid: int) -> str:
    """Return a socket's file name. It holds the namespace, as containers can share a /tmp."""
    return f"{pid_namespace}-{pid}.sock"


def peer(connection: Socket) -> tuple[int, int]:
    """Return the other end's pid and uid. The pid is 0 if its namespace is hidden from ours."""
    raw = connection.getsockopt(SOL_SOCKET, SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


def encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def decode(raw: bytes) -> Any:
    return _DECODER.decode(raw.decode())


def send(connection: Socket, message: Message) -> None:
    # A path or a message that is not UTF-8 has surrogates, which are no valid JSON.
    body = _TEXT_ENCODER.encode(message).encode(errors="replace")
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive(connection: Socket) -> bytes:
    """Return the next message's JSON, not yet decoded."""
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {length} bytes is over the limit")
    return _read(connection, length)


def _read(connection: Socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        block = connection.recv(min(size - len(data), 1 << 20))
        if not block:
            raise ConnectionError("the connection closed")
        data += block
    return bytes(data)
