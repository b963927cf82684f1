"""What fills each rank's GPU. A stored format: add fields with defaults, and never rename one."""

from typing import Literal

from msgspec import Struct

from orch_analysis.schema.exports import CallNode
from orch_analysis.schema.findings import Finding
from orch_analysis.views import Viewable

PartName = Literal[
    "weights",
    "gradients",
    "optimizer_state",
    "model_state",
    "activations",
    "piled_up",
    "other_tensors",
    "holes",
    "cached",
    "outside_torch",
    "other_processes",
    "free",
]
"""`model_state` is the first three where they cannot be told apart."""


def label(part: PartName) -> str:
    return part.replace("_", " ")


class MemoryPart(Struct):
    name: PartName
    bytes: int


class MemoryLine(Struct, kw_only=True):
    """The live tensors that one line made."""

    part: PartName
    location: str
    """The innermost line outside torch."""
    bytes: int
    tensors: int


class RankMemory(Struct, kw_only=True):
    rank: int = 0
    total_bytes: int
    """The sum of the parts: the GPU's size if that is known, or else what torch has reserved."""
    parts: list[MemoryPart]
    moment: Literal["error", "peak", "snapshot", "step"]
    """`step` is between two steps of a running job, with the activations of its peak."""
    asked_bytes: int | None = None
    """The request that failed."""
    step: int | None = None
    lines: list[MemoryLine] = []
    """The largest first."""

    @property
    def held(self) -> dict[PartName, int]:
        """The parts that are in use."""
        return {p.name: p.bytes for p in self.parts if p.name not in ("free", "cached", "holes")}

    @property
    def held_bytes(self) -> int:
        return sum(self.held.values())


class RankVerdict(Struct, kw_only=True):
    """One rank's memory. Its findings name no rank yet, and their titles lack a subject."""

    memory: RankMemory
    findings: list[Finding] = []
    warnings: list[str] = []
    tree: CallNode | None = None


class GpuMemory(Viewable, Struct, kw_only=True):
    """What `orch memory` says."""

    findings: list[Finding] = []
    ranks: list[RankMemory] = []
    warnings: list[str] = []
    tree: CallNode | None = None
    tree_rank: int | None = None
    """`tree` has this rank's tensors by the stack that made them."""
    snapshots: list[str] = []
    """The URLs of stored snapshots, for torch's own viewer."""
