"""Divides one rank's GPU into parts that add up to it."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

from orch_analysis.memory.piles import mark_piles
from orch_analysis.memory.tensors import STATE, Group, groups_of
from orch_analysis.read.snapshot import Snapshot
from orch_analysis.schema.memory import MemoryLine, MemoryPart, PartName, RankMemory
from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import UserCode, origin

_MAX_LINES = 20


class Usage:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.gpu = snapshot, snapshot.gpu
        self.groups = groups_of(snapshot)
        self.piles = mark_piles(self.groups, is_between_steps=snapshot.notes.is_between_steps)
        self.bytes: Counter[PartName] = Counter()
        for group in self.groups:
            self.bytes[group.part] += group.bytes
        if not snapshot.blocks:
            self.bytes["other_tensors"] = self.gpu.allocated_bytes or 0
        self._add_growth()
        self._add_the_rest()
        self.total_bytes = self.bytes.total()
        self.room_bytes = self.gpu.allowed_bytes or self.total_bytes
        self._code = UserCode([*(group.stack for group in self.groups), self.gpu.stack])

    @property
    def state_bytes(self) -> int:
        return sum(self.bytes[part] for part in STATE)

    @property
    def has_frames(self) -> bool:
        return any(group.stack for group in self.groups)

    @property
    def knows_tensors(self) -> bool:
        """Whether frames or the agent tell what the blocks are. Sizes only suggest it."""
        return self.has_frames or bool(self.snapshot.notes.addresses)

    def of(self, *parts: PartName) -> list[Group]:
        return [group for group in self.groups if group.part in parts]

    def location(self, stack: Stack) -> str | None:
        frame = self._code.reported_frame(stack)
        return frame.location if frame else None

    def main_location(self, groups: Iterable[Group]) -> str | None:
        """Return the user's line under which most of these bytes were allocated."""
        sizes: Counter[str] = Counter()
        for group in groups:
            sizes[self.location(group.stack) or ""] += group.bytes
        return next((location for location, _ in sizes.most_common() if location), None)

    def lines(self) -> list[MemoryLine]:
        found: dict[tuple[PartName, str], MemoryLine] = {}
        for group in self.groups:
            outer = (f for f in reversed(group.stack) if origin(f.file).package != "torch")
            if frame := next(outer, None):
                empty = MemoryLine(part=group.part, location=frame.location, bytes=0, tensors=0)
                line = found.setdefault((group.part, frame.location), empty)
                line.bytes += group.bytes
                line.tensors += len(group.sizes)
        return sorted(found.values(), key=lambda line: -line.bytes)

    def described(self) -> RankMemory:
        snapshot = self.snapshot
        memory = RankMemory(
            total_bytes=self.total_bytes,
            parts=[
                MemoryPart(name, self.bytes[name])
                for name in get_args(PartName)
                if self.bytes[name]
            ],
            moment="peak" if snapshot.is_at_peak else "snapshot",
            asked_bytes=self.gpu.asked_bytes,
            step=snapshot.notes.step,
            lines=self.lines()[:_MAX_LINES],
        )
        if self.gpu.asked_bytes is not None or snapshot.notes.is_between_steps:
            memory.moment = "step" if self.gpu.asked_bytes is None else "error"
        return memory

    def _add_growth(self) -> None:
        """Count as piled up what the agent saw grow between steps, where no block shows it."""
        for part in ("other_tensors", "activations"):
            unplaced = (self.snapshot.notes.grown_bytes or 0) - self.bytes["piled_up"]
            moved = min(max(unplaced, 0), self.bytes[part])
            self.bytes[part] -= moved
            self.bytes["piled_up"] += moved

    def _add_the_rest(self) -> None:
        gpu, notes, sizes = self.gpu, self.snapshot.notes, self.bytes
        allocated = sizes.total()
        reserved = max(self.snapshot.reserved_bytes or gpu.reserved_bytes or 0, allocated)
        in_a_step = min(max(notes.peak_bytes or 0, allocated), reserved) - allocated
        sizes["activations"] += in_a_step
        sizes["cached" if gpu.asked_bytes is None else "holes"] = reserved - allocated - in_a_step
        if gpu.total_bytes is None or gpu.free_bytes is None:
            return
        sizes["free"] = min(gpu.free_bytes, max(gpu.total_bytes - reserved, 0))
        outside = max(gpu.total_bytes - sizes.total(), 0)
        # The text's figures are rounded, so what is left over counts as others' only if they exist.
        is_shared = gpu.process_bytes is not None and (
            gpu.others
            or gpu.total_bytes - gpu.free_bytes - gpu.process_bytes > gpu.total_bytes / 100
        )
        own = min(max((gpu.process_bytes or 0) - reserved, 0), outside) if is_shared else outside
        sizes["outside_torch"], sizes["other_processes"] = own, outside - own
