"""Names what filled one rank's GPU. Each title is the rest of a sentence about the rank."""

from collections import Counter
from collections.abc import Iterator

from orch_analysis.ledger import limits
from orch_analysis.memory import fixes
from orch_analysis.memory.fixes import Fix
from orch_analysis.memory.tensors import STATE
from orch_analysis.memory.usage import Usage
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.memory import PartName
from orch_analysis.schema.stacks import Weights
from orch_analysis.wording import byte_size, counted

UNKNOWN = "out_of_memory"
"""The cause of an error of which only the text is known."""

_LARGE_REQUEST = 0.15
# A CUDA context, NCCL's buffers and the libraries' workspaces take up to about this much.
_USUAL_OUTSIDE_BYTES = 4e9
_LINES_SHOWN = 3


def findings_of(usage: Usage) -> list[Finding]:
    """Return what does not belong on the GPU, and after an error, what else filled it."""
    least = max(limits.LARGE * usage.room_bytes, limits.LEAK_BYTES)
    least = max(least, fixes.lacking_bytes(usage) or 0)
    has_failed = usage.gpu.asked_bytes is not None
    odd = [_growth(usage), _sharing(usage), _holes(usage)] if has_failed else [_growth(usage)]
    found = [one for one in odd if one and (one.bytes or 0) >= least]
    found.sort(key=lambda one: -(one.bytes or 0))
    if not has_failed:
        return found
    if (usage.gpu.asked_bytes or 0) >= _LARGE_REQUEST * usage.room_bytes:
        found.append(_large_request(usage))
    if not found or (usage.snapshot.blocks and found[0].cause == "large_request"):
        found.append(_ordinary(usage))
    found[0].title = f"ran out of GPU memory: {found[0].title}"
    found[0].evidence[:0] = _error(usage)
    for finding in found[1:]:
        finding.title = f"also had less room: {finding.title}"
    return found


def _finding(
    usage: Usage, cause: str, size: int, title: str, options: list[Fix], *evidence: str
) -> Finding:
    return Finding(
        cause=cause,
        cost_ms=None,
        ranks=[],
        bytes=size,
        title=title,
        evidence=list(evidence),
        advice=fixes.advice(usage, options),
        resource="device",
        confidence="high",
    )


def _error(usage: Usage) -> Iterator[str]:
    gpu, step = usage.gpu, usage.snapshot.notes.step
    at = f" at {where}" if (where := usage.location(gpu.stack)) else ""
    at += f", after {counted(step, 'step')}" if step else ""
    free = "" if gpu.free_bytes is None else f", with {byte_size(gpu.free_bytes)} free"
    of = f" of {byte_size(gpu.total_bytes)}" if free and gpu.total_bytes else ""
    yield f"It asked for {byte_size(gpu.asked_bytes)}{at}{free}{of}."
    if gpu.total_bytes is None:
        yield "Another process may have held part of the GPU: only the error's text would show it."
    if gpu.allowed_bytes:
        yield f"The job allows itself only {byte_size(gpu.allowed_bytes)} of the GPU."


def _largest_lines(usage: Usage, *parts: PartName) -> list[str]:
    lines = [line for line in usage.lines() if line.part in parts][:_LINES_SHOWN]
    listed = "; ".join(f"{byte_size(line.bytes)} at {line.location}" for line in lines)
    return [f"Most was allocated here: {listed}."] if lines else []


def _growth(usage: Usage) -> Finding:
    size, piles, grown = usage.bytes["piled_up"], usage.piles, usage.snapshot.notes.grown_bytes
    evidence = [f"What is allocated between steps has grown by {byte_size(grown)}."] * bool(grown)
    action = "Keep `.item()` or a copy on the host in place of those tensors, or bound their number"
    if piles.passes > 1:
        evidence.append(f"The graphs of about {piles.passes} forward passes are alive at once.")
        action = (
            "Run passes that need no backward under `torch.no_grad()`, and keep `.item()` or "
            "`.detach()` of a loss"
        )
    elif sizes := Counter(size for group in piles.groups for size in group.sizes):
        most = max(sizes, key=lambda size: size * sizes[size])
        evidence.append(f"It holds {counted(sizes[most], 'tensor')} of {byte_size(most)} each.")
    held = f"{byte_size(size)} of tensors have piled up."
    title = held if usage.gpu.asked_bytes is not None else f"holds more than a step needs: {held}"
    evidence += _largest_lines(usage, "piled_up")
    finding = _finding(usage, "memory_growth", size, title, [Fix(action, size)], *evidence)
    finding.location = usage.main_location(piles.groups)
    if not (finding.location or grown):
        finding.confidence = "low"
        finding.evidence.append("With no frames, a deep model of like layers would look the same.")
    return finding


