"""Splits a trace's JSON into batches of events and the metadata around them.

The fast path guesses where the last whole event of a block ends and lets the strict decoder
confirm it: from a true start, only a true end gives valid JSON. A block that the decoder rejects
is taken event by event, and only the events that are really broken go to the repairer.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, TypeVar

import msgspec

from orch_analysis.errors import InputError
from orch_analysis.read.trace import limits
from orch_analysis.read.trace.limits import Notes, Omission
from orch_analysis.read.trace.repair import (
    LOOKAHEAD_BYTES,
    IncompleteError,
    Repairer,
    UnreadableError,
)
from orch_analysis.read.trace.text import text_blocks

T = TypeVar("T")

BLOCK_BYTES = 128 * 1024  # A block and its decoded events stay in the CPU's cache.

_GUESSES = 2
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_SEPARATOR = re.compile(rb"[\s,]*+")
_BETWEEN_EVENTS = re.compile(rb'}[\s,]*+{(?=\s*+(?:}|"[^"]*+"\s*+:))')
_LAST_EVENT_END = re.compile(rb"}[\s,]*+(?:]|\Z)")
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_VALUE = msgspec.json.Decoder(msgspec.Raw)
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TRACE_HINT = "orch reads the Chrome trace files that torch.profiler exports."


class Document:
    """One pass over a file. `metadata` is complete once `batches` is exhausted."""

    def __init__(self, stream: BinaryIO, block_bytes: int = BLOCK_BYTES) -> None:
        self.notes = Notes()
        self.metadata: dict[str, msgspec.Raw] = {}
        self.is_bare_array = False
        self._blocks = text_blocks(stream, block_bytes, self.notes)
        self._text = b""
        self._exhausted = False
        self._array_closed = False

    def batches(self, decode: Callable[[bytes], list[T]]) -> Iterator[list[T]]:
        """Yield the file's events in batches.

        `decode` takes a JSON array of events, and raises DecodeError if it is malformed.
        """
        self._read_head()
        while not self._array_closed:
            self._read_more()
            yield self._whole_block(decode) or decode(self._valid_rest() or self._event_by_event())
            if self._exhausted and not self._array_closed:
                self.notes.cut_off = True
                return
        self._read_tail()

    def _read_more(self, at_least_bytes: int = 1) -> None:
        parts = [self._text]
        while at_least_bytes > 0 and not self._exhausted:
            parts.append(next(self._blocks, b""))
            self._exhausted = not parts[-1]
            at_least_bytes -= len(parts[-1])
        self._text = b"".join(parts)

    def _read_head(self) -> None:
        """Advance to just inside the array of events."""
        while not self._text and not self._exhausted:
            self._read_more()
            self._text = self._text.lstrip()
        if not self._text:
            cause = "cut off before its first event" if self.notes.cut_off else "empty"
            raise InputError(f"the file is {cause}. Export or copy the trace again.")
        opener, self._text = self._text[:1], self._text[1:]
        if opener == b"[" and self._opens_with_object():
            self.is_bare_array = True
            return
        if opener != b"{":
            raise limits.NotATraceError(f"it is not a JSON trace. {_TRACE_HINT}")
        while not self._enter_events():
            if self._exhausted or len(self._text) > limits.MAX_METADATA_BYTES:
                raise self._no_events()
            self._read_more(min(len(self._text), limits.MAX_METADATA_BYTES - len(self._text)) + 1)

    def _opens_with_object(self) -> bool:
        """Return whether the array starts with an object. Logs open with a bracket too."""
        self._read_more(1024 - len(self._text))
        return self._text.lstrip().startswith(b"{")

    def _enter_events(self) -> bool:
        for key in islice(_EVENTS_KEY.finditer(self._text), 8):
            # The object closes here only if this key is at its top level.
            if self._read_members(self._text[: key.end()] + b"]}") is not None:
                self._text = self._text[key.end() :]
                return True
            self.metadata.clear()
        return False

    def _no_events(self) -> InputError:
        if not self._exhausted:
            return limits.NotATraceError(
                f'it has no "traceEvents" within the limit of '
                f"{limits.MAX_METADATA_BYTES // limits.MIB} MiB of metadata. {_TRACE_HINT}"
            )
        if b'"traceEvents"' in self._text or (
            b'"schemaVersion"' in self._text and not self._text.rstrip().endswith(b"}")
        ):
            return InputError("it is cut off or damaged before its first event. Copy it again.")
        return limits.NotATraceError(f'it has no "traceEvents". {_TRACE_HINT}')

    def _read_members(self, text: bytes) -> bytes | None:
        """Store an object's members. Return what follows it, or None if it never closes."""
        with suppress(msgspec.DecodeError):
            self.metadata.update(_MEMBERS.decode(b"{" + text))
            return b""
        repairer = Repairer(text, 0)
        try:
            for key, value in repairer.members(depth=1):
                self.metadata[key[1:-1].decode()] = msgspec.Raw(value)
        except (IncompleteError, UnreadableError):
            return None
        self.notes.counts.update(repairer.repairs)
        return text[repairer.position :]

    def _read_tail(self) -> None:
        self._read_more(limits.MAX_METADATA_BYTES + 1 - len(self._text))
        rest = self._text if self.is_bare_array else self._read_members(b'"":0' + self._text)
        if rest and b'"ph"' in rest:
            raise InputError("it holds more than one trace. Put each in a file of its own.")
        if not self._exhausted:
            raise limits.too_large("its metadata", limits.MAX_METADATA_BYTES, "Record less of it.")
        if rest is None:
            self.notes.cut_off = True
        else:
            self.notes.counts[Omission.TRAILING] += len(rest.strip(b"\0\x1a \t\r\n"))

    def _whole_block(self, decode: Callable[[bytes], list[T]]) -> list[T]:
        if self._exhausted:
            return []
        for end, next_start in islice(_boundaries_from_end(self._text), _GUESSES):
            with suppress(msgspec.DecodeError):
                events = decode(b"".join((b"[", memoryview(self._text)[:end], b"]")))
                self._text = self._text[next_start:]
                return events
        return []

    def _valid_rest(self) -> bytes | None:
        """Consume and return the rest of the array, if the file is all read and that is valid."""
        if self._exhausted:
            with suppress(IncompleteError):
                if end := _end_if_valid(text := b"[" + self._text, 0, b"]"):
                    self._text, self._array_closed = text[end:], True
                    return text[:end]
        return None

    def _event_by_event(self) -> bytes:
        """Consume as many events as can be told apart, and return them as a valid JSON array."""
        self._read_more(2 * LOOKAHEAD_BYTES - len(self._text))
        events: list[bytes] = []
        position = 0
        while (position := _skip_separator(self._text, position)) < len(self._text):
            if self._text.startswith(b"]", position):
                self._array_closed = True
                position += 1
                break
            try:
                event, position = self._next_event(position)
            except IncompleteError:
                break
            if event:
                events.append(event)
        self._text = self._text[position:]
        if not position and not self._exhausted:
            return self._with_more_text()
        return b"[%b]" % b",".join(events)

    def _with_more_text(self) -> bytes:
        room = limits.MAX_EVENT_BYTES + LOOKAHEAD_BYTES - len(self._text)
        if room <= 0:
            raise limits.too_large(
                "one event", limits.MAX_EVENT_BYTES, "Record without shapes or stacks."
            )
        self._read_more(min(8 * len(self._text), room))
        return self._event_by_event()

    def _next_event(self, start: int) -> tuple[bytes | None, int]:
        """Return the event at `start` as valid JSON (None if beyond repair), and its end."""
        text = self._text
        end = _end_if_valid(text, start, b"}")
        if end and (_BETWEEN_EVENTS.match(text, end - 1) or _LAST_EVENT_END.match(text, end - 1)):
            return text[start:end], end
        repairer = Repairer(text, start)
        try:
            event = repairer.event() if text.startswith(b"{", start) else None
        except UnreadableError:
            event = None
        except IncompleteError:
            if not self._exhausted:
                raise
            event = None
        if not self._exhausted and len(text) - repairer.position < LOOKAHEAD_BYTES:
            raise IncompleteError  # Otherwise the repair would depend on where the block ends.
        if event is None:
            return None, self._skip_unreadable(start)
        self.notes.counts.update(repairer.repairs)
        return event, repairer.position

    def _skip_unreadable(self, start: int) -> int:
        boundary = _BETWEEN_EVENTS.search(self._text, start)
        if boundary is None:
            raise IncompleteError
        self.notes.counts[Omission.UNREADABLE] += 1
        if self.notes.counts[Omission.UNREADABLE] > limits.MAX_UNREADABLE_EVENTS:
            raise InputError(
                f"over {limits.MAX_UNREADABLE_EVENTS:,} of its events are beyond repair, "
                f"such as {self._text[start : start + 60]!r}. Export or copy the trace again."
            )
        return boundary.end() - 1


def _skip_separator(text: bytes, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position


def _end_if_valid(text: bytes, start: int, closer: bytes) -> int | None:
    """Return where the value at `start` ends with `closer`, or None if it is not valid JSON.

    msgspec says where a value ends, and that it is unfinished, only in the text of its error.
    """
    try:
        _VALUE.decode(memoryview(text)[start:])
    except msgspec.DecodeError as error:
        # Repairing a valid event that is merely unfinished could invent an end for it.
        if "truncated" in str(error):
            raise IncompleteError from None
        trailing = _TRAILING.search(str(error))
        return text.rfind(closer, start, start + int(trailing[1]) - 1) + 1 if trailing else None
    return text.rfind(closer, start) + 1


def _boundaries_from_end(text: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offsets at which one event may end and the next start, last first."""
    position = len(text)
    for _ in range(256):
        if (position := text.rfind(b"}", 0, position)) < 0:
            return
        if match := _BETWEEN_EVENTS.match(text, position):
            yield position + 1, match.end() - 1
