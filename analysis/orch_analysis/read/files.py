"""Opens the files that users bring, in any encoding and whether or not they are gzipped."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar, cast

import msgspec

from orch_analysis.errors import InputError

T = TypeVar("T")

GZIP_MAGIC = b"\x1f\x8b"
MAX_RANK = 1 << 20
"""A larger rank or group size in a file is taken to be damage."""


def is_gzipped(head: bytes) -> bool:
    return head.startswith(GZIP_MAGIC)


def decode_text(data: bytes) -> str:
    """Return the text, with any bytes that are not valid in its encoding replaced."""
    return data.decode(json.detect_encoding(data), errors="replace")


@contextmanager
def open_unzipped(path: Path) -> Iterator[io.BufferedReader]:
    """Yield the file's content. A failure to read it, then or later, is an InputError."""
    try:
        with path.open("rb") as stream:
            zipped = is_gzipped(stream.peek(2))
            yield cast(io.BufferedReader, gzip.GzipFile(fileobj=stream)) if zipped else stream
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Check it or copy it again.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Yield the file's content as a stream of text, decoded as `decode_text` does."""
    with open_unzipped(path) as stream:
        encoding = json.detect_encoding(stream.peek(4))
        with io.TextIOWrapper(stream, encoding, errors="replace", newline="") as text:
            yield text


def read_limited(path: Path, limit_bytes: int) -> bytes:
    with open_unzipped(path) as stream:
        data = stream.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise InputError(f"{path} is over the limit of {limit_bytes >> 20} MiB. Record less.")
    return data


def read_record(path: Path, record_type: type[T], limit_bytes: int) -> T:
    """Decode a JSON record that orch stored."""
    try:
        return msgspec.json.decode(read_limited(path, limit_bytes), type=record_type)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Download it again.") from None


def read_head(path: Path, size_bytes: int) -> bytes:
    """Return the start of the content, or nothing if it cannot be read."""
    try:
        with open_unzipped(path) as stream:
            return stream.read(size_bytes)
    except InputError:
        return b""
