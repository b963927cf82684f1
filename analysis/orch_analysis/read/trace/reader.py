"""Reads a trace file, either into columns with its metadata or event by event."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Meta, Raw

from orch_analysis.errors import InputError
from orch_analysis.read.files import MAX_RANK
from orch_analysis.read.trace import limits
from orch_analysis.read.trace.columns import TraceBuilder
from orch_analysis.read.trace.document import BLOCK_BYTES, Document
from orch_analysis.read.trace.events import (
    EventDecoder,
    ParsedEvent,
    ParsingDecoder,
    Slicer,
    WholeEvent,
    lenient_decoder,
)
from orch_analysis.read.trace.limits import Omission
from orch_analysis.read.trace.model import Metadata, ProcessGroup, Trace

Source = Path | BinaryIO

TIMELINE_KEY = "orch_timeline"
"""Marks orch's own merged timelines, which often land beside the traces that they came from."""

_Rank = Annotated[int, Meta(ge=0, le=MAX_RANK)]
_Size = Annotated[int, Meta(ge=1, le=MAX_RANK)]
_BaseTime = Annotated[int, Meta(ge=0, lt=2**62)]
_Members = dict[str, Raw]

_KEPT_BYTES = 8 << 20


def read_trace(source: Source, name: str | None = None, *, block_bytes: int = BLOCK_BYTES) -> Trace:
    """Read a plain or gzipped trace in one pass. Errors call it `name`, or else by its path."""
    # Once it has freed a block this large, glibc no longer hands each batch's pages back.
    np.empty(_KEPT_BYTES, np.uint8)
    with _document(source, name, block_bytes) as document:
        builder = TraceBuilder(document.notes)
        for events in _parsed(document):
            builder.add(events)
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
    """Yield batches of slices and of other events, repaired and with all their arguments.

    The slices are the rows of `read_trace` in order, with `Trace.dropped` still among them.
    """
    with _document(source, name, block_bytes) as document:
        slicer: Slicer[WholeEvent] = Slicer(document.notes)
        for events in document.batches(EventDecoder(WholeEvent, document.notes)):
            yield slicer.split(events)


def starts_like_a_trace(path: Path) -> bool:
    """Return whether the file is a trace, even a damaged one."""
    try:
        with _document(path, None, BLOCK_BYTES) as document:
            return any(_parsed(document))
    except InputError as error:
        return not isinstance(error, limits.NotATraceError)


def _parsed(document: Document) -> Iterator[list[ParsedEvent]]:
    is_trace = False
    for events in document.batches(ParsingDecoder(document.notes)):
        if TIMELINE_KEY in document.metadata:
            raise limits.NotATraceError("it is a merged timeline. Name the ranks' own traces.")
        is_trace = is_trace or not document.is_bare_array or any(event.ph for event in events)
        if not is_trace and (events or document.notes.counts[Omission.UNREADABLE]):
            raise limits.NotATraceError("it is a JSON array of something other than events.")
        yield events


@contextmanager
def _document(source: Source, name: str | None, block_bytes: int) -> Iterator[Document]:
    label = name or (str(source) if isinstance(source, Path) else "the trace")
    try:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as stream:
            yield Document(stream, block_bytes)
    except InputError as error:
        raise type(error)(f"{label}: {error}") from None
    except RecursionError:
        raise InputError(f"{label}: {limits.too_deep()}") from None
    except OSError as error:
        raise InputError(f"{label}: it cannot be read ({error.strerror or error}).") from None


def read_metadata(members: Mapping[str, Raw]) -> Metadata:
    """Return what a trace records about itself. A field that is invalid is treated as absent."""
    info = _get(members, "distributedInfo", _Members) or {}
    gpus = _get(members, "deviceProperties", list[_Members]) or []
    cuda = _get(members, "cuda_runtime_version", int)
    setup = {
        "GPU": ", ".join(sorted({_get(gpu, "name", str) or "" for gpu in gpus})),
        "CUDA": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
        "NCCL": _get(info, "nccl_version", str),
    }
    return Metadata(
        setup={name: text[:200] for name, text in setup.items() if text},
        with_modules=bool(_get(members, "with_modules", int)),
        rank=_get(info, "rank", _Rank),
        world_size=_get(info, "world_size", _Size),
        host=_get(members, "host_name", str) or None,
        base_time_ns=_get(members, "baseTimeNanoseconds", _BaseTime) or 0,
        groups=[
            ProcessGroup(name=str(name), ranks=_get(entry, "ranks", tuple[_Rank, ...]) or None)
            for entry in _get(info, "pg_config", list[_Members]) or []
            if (name := _get(entry, "pg_name", str | int)) is not None
        ],
    )


def _get(members: Mapping[str, Raw], key: str, expected: Any) -> Any:
    try:
        return lenient_decoder(expected).decode(members[key]) if key in members else None
    except msgspec.DecodeError:
        return None
