"""Tells what each live block is: by what the agent saw, or else its frames, or else its size."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from orch_analysis.read.snapshot import Block, Snapshot
from orch_analysis.schema.memory import PartName
from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import activity_of, is_in_module_call, origin

STATE: tuple[PartName, ...] = ("weights", "gradients", "optimizer_state", "model_state")

_GRADIENT_BUCKETS = frozenset({"_ddp_init_helper", "_rebuild_buckets", "foreach_reduce"})
_MAKES_WEIGHTS = frozenset(
    {"__init__", "_apply", "from_pretrained", "load_state_dict", "load_checkpoint_in_model"}
)
_WEIGHT_FILES = ("torch/serialization.py", "safetensors/", "torch/distributed/fsdp/_f")
_FORWARD_FILES = ("torch/nn/functional.py", "torch/_dynamo/eval_frame.py", "torch/_functorch/")
_OPTIMIZER_FILES = (
    "torch/optim/",
    "deepspeed/ops/adam/",
    "apex/optimizers/",
    "bitsandbytes/optim/",
)
# This many blocks of one size, allocated with nothing of like size between, are no layers' pattern.
_PILED_RUN = 8
# A model's first blocks show the sizes of its weights. A far larger one is the first activation.
_FIRST_BLOCKS, _FAR = 32, 8


@dataclass
class Group:
    """Blocks of one part that one stack made."""

    part: PartName
    stack: Stack
    sizes: list[int]

    @property
    def bytes(self) -> int:
        return sum(self.sizes)

    @property
    def repeats(self) -> int:
        """How many of its blocks are about as large as the largest."""
        least = max(self.sizes) / 2
        return sum(size > least for size in self.sizes)


def groups_of(snapshot: Snapshot) -> list[Group]:
    parts = _seen_by_agent(snapshot)
    part_at, python_only = cache(part_of), cache(_python_only)
    for block in snapshot.blocks:
        if block.address not in parts and (part := part_at(block.stack)):
            parts[block.address] = part
    parts |= _by_size(snapshot, parts)
    sizes: dict[tuple[PartName, Stack], list[int]] = defaultdict(list)
    for block in snapshot.blocks:
        sizes[parts[block.address], python_only(block.stack)].append(max(block.size, 1))
    return [Group(part, stack, own) for (part, stack), own in sizes.items()]


def part_of(stack: Stack) -> PartName | None:
    """Return what a stack allocates. None is for backward passes, and for no frames at all."""
    stack = _python_only(stack)
    functions = {frame.function for frame in stack}
    paths = [origin(frame.file).path for frame in stack]
    if functions & _GRADIENT_BUCKETS:
        return "gradients"
    if not stack or activity_of(stack) == "backward":
        return None
    # An optimizer may run the forward pass, in a closure.
    is_forward = is_in_module_call(stack)
    if not is_forward and any(path.startswith(_OPTIMIZER_FILES) for path in paths):
        return "optimizer_state"
    # A sharded model gathers its weights inside the forward pass.
    if any(path.startswith(_WEIGHT_FILES) for path in paths[-2:]):
        return "weights"
    if is_forward or any(path.startswith(_FORWARD_FILES) for path in paths):
        return "activations"
    in_model = any(
        path.startswith(("torch/nn/", "transformers/", *_WEIGHT_FILES)) for path in paths
    )
    return "weights" if in_model and functions & _MAKES_WEIGHTS else "other_tensors"


def _python_only(stack: Stack) -> Stack:
    return tuple(
        frame
        for frame in stack
        if frame.file.endswith((".py", ">")) and origin(frame.file).package != "orch_agent"
    )


def _seen_by_agent(snapshot: Snapshot) -> dict[int, PartName]:
    ends = dict(sorted((block.address, block.address + block.size) for block in snapshot.blocks))
    starts = list(ends)
    return {
        starts[at]: part
        for part, addresses in snapshot.notes.addresses.items()
        for address in addresses
        if (at := bisect_right(starts, address) - 1) >= 0 and address < ends[starts[at]]
    }


def _by_size(snapshot: Snapshot, known: dict[int, PartName]) -> dict[int, PartName]:
    """Return the parts of the other blocks."""
    blocks, notes = snapshot.blocks, snapshot.notes
    rest = [block for block in blocks if block.address not in known]
    weights = Counter(b.size for b in blocks if known.get(b.address) == "weights")
    found: dict[int, PartName] = {}
    # A weight has one gradient, of its own size.
    lacking = Counter[int]() if notes.addresses else weights.copy()
    for block in rest:
        if lacking[block.size] > 0:
            lacking[block.size] -= 1
            found[block.address] = "gradients"
    rest = [block for block in rest if block.address not in found]
    weight_bytes = sum(size * count for size, count in weights.items())
    knows_model = bool(notes.addresses) or _FAR * weight_bytes >= sum(b.size for b in rest)
    first_sizes = set() if knows_model else _first_sizes(rest)
    piled = _piled_sizes(blocks, [b for b in rest if b.size not in first_sizes and not b.stack])
    # Where this pass has frames, what has none is older than the pass.
    is_older = not knows_model and "activations" in known.values()
    for block in rest:
        if block.size in piled:
            found[block.address] = "piled_up"
        elif block.size in first_sizes or (is_older and not block.stack):
            found[block.address] = "model_state"
        else:
            found[block.address] = "other_tensors" if notes.is_between_steps else "activations"
    return found


def _first_sizes(blocks: list[Block]) -> set[int]:
    sizes: set[int] = set()
    for block in [block for block in blocks if block.size > 1 << 20][:_FIRST_BLOCKS]:
        if sizes and block.size > _FAR * max(sizes):
            break
        sizes.add(block.size)
    return sizes


def _piled_sizes(every: list[Block], candidates: Iterable[Block]) -> set[int]:
    counts = Counter(block.size for block in candidates)
    least_bytes = sum(block.size for block in every) / 10

    def longest_run(size: int) -> int:
        alike = (block.size for block in every if block.size >= size / _FAR)
        return max(len(list(run)) for one, run in groupby(alike) if one == size)

    large = (size for size, count in counts.items() if size * count >= least_bytes > 0)
    return {size for size in large if longest_run(size) >= max(_PILED_RUN, counts[size] / 2)}
