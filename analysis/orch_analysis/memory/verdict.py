"""Gives the verdict on each rank's GPU memory, and joins those of a job's ranks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median_low

from msgspec.structs import replace

from orch_analysis.export.flame import call_tree
from orch_analysis.ledger import limits
from orch_analysis.memory.causes import findings_of
from orch_analysis.memory.tensors import STATE
from orch_analysis.memory.usage import Usage
from orch_analysis.read.memory_error import GpuState
from orch_analysis.read.snapshot import Snapshot
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.memory import GpuMemory, PartName, RankMemory, RankVerdict, label
from orch_analysis.schema.stacks import Frame, Weights
from orch_analysis.schema.watch import Ending
from orch_analysis.wording import byte_size, capitalised, name_ranks

# A rank holds much more than its peers if it has this many times their median.
_MUCH_MORE = 1.25
_CAUSE_OF: dict[PartName, str] = dict.fromkeys(STATE, "model_state") | {
    "piled_up": "memory_growth",
    "other_processes": "gpu_sharing",
    "outside_torch": "gpu_sharing",
}


def verdict_of(snapshot: Snapshot) -> RankVerdict:
    usage = Usage(snapshot)
    weights = Weights()
    for group in usage.groups:
        weights[group.stack or (Frame(f"({label(group.part)}, no frames)", ""),)] += group.bytes
    warnings = list(snapshot.warnings)
    if snapshot.blocks and not usage.knows_tensors:
        warnings.append(
            "The snapshot has no frames, so its tensors are told apart by size alone. Call "
            "`torch.cuda.memory._record_memory_history()` first, or use `orch run`."
        )
    if snapshot.gpu.total_bytes is None:
        warnings.append(
            "The GPU's size is not known, nor what is held outside torch. After an error, name "
            "the job's log too."
        )
    return RankVerdict(
        memory=usage.described(),
        findings=findings_of(usage),
        warnings=warnings,
        tree=call_tree(weights, Weights()) if usage.has_frames else None,
    )


def verdict_of_text(error: GpuState | None) -> RankVerdict | None:
    """Return what an error's text alone shows, if it has its figures."""
    return verdict_of(Snapshot(gpu=error)) if error and error.total_bytes else None


def joined(verdicts: Mapping[int, RankVerdict]) -> GpuMemory:
    """Return one verdict, in which ranks with the same cause on the same line share a finding."""
    ranks = [replace(own.memory, rank=rank) for rank, own in sorted(verdicts.items())]
    alike: dict[tuple[object, ...], dict[int, Finding]] = defaultdict(dict)
    warned: dict[str, list[int]] = defaultdict(list)
    for rank, own in sorted(verdicts.items()):
        for place, finding in enumerate(own.findings):
            alike[own.memory.moment != "error", place, finding.cause, finding.location][rank] = (
                finding
            )
        for warning in own.warnings:
            warned[warning].append(rank)
    order = sorted(alike, key=lambda key: (key[:2], -len(alike[key])))
    findings = [_shared(alike[key]) for key in order]
    if uneven := _uneven(ranks):
        if same := next((one for one in findings if set(one.ranks) & set(uneven.ranks)), None):
            same.evidence.append(uneven.title)
        else:
            findings.append(uneven)
    shown = (
        findings[0].ranks
        if findings
        else [r.rank for r in sorted(ranks, key=lambda one: one.held_bytes)[::-1]]
    )
    tree_rank = next((rank for rank in shown if verdicts[rank].tree), None)
    return GpuMemory(
        findings=findings,
        ranks=ranks,
        warnings=[f"{capitalised(name_ranks(some))}: {text}" for text, some in warned.items()],
        tree=None if tree_rank is None else verdicts[tree_rank].tree,
        tree_rank=tree_rank,
    )


def of_endings(endings: Mapping[int, Ending]) -> GpuMemory | None:
    """Return the verdict on the ranks that ended for lack of GPU memory, if any did."""
    memory = joined({rank: one.memory for rank, one in endings.items() if one.memory})
    sizes = {
        r: one.pulse.gpu_bytes for r, one in endings.items() if one.pulse and one.pulse.gpu_bytes
    }
    for finding in memory.findings[:1]:
        own = max(sizes.get(rank, 0) for rank in finding.ranks)
        peers = [size for rank, size in sizes.items() if rank not in finding.ranks]
        if peers and own > _MUCH_MORE * median_low(peers):
            finding.evidence.append(
                f"Between steps it held {byte_size(own)}, against "
                f"{byte_size(median_low(peers))} on the other ranks."
            )
    return memory if memory.ranks else None


def _shared(found: dict[int, Finding]) -> Finding:
    rank = max(found, key=lambda rank: found[rank].bytes or 0)
    worst, title = found[rank], found[rank].title
    if len(found) > 1:
        title = title.replace("holds more", "hold more").replace(": ", f": on rank {rank}, ", 1)
    return replace(worst, ranks=list(found), title=f"{capitalised(name_ranks(found))} {title}")


def _uneven(ranks: list[RankMemory]) -> Finding | None:
    """Return a finding on the ranks that hold much more than the median one."""
    if len(ranks) < 2:
        return None
    usual_bytes = median_low(one.held_bytes for one in ranks)
    usual = next(one for one in ranks if one.held_bytes == usual_bytes)
    most = max(ranks, key=lambda one: one.held_bytes)
    least = max(_MUCH_MORE * usual_bytes, usual_bytes + limits.LARGE * most.total_bytes)
    if most.held_bytes <= least:
        return None
    extra = Counter(most.held)
    extra.subtract(usual.held)
    [(part, size)] = extra.most_common(1)
    return Finding(
        cause=_CAUSE_OF.get(part, "activations"),
        cost_ms=None,
        ranks=[one.rank for one in ranks if one.held_bytes > least],
        location=next((line.location for line in most.lines if line.part == part), None),
        bytes=most.held_bytes - usual_bytes,
        title=f"Rank {most.rank} holds {byte_size(most.held_bytes)}, against "
        f"{byte_size(usual_bytes)} on the median rank.",
        evidence=[f"The largest difference is in {label(part)}: {byte_size(size)}."],
        advice="The fullest rank limits the batch. Look for work or state that only it has.",
        resource="device",
        confidence="low",
    )
