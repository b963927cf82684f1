"""Prices the ways to need less GPU memory, in bytes."""

from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from orch_analysis.memory.tensors import part_of
from orch_analysis.memory.usage import Usage
from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import origin
from orch_analysis.wording import byte_size

_CHUNKS, _SHARDS, _LEAST_LAYERS = 8, 8, 3
_LEAST_SHARE = 0.03
_LOSSES = ("cross_entropy", "log_softmax", "nll_loss", "kl_div")
_SHARDERS = ("torch/distributed/fsdp/", "deepspeed/runtime/zero/")


class Fix(NamedTuple):
    action: str
    bytes: float


def advice(usage: Usage, fixes: list[Fix]) -> str:
    """Return each fix with what it frees, and whether that covers what was lacking."""
    lacking = lacking_bytes(usage)
    worth = fixes[:1] + [fix for fix in fixes[1:] if fix.bytes >= _LEAST_SHARE * usage.room_bytes]
    sentences = [
        f"{fix.action}: that frees about {byte_size(fix.bytes)}"
        + ("." if lacking is None else ", enough." if fix.bytes >= lacking else ", not enough.")
        for fix in worth
    ]
    if lacking is not None:
        sentences.append(
            f"Enough means the {byte_size(lacking)} known to be lacking: the rest of the step may "
            "need more."
        )
    return " ".join(sentences)


def lacking_bytes(usage: Usage) -> int | None:
    """Return the least that the job would have needed to get past its error."""
    gpu = usage.gpu
    if gpu.asked_bytes is None:
        return None
    free, needed = gpu.free_bytes or 0, gpu.asked_bytes
    if gpu.allowed_bytes:
        free = min(free, max(gpu.allowed_bytes - usage.snapshot.reserved_bytes, 0))
    if not gpu.stack or part_of(gpu.stack) == "optimizer_state":
        # Each line that makes state will make it for every weight that has a gradient.
        count = sum(len(group.sizes) for group in usage.of("gradients"))
        states = [group for group in usage.of("optimizer_state") if group.stack]
        needed = max(
            needed,
            round(
                sum(
                    g.bytes * max(count / len(g.sizes) - 1, 0)
                    for g in states
                    if len(g.sizes) > count / 4
                )
            ),
        )
    return needed - free if needed > free else needed


def for_activations(usage: Usage) -> Iterator[Fix]:
    asked = usage.gpu.asked_bytes or 0
    groups = usage.of("activations")
    yield Fix("Halve the batch, and accumulate gradients", (usage.bytes["activations"] + asked) / 2)
    layered = [group for group in groups if group.stack and group.repeats >= _LEAST_LAYERS]
    if layered and not any(_is_in(g.stack, ("torch/utils/checkpoint.py",)) for g in groups):
        layers = median_low(group.repeats for group in layered)
        # One layer's activations stay, and each layer's input.
        inputs = layers * median_low(max(group.sizes) for group in layered)
        freed = sum(group.bytes for group in layered) * (1 - 1 / layers) - inputs
        yield Fix("Checkpoint the layers' activations", freed)
    in_loss = sum(g.bytes for g in groups if _is_loss(g.stack)) + asked * _is_loss(usage.gpu.stack)
    yield Fix(f"Compute the loss in {_CHUNKS} chunks", in_loss * (1 - 1 / _CHUNKS))


def for_model_state(usage: Usage) -> Iterator[Fix]:
    if any(_is_in(group.stack, _SHARDERS) for group in usage.groups):
        yield Fix("Shard the model over twice as many GPUs", usage.state_bytes / 2)
        return
    kept = 1 - 1 / _SHARDS
    yield Fix(f"Shard the model over {_SHARDS} GPUs, with FSDP or ZeRO 3", usage.state_bytes * kept)
    yield Fix("Shard only the optimizer, with ZeRO 1", usage.bytes["optimizer_state"] * kept)


def _is_loss(stack: Stack) -> bool:
    return any(frame.function.endswith(_LOSSES) for frame in stack)


def _is_in(stack: Stack, files: tuple[str, ...]) -> bool:
    return any(origin(frame.file).path.startswith(files) for frame in stack)
