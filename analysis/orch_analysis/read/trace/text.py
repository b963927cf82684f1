"""Turns a file, however it was saved, into blocks of valid UTF-8."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from isal import igzip_lib

from orch_analysis.errors import InputError
from orch_analysis.read.files import GZIP_MAGIC, is_gzipped
from orch_analysis.read.trace import limits
from orch_analysis.read.trace.limits import Notes, Omission, Repair

_GZIP_LAYERS = 2  # A .gz that a bucket or a browser compressed again.
_ARCHIVE_MAGIC = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
}
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

Blocks = Iterator[bytes]


def text_blocks(stream: BinaryIO, block_bytes: int, notes: Notes) -> Blocks:
    """Return the stream's text in blocks. The content decides the format, since extensions lie."""
    stored = _Meter(iter(lambda: stream.read(block_bytes), b""))
    head, blocks = _peek(iter(stored))
    for _ in range(_GZIP_LAYERS):
        if is_gzipped(head):
            head, blocks = _peek(_gunzip(blocks, block_bytes, notes))
    for magic, archive in _ARCHIVE_MAGIC.items():
        if head.startswith(magic):
            raise limits.NotATraceError(f"it is a {archive} archive. Unpack it first.")
    return _as_utf8(_bounded(blocks, stored), json.detect_encoding(head), notes)


class _Meter:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.total_bytes = 0

    def __iter__(self) -> Blocks:
        for block in self._blocks:
            self.total_bytes += len(block)
            yield block


def _peek(blocks: Blocks) -> tuple[bytes, Blocks]:
    head = b""
    while len(head) < 8 and (block := next(blocks, b"")):
        head += block
    return head, chain([head] if head else [], blocks)


def _gunzip(blocks: Blocks, block_bytes: int, notes: Notes) -> Blocks:
    """Inflate each gzip member in turn. A cut keeps what came before it, and damage raises."""
    pending = next(blocks, b"")
    while pending:
        member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        while not member.eof:
            if member.needs_input and not pending and not (pending := next(blocks, b"")):
                notes.cut_off = True
                return
            try:
                text = member.decompress(pending, block_bytes)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                # What came out before the damage showed may be wrong, so none of it is kept.
                raise InputError(
                    f"its gzip data is damaged ({error}). Copy the file again from its source."
                ) from None
            pending = b""
            if text:
                yield text
        pending = member.unused_data
        while len(pending) < len(GZIP_MAGIC) and (block := next(blocks, b"")):
            pending += block
        if not GZIP_MAGIC.startswith(pending[:2]):
            notes.counts[Omission.TRAILING] += len(pending.strip(b"\0 \r\n"))
            return


def _bounded(blocks: Blocks, stored: _Meter) -> Blocks:
    total = 0
    for block in blocks:
        total += len(block)
        if total > limits.MAX_TRACE_BYTES:
            raise limits.too_large("its text", limits.MAX_TRACE_BYTES, "Record fewer steps.")
        if total > max(
            limits.EXPANSION_CHECKED_FROM_BYTES, stored.total_bytes * limits.MAX_EXPANSION
        ):
            raise InputError(
                f"it expands more than {limits.MAX_EXPANSION} times, the limit for gzip. "
                "If it really is a trace, unpack it first."
            )
        yield block


def _as_utf8(blocks: Blocks, encoding: str, notes: Notes) -> Blocks:
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for block in blocks:
        held, _ = decoder.getstate()
        if encoding == "utf-8" and not held and block.isascii():
            yield block
        elif text := decoder.decode(block):
            spelled_out = (held + block).count(_REPLACEMENT.encode())
            notes.counts[Repair.ENCODING] += text.count(_REPLACEMENT) - spelled_out
            yield text.encode()