def _sharing(usage: Usage) -> Finding | None:
    others, outside = usage.bytes["other_processes"], usage.bytes["outside_torch"]
    if others >= outside:
        listed = ", ".join(f"pid {pid} has {byte_size(n)}" for pid, n in usage.gpu.others[:3])
        fix = Fix("Stop them, or give the rank a GPU of its own", others)
        title = f"other processes hold {byte_size(others)}."
        evidence = [f"By the error's text, {listed}."] * bool(listed)
        return _finding(usage, "gpu_sharing", others, title, [fix], *evidence)
    if outside < _USUAL_OUTSIDE_BYTES:
        return None
    holder = "a library such as NCCL, JAX or TensorFlow"
    holder = holder if usage.gpu.process_bytes else f"another process, or {holder}"
    fix = Fix(f"Find what holds it, which is {holder}", outside)
    title = f"{byte_size(outside)} are held outside its torch."
    finding = _finding(usage, "gpu_sharing", outside, title, [fix])
    finding.confidence = "low"
    return finding


def _holes(usage: Usage) -> Finding:
    size, snapshot = usage.bytes["holes"], usage.snapshot
    action = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    if snapshot.is_expandable:
        action = "Allocate long-lived tensors before the first step, and use fewer streams"
    largest = snapshot.largest_hole_bytes
    evidence = [f"The largest hole has {byte_size(largest)}."] * bool(largest)
    title = f"{byte_size(size)} are reserved and unused, in holes between its tensors."
    finding = _finding(usage, "fragmentation", size, title, [Fix(action, size)], *evidence)
    pinned = Weights()
    for block in snapshot.blocks:
        pinned[block.stack] += block.pinned_bytes
    for stack, pinned_bytes in pinned.most_common(1):
        if pinned_bytes >= size / 2 and (where := usage.location(stack)):
            finding.location = where
            finding.evidence.append(f"Most holes lie beside tensors from {where}.")
    return finding


def _large_request(usage: Usage) -> Finding:
    size = usage.gpu.asked_bytes or 0
    fix = Fix("Halve that tensor, by a limit on the batch's size or length", size / 2)
    title = f"it asked for {byte_size(size)} at once."
    finding = _finding(usage, "large_request", size, title, [fix])
    finding.location = usage.location(usage.gpu.stack)
    if not usage.gpu.total_bytes:
        finding.confidence = "low"
    return finding


def _ordinary(usage: Usage) -> Finding:
    """Name the larger of the model's state and its activations."""
    state, others = usage.state_bytes, usage.bytes["other_tensors"]
    activations = usage.bytes["activations"]
    if not usage.snapshot.blocks:
        title = f"its tensors take {byte_size(others)}, and the error does not say what they are."
        finding = _finding(usage, UNKNOWN, others, title, [])
        finding.advice = "Start the job with `orch run`, which keeps a snapshot from the error."
        finding.location = usage.location(usage.gpu.stack)
        return finding
    parts: tuple[PartName, ...]
    if state > max(activations, others):
        cause, size, parts, what = (
            "model_state",
            state,
            STATE,
            "weights, gradients and optimizer state",
        )
        options = [*fixes.for_model_state(usage), *fixes.for_activations(usage)]
    elif activations >= others:
        cause, size, parts, what = "activations", activations, ("activations",), "activations"
        options = [*fixes.for_activations(usage), *fixes.for_model_state(usage)]
    else:
        cause, size, parts = "activations", others, ("other_tensors",)
        what = "tensors that were made outside the model"
        options = [Fix("Keep them on the host until they are needed", others)]
    title = f"{what} take {byte_size(size)}."
    finding = _finding(usage, cause, size, title, options, *_largest_lines(usage, *parts))
    failed_at = usage.location(usage.gpu.stack) if parts == ("activations",) else None
    finding.location = usage.main_location(usage.of(*parts)) or failed_at
    if not (usage.knows_tensors and usage.gpu.total_bytes):
        finding.confidence = "low"
    return finding
