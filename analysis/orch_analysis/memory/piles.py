"""Finds the tensors that have piled up, from how often each stack's blocks repeat.

One forward pass leaves a block for each line, or one for each layer on the lines of a layer. So a
lone line with many blocks keeps something from each step, and many blocks on every line of a model
are the graphs of many passes. The pass under way adds single blocks anywhere.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median_high

from orch_analysis.memory.tensors import STATE, Group
from orch_analysis.schema.stacks import Frame
from orch_analysis.stacks.code import origin

# One line of a layer can leave this many blocks, as for queries, keys and values.
_MOST_ON_A_LINE = 4
_LONE_STACKS, _LEAST_PASSES = 3, 3
_SEQUENTIAL = "torch/nn/modules/container.py"
# A pipeline keeps several passes by design.
_PIPELINES = ("torch/distributed/pipelining/", "megatron/core/pipeline", "deepspeed/runtime/pipe")


@dataclass
class Piles:
    passes: int = 1
    """The most forward passes whose graphs are alive at once."""
    groups: list[Group] = field(default_factory=list)


class _Node:
    """The groups whose stacks share their first `depth` frames, at the last frame they share."""

    def __init__(self, groups: list[Group], depth: int) -> None:
        self.groups = groups
        branches: dict[Frame | int, list[Group]] = {0: groups}
        while len(branches) == 1 and len(groups) > 1:
            branches = defaultdict(list)
            for at, group in enumerate(groups):
                branches[group.stack[depth] if len(group.stack) > depth else at].append(group)
            depth += 1
        self.shared = groups[0].stack[: depth - 1] if len(groups) > 1 else groups[0].stack
        self.branches = [_Node(some, depth) for some in branches.values() if len(groups) > 1]
        counts = [branch.repeats for branch in self.branches]
        self.repeats: int = median_high(counts) if counts else groups[0].repeats
        self.most: int = max((one.most for one in self.branches), default=self.repeats)

    def is_in(self, prefixes: tuple[str, ...]) -> bool:
        return any(origin(frame.file).path.startswith(prefixes) for frame in self.shared)


def mark_piles(groups: list[Group], *, is_between_steps: bool) -> Piles:
    """Move what has piled up into groups of its own, and return those."""
    kept = [g for g in groups if g.stack and g.part in ("activations", "other_tensors")]
    state = Counter(size for group in groups if group.part in STATE for size in group.sizes)
    piles = Piles()
    if is_between_steps:
        shares = [(group, 1.0) for group in kept if group.repeats > _MOST_ON_A_LINE]
    else:
        finder = _Finder(piles, kept, layers=max(state.values(), default=0))
        shares = finder.find(_Node(kept, 0)) if kept else []
    for group, share in shares:
        group.sizes.sort(reverse=True)
        count = len(group.sizes)
        moved = {at for at in range(count) if int((at + 1) * share) > int(at * share)}
        if moved:
            groups.append(Group("piled_up", group.stack, [group.sizes[at] for at in moved]))
            group.sizes = [size for at, size in enumerate(group.sizes) if at not in moved]
    # What piled up before frames were recorded has the same size as what did so since.
    sizes = {max(one.sizes) for one in groups if one.part == "piled_up" and one.stack}
    for group in [one for one in groups if not one.stack and one.part not in (*STATE, "piled_up")]:
        groups.append(Group("piled_up", (), [size for size in group.sizes if size in sizes]))
        group.sizes = [size for size in group.sizes if size not in sizes]
    groups[:] = [group for group in groups if group.sizes]
    piles.groups = [group for group in groups if group.part == "piled_up"]
    return piles


class _Finder:
    """`layers` is the most weights of one size, and so at least the model's depth."""

    def __init__(self, piles: Piles, groups: list[Group], layers: int) -> None:
        self._piles, self._layers = piles, layers
        repeating = [group for group in groups if group.repeats >= _MOST_ON_A_LINE]
        self._has_layers = len(repeating) > _LONE_STACKS

    def find(
        self, node: _Node, expected: int = 1, *, in_model: bool = False
    ) -> list[tuple[Group, float]]:
        """Return the groups under a node that have piled up, each with the share that has.

        `expected` is how often the lines of the calls around the node repeat.
        """
        if node.is_in(_PIPELINES):
            return []
        if not node.branches:
            return [(node.groups[0], 1)] * self._is_pile(node, [], expected)
        is_model = not in_model and node.is_in(("torch/nn/modules/module.py",))
        if is_model and (kept := self._in_many_passes(node)):
            self._piles.passes = max(self._piles.passes, node.repeats)
            return [(group, 1 - 1 / node.repeats) for group in kept]
        found: list[tuple[Group, float]] = []
        counts = sorted(branch.repeats for branch in node.branches)
        inside = max(expected, node.repeats) if len(counts) > _LONE_STACKS else expected
        for branch in node.branches:
            if len(branch.groups) <= _LONE_STACKS and self._is_pile(branch, counts, expected):
                found += [(one, 1) for one in branch.groups if one.repeats > _MOST_ON_A_LINE]
            elif branch.branches:
                found += self.find(branch, inside, in_model=in_model or is_model)
        return found

    def _in_many_passes(self, model: _Node) -> list[Group]:
        passes = model.repeats
        kept = [group for group in model.groups if group.repeats >= passes - 1]
        # A sequence of like blocks repeats on every line too, but no more than its weights do.
        has_layers = model.most > _MOST_ON_A_LINE * passes and not model.is_in((_SEQUENTIAL,))
        is_deeper = has_layers or model.most > 2 * self._layers > 0
        is_most = len(kept) > len(model.groups) / 2
        return kept if passes >= _LEAST_PASSES and is_deeper and is_most else []

    def _is_pile(self, node: _Node, counts: list[int], expected: int) -> bool:
        """`counts` are the repeats of the node and of the lines beside it, in rising order."""
        usual = node.most / _MOST_ON_A_LINE
        is_lone = usual > max(expected, *counts[:1], 1) and sum(c >= usual for c in counts[-3:]) < 3
        # In a model that is one loop over like layers, the loop's line is alone too.
        in_module = node.is_in(("torch/nn/",))
        return is_lone and (self._has_layers or not in_module or node.most > self._layers + 1)
