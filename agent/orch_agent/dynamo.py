"""Reads torch.compile's own record of where it broke a graph, and of what it gave up on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from orch_agent import torch_compat
from orch_agent.errors import suppress_own

_MAX_NOTES, _MAX_REASON = 20, 200
_LIMIT = re.compile("(?:recompile|cache_size)[_ ]limit")


def notes() -> list[dict[str, Any]]:
    """Return a note for each place, or none if this torch keeps its record in another form."""
    with suppress_own(Exception):
        found = {(kind, frame): reason for kind, frame, reason in chain(_limits(), _breaks())}
        return [
            {
                "kind": kind,
                "frame": frame,
                "reason": reason.strip().partition("\n")[0][:_MAX_REASON],
            }
            for (kind, frame), reason in islice(found.items(), _MAX_NOTES)
        ]
    return []


def _breaks() -> Iterator[tuple[str, tuple[str, str, int], str]]:
    for one in list(torch_compat.find("dynamo_breaks") or ()):
        for frame in one.user_stack[-1:]:
            yield "break", (frame.name, frame.filename, frame.lineno), str(one.reason)


def _limits() -> Iterator[tuple[str, tuple[str, str, int], str]]:
    """Yield the functions that failed their guards most often, if any reached the limit on that."""
    refusals = (torch_compat.find("dynamo_counters") or {}).get("unimplemented", ())
    if not any(_LIMIT.search(text) for text in list(refusals)):
        return
    failures = dict(torch_compat.find("dynamo_failures") or {})
    most = max(map(len, failures.values()), default=0)
    for code, own in failures.items():
        if len(own) == most:
            frame = code.co_name, code.co_filename, code.co_firstlineno
            # torch follows a guard with the line that made it, as a comment.
            guard = str(getattr(own[-1], "reason", own[-1])).partition("  #")[0].strip()
            yield "limit", frame, f"the last guard to fail was {guard}"
