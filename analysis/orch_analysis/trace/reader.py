"""The two ways through a trace file: into columns, or event by event."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from orch_analysis.errors import InputError
from orch_analysis.trace import limits
from orch_analysis.trace.columns import TraceBuilder
from orch_analysis.trace.document import BLOCK_BYTES, Document
from orch_analysis.trace.events import EventDecoder, ParsedEvent, Slicer, WholeEvent
from orch_analysis.trace.metadata import read_metadata
from orch_analysis.trace.model import Trace

Source = Path | BinaryIO


def read_trace(source: Source, name: str | None = None, *, block_bytes: int = BLOCK_BYTES) -> Trace:
    """Reads a plain or gzipped trace in one pass. Errors call it `name`, or else by its path."""
    with _document(source, name, block_bytes) as document:
        builder = TraceBuilder(document.notes)
        is_trace = False
        for events in document.batches(EventDecoder(ParsedEvent, document.notes)):
            builder.add(events)
            is_trace = is_trace or any(event.ph for event in events)
            if events and not is_trace and document.is_bare_array:
                raise limits.NotATraceError("it is a JSON array of something other than events.")
        trace = builder.build(read_metadata(document.metadata))
        if len(trace):
            return trace
        if trace.cut_off:
            raise InputError("it is cut off before its first event. Export or copy it again.")
        error = limits.NotATraceError if document.is_bare_array else InputError
        raise error("it holds no timed events. Check that the profiler was active for a step.")


def iter_events(
    source: Source, name: str | None = None, *, block_bytes: int = BLOCK_BYTES
) -> Iterator[tuple[list[WholeEvent], list[WholeEvent]]]:
    """Batches of slices and of other events, repaired, with their arguments whole.

    The slices are the rows of `read_trace` in order, with `Trace.dropped` still among them.
    """
    with _document(source, name, block_bytes) as document:
        slicer: Slicer[WholeEvent] = Slicer(document.notes)
        for events in document.batches(EventDecoder(WholeEvent, document.notes)):
            yield slicer.split(events)


@contextmanager
def _document(source: Source, name: str | None, block_bytes: int) -> Iterator[Document]:
    label = name or (str(source) if isinstance(source, Path) else "the trace")
    try:
        if isinstance(source, Path):
            with source.open("rb") as stream:
                yield Document(stream, block_bytes)
        else:
            yield Document(source, block_bytes)
    except InputError as error:
        raise type(error)(f"{label}: {error}") from None
    except OSError as error:
        raise InputError(f"{label}: it cannot be read ({error.strerror or error}).") from None
