"""Says where a step goes: the tree of modules with repeated layers folded, and the GPU's share."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.schema.summary import Headroom, ModuleTime
from orch_analysis.spans import Floats
from orch_analysis.wording import ranges

OUTSIDE = "(outside any module)"
_MAX_RANKS = 32
_INDEX = re.compile(r"(?<![^\s._])\d+(?![^\s.])")
# A layer is not folded if it differs from its like by this share of itself, and of both passes.
_UNLIKE, _NOTICEABLE = 0.5, 0.02


@dataclass
class _Node:
    """A module. `ms` has the host's two passes and the device's, with its children's."""

    name: str
    ms: Floats = field(default_factory=lambda: np.zeros(4))
    children: dict[str, "_Node"] = field(default_factory=dict)

    def child(self, name: str) -> "_Node":
        return self.children.setdefault(name, _Node(name))


def module_tree(digests: Sequence[RankDigest]) -> list[ModuleTime]:
    """Return the ranks' mean tree, callers first. The rows at depth 0 add up to the passes."""
    traced = [digest for digest in digests if digest.has("modules")]
    traced = traced[:: -(-len(traced) // _MAX_RANKS) or 1]
    root = _Node("")
    for digest in traced:
        paths: list[list[_Node]] = []
        for row in digest.modules:
            above = paths[row.parent] if row.parent >= 0 else []
            caller = digest.modules[row.parent].name if above else ""
            name = row.name.removeprefix(f"{caller.rpartition(' (')[0]}.") or OUTSIDE
            paths.append([*above, (above[-1] if above else root).child(name)])
            for node in paths[-1]:
                node.ms += np.array(row.own_ns) / 1e6 / len(traced)
    totals_ms = sum((node.ms for node in root.children.values()), np.zeros(4))
    # The host and the device are each held against their own total.
    least_ms = _NOTICEABLE * totals_ms.reshape(2, 2).sum(axis=1).repeat(2)
    return list(_folded(list(root.children.values()), 0, least_ms))


def _folded(nodes: list[_Node], depth: int, least_ms: Floats) -> Iterator[ModuleTime]:
    alike: dict[str, list[_Node]] = defaultdict(list)
    for node in nodes:
        alike[_INDEX.sub("#", node.name)].append(node)
    for members in alike.values():
        usual_ms = np.quantile([node.ms for node in members], 0.5, axis=0, method="lower")
        allowed_ms = np.maximum(_UNLIKE * usual_ms, least_ms)
        is_apart = [bool((abs(node.ms - usual_ms) > allowed_ms).any()) for node in members]
        usual = [node for node, apart in zip(members, is_apart, strict=True) if not apart]
        apart = ([node] for node, is_so in zip(members, is_apart, strict=True) if is_so)
        for group in filter(None, [usual, *apart]):
            ms = sum((node.ms for node in group), np.zeros(4)).round(3).tolist()
            yield ModuleTime(
                name=_folded_name([node.name for node in group]),
                depth=depth,
                count=len(group),
                forward_ms=ms[0],
                backward_ms=ms[1],
                device_forward_ms=ms[2] if least_ms[2] else None,
                device_backward_ms=ms[3] if least_ms[2] else None,
            )
            children = [child for node in group for child in node.children.values()]
            yield from _folded(children, depth + 1, least_ms)


def _folded_name(names: list[str]) -> str:
    """Return a name such as `layers.[0-2,4-31] (Block)`."""
    columns = zip(*(map(int, _INDEX.findall(name)) for name in names), strict=True)
    texts = (f"[{ranges(c)}]" if len(set(c)) > 1 else str(c[0]) for c in columns)
    return _INDEX.sub(lambda _: next(texts), names[0])


def gpu_headroom(job: AlignedRanks) -> Headroom | None:
    """Return the fullest GPU, by the agents' counters, or else by NVML's readings."""
    rooms = {
        rank: Headroom(rank=rank, used_bytes=sizes[0], total_bytes=sizes[1], counts="tensors")
        for rank, outline in job.outlines.items()
        if outline.history and (sizes := outline.history.gpu_peak_bytes)
    }
    for gpu in (gpu for node in job.nodes.values() for gpu in node.gpus if gpu.ranks):
        used, free = (gpu.metrics.get(f"memory_{name}_bytes") for name in ("used", "free"))
        if used and free and (rank := gpu.ranks[0]) not in rooms:
            total = round(used.max + free.min)
            rooms[rank] = Headroom(
                rank=rank, used_bytes=round(used.max), total_bytes=total, counts="all"
            )
    return max(
        rooms.values(), key=lambda one: one.used_bytes / (one.total_bytes or 1), default=None
    )


def gpu_busy_pct(digests: Sequence[RankDigest], step_ms: float | None) -> float | None:
    """Return the share of a step of that length in which the median rank's GPU works.

    Tracing does not change kernels' times. Collectives are left out, since they mostly wait.
    """
    busy_ns = [d.steps.busy_ns.mean() for d in digests if d.steps and d.steps.busy_ns is not None]
    return (
        round(min(float(np.median(busy_ns)) / 1e4 / step_ms, 100), 1)
        if busy_ns and step_ms
        else None
    )
