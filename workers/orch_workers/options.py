"""The options that samplers read, and how an option is declared.

An option is one field, here or in `spec.SessionSpec`. Its `Flag` and description become the flag
and the help of `orch profile`, and a field that the agent's `CapturePlan` also has is sent there.
"""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

# The longest session for a sampler whose memory grows as it records.
MAX_TRACED_S = 600

_RANK_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str | None = None
    """None for a switch, which may have two names, for on and for off.

    TIME is read as seconds, SIZE as bytes, and WHEN as a date and time.
    """


def option(usage: str, description: str, *, default: Any = None, **limits: Any) -> Any:
    """Return a field that a flag sets. `usage` is the flag and its metavar, such as `--rate HZ`."""
    field = Field(default=default, description=description, **limits)
    field.metadata.append(Flag(*usage.split()))
    return field


def switch(name: str, description: str) -> Any:
    return option(name, description, default=False)


class SamplerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    shapes: bool | None = option("--shapes/--no-shapes", "Input shapes. Default: on a GPU.")
    stacks: bool = switch("--stacks", "Trace Python calls. Has crashed jobs.")
    memory: bool = switch("--memory", "Trace tensor allocations.")
    flops: bool = switch("--flops", "Trace operators' FLOPs.")
    modules: bool = switch("--modules", "Trace modules by name.")
    per_range: bool = switch("--per-range", "A cProfile for each named range.")
    rate_hz: int | None = option(
        "--rate HZ", "py-spy's rate: 100, less on a full node.", ge=1, le=1000
    )
    native: bool = switch("--native", "Native frames. Slows the job by half.")
    gil: bool = switch("--gil", "Only py-spy samples that hold the GIL.")
    interval_s: float | None = option(
        "--interval TIME", "Between metric samples; 0.1s at least.", ge=0.1, le=3600
    )
    samples_per_point: int = option(
        "--samples-per-point N", "Metric samples to a stored point.", default=1, ge=1, le=100_000
    )
    max_pause_s: float = option(
        "--max-pause TIME", "The longest pause for a rank. Default: 3s.", default=3, gt=0
    )
    max_events: int = option(
        "--max-events N", "Trace events per rank. Default: 500000.", default=500_000, ge=1
    )
    max_disk_bytes: int = option(
        "--max-disk SIZE", "Trace size per rank. Default: 2GB.", default=2 << 30, ge=1
    )


def parse_ranks(text: str) -> list[range] | None:
    """Parse a list such as `0,3,8-15`. Return None for `all`."""
    if text.strip().lower() == "all":
        return None
    ranges = []
    for part in text.split(","):
        found = _RANK_RANGE.fullmatch(part.strip())
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{text!r} is not 'all' or a list of ranks such as 0,3,8-15")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges
