"""Writes stacks in the formats that other viewers open."""

import re
from collections import Counter

import msgspec

from orch_analysis.stacks.model import Frame, Weights
from orch_analysis.stacks.profiles import Unit


def collapsed(weights: Weights, unit: Unit) -> str:
    """One line for each stack, ending in its samples or its microseconds."""
    counts: Counter[str] = Counter()
    for stack, weight in weights.items():
        count = weight if unit == "samples" else round(weight / 1000)
        counts[";".join(map(_collapsed_frame, stack))] += count
    return "".join(f"{stack} {count}\n" for stack, count in sorted(counts.items()) if count)


def speedscope(named: list[tuple[str, Weights]], unit: Unit) -> str:
    """One speedscope profile for each set of stacks. Their order in time is not kept."""
    frames: dict[Frame, int] = {}
    profiles = [
        {
            "type": "sampled",
            "name": name,
            "unit": "nanoseconds" if unit == "ns" else "none",
            "startValue": 0,
            "endValue": weights.total(),
            "samples": [[frames.setdefault(f, len(frames)) for f in stack] for stack in weights],
            "weights": list(weights.values()),
        }
        for name, weights in named
    ]
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "orch",
        "profiles": profiles,
        "shared": {"frames": [_speedscope_frame(frame) for frame in frames]},
    }
    return msgspec.json.encode(document).decode()


def _collapsed_frame(frame: Frame) -> str:
    place = f"{frame.file}:{frame.line}" if frame.line else frame.file
    text = f"{frame.function} ({place})" if place else frame.function
    # The format has no escapes for its separators.
    return re.sub(r"[\r\n]", " ", text).replace(";", ",")


def _speedscope_frame(frame: Frame) -> dict[str, str | int]:
    known = {"file": frame.file, "line": frame.line}
    return {"name": frame.function} | {key: value for key, value in known.items() if value}
