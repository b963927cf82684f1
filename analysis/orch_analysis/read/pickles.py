"""Loads pickles that hold only plain data, as torch writes its dumps and snapshots."""

import io
import pickle
import re
from typing import Any

from orch_analysis.schema.stacks import Frame, Stack

MAGIC = b"\x80"
MAX_FRAMES = 200

_DAMAGED = "the pickle is cut off or damaged"
# Opcodes that build lists, dicts, numbers and short text, or use a memo of under 2**24 entries.
_SAFE = re.compile(
    rb"(?:h.|j.{4}|[\x94(\]}aesuN\x88\x89]|[Kq\x80].|M..|J.{4}|G.{8}|r...\x00|"
    + b"|".join(rb"[\x8a\x8c]\x%02x.{%d}" % (size, size) for size in range(24))
    + rb")*+",
    re.DOTALL,
)
_LENGTH_BYTES = {pickle.SHORT_BINUNICODE: 1, pickle.LONG1: 1, pickle.BINUNICODE: 4}
_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, items: tuple[Any, ...]) -> list[Any]:
        return list(items)


def load_plain(data: bytes) -> Any:
    """Load a pickle at a cost that follows its size, or raise ValueError. Tuples become lists."""
    checked = _checked(data)
    try:
        return _Unpickler(checked).load()
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, AttributeError, UnicodeError):
        raise ValueError(_DAMAGED) from None


def _checked(data: bytes) -> io.BytesIO:
    """Return a copy that Python's own loader can be given.

    Other opcodes can run code or allocate gigabytes, and nested tuples can take for ever to hash.
    """
    copy, view, start = io.BytesIO(), memoryview(data), 0
    while True:
        run = _SAFE.match(data, start)
        at = run.end() if run else start
        code = data[at : at + 1]
        if size := _LENGTH_BYTES.get(code):
            end = at + 1 + size + int.from_bytes(data[at + 1 : at + 1 + size], "little")
            if end > len(data):
                raise ValueError(_DAMAGED)
            copy.write(view[start:end])
        elif code == pickle.FRAME:
            # Frames are optional, and their lengths would no longer hold.
            copy.write(view[start:at])
            end = at + 9
        elif code in _TUPLES:
            copy.writelines([view[start : (end := at + 1)], pickle.BINPERSID])
        elif code == pickle.STOP:
            copy.write(view[start : at + 1])
            copy.seek(0)
            return copy
        elif len(data) - at < 32 and not data.endswith(pickle.STOP):
            raise ValueError(_DAMAGED)
        else:
            raise ValueError("the pickle holds more than plain data, and loading it could run code")
        start = end


class Stacks:
    """Converts torch's lists of frames. A pickle holds each frame once, so identity is enough."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Stack] = {}

    def of(self, innermost_first: Any) -> Stack:
        frames = innermost_first[:MAX_FRAMES] if isinstance(innermost_first, list) else []
        if (key := tuple(map(id, frames))) not in self._known:
            self._known[key] = tuple(
                Frame(_text(name), _text(file), line if 0 < line < 2**31 else None)
                for frame in reversed(frames)
                if isinstance(frame, dict)
                and isinstance(name := frame.get("name"), str)
                and isinstance(file := frame.get("filename"), str)
                and isinstance(line := frame.get("line"), int)
            )
        return self._known[key]


def _text(text: str) -> str:
    return text[:1000].encode(errors="replace").decode()
