"""The reader's limits, and its count of what it repaired or left out of a file.

Each limit is far above any real trace that is known.
"""

from collections import Counter
from enum import Enum

from orch_analysis.errors import InputError

MIB = 1 << 20

MAX_EVENT_BYTES = 16 * MIB
MAX_METADATA_BYTES = 64 * MIB
MAX_TRACE_BYTES = 32 * 1024 * MIB
MAX_DEPTH = 200
MAX_UNREADABLE_EVENTS = 1000
MAX_REPAIRED_VALUES = 300_000  # For one event or the metadata. It takes about a second.

# Traces shrink 10 to 30 times under gzip, and a decompression bomb about 1,000 times.
MAX_EXPANSION = 500
EXPANSION_CHECKED_FROM_BYTES = 64 * MIB


class NotATraceError(InputError):
    """The file is something else, as opposed to a trace that is damaged."""


def too_deep() -> InputError:
    return InputError(
        f"its JSON is nested more than {MAX_DEPTH} levels deep, which no profiler writes. "
        "Export the trace again."
    )


def too_large(what: str, limit_bytes: int, fix: str) -> InputError:
    return InputError(f"{what} is over the limit of {limit_bytes // MIB:,} MiB. {fix}")


class Repair(Enum):
    ENCODING = "bytes that are not UTF-8"
    STRING = "strings with unescaped quotes, backslashes or control characters"
    NOT_FINITE = "inf or nan values"
    DECIMAL_COMMA = "decimal commas"
    MISSING_VALUE = "keys without a value"
    BARE_WORD = "unquoted values"
    COMMA = "missing or stray commas"
    FIELD_TYPE = "fields of the wrong type"


class Omission(Enum):
    UNREADABLE = "events that could not be read"
    BAD_TIME = "events with a zero timestamp or a negative duration"
    UNPAIRED = "begin or end events without their other half"
    TRAILING = "bytes after the end of the trace"


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[Repair | Omission] = Counter()
        self.cut_off = False

    def warnings(self) -> list[str]:
        if not self.counts.total():
            return []
        lines = []
        for verb, kinds in (("repaired", Repair), ("left out", Omission)):
            found = [f"{kind.value} ({self.counts[kind]:,})" for kind in kinds if self.counts[kind]]
            if found:
                lines.append(f"{verb} {'; '.join(found)}")
        return lines
