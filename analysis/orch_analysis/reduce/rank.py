"""Reduces one rank's files to its digest. This runs where the files are, before the merge."""

import gzip
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from orch_analysis.errors import InputError
from orch_analysis.read.trace import Trace, read_trace
from orch_analysis.read.trace.model import ABSENT, Kind
from orch_analysis.reduce import device, operators
from orch_analysis.reduce import steps as stepping
from orch_analysis.reduce.agent import (
    add_agent,
    overhead,
    overrun,
    stack_intervals,
    trimmed,
    with_peers,
)
from orch_analysis.reduce.comms import blocked_spans, find_comms
from orch_analysis.reduce.digest import (
    WAITS,
    Comms,
    Lane,
    Part,
    Phase,
    RankDigest,
    Steps,
    Timeline,
    Wait,
)
from orch_analysis.reduce.events import CLOCK_SLACK_NS, Events, Tag
from orch_analysis.reduce.history import reduce_history
from orch_analysis.reduce.metrics import reduce_process
from orch_analysis.reduce.modules import Modules
from orch_analysis.reduce.outline import outline_of
from orch_analysis.reduce.patterns import Found, Traced, find_patterns, pattern_ns
from orch_analysis.reduce.phases import (
    Layer,
    blank_timeline,
    covered_by_step,
    host_layers,
    label_at,
    paint,
    spans_of,
    time_by_step,
)
from orch_analysis.reduce.stacks import reduce_stacks
from orch_analysis.reduce.turns import generates, reduce_turns
from orch_analysis.reduce.work import work_of
from orch_analysis.schema import records
from orch_analysis.schema.history import RANK_HISTORY, RankHistory
from orch_analysis.schema.records import AgentRecord, Pause, RankRecord
from orch_analysis.spans import Ints, Spans, is_any, lengths, rows_where

CUT_OFF = "the trace is cut off"
NO_KERNELS = "the job uses a GPU, and its trace has no kernel with a time"

MAX_TABLE_ROWS = 100
MAX_HOLDERS = 5
# These bound a digest's size. The first step is always kept whole, however much it holds.
MAX_COMMS = 4096
MAX_SEGMENTS = 16384

# Stack samples cannot be placed more finely than this.
_LEAST_LABELLED_NS = 1_000_000

_LAUNCH = re.compile("Launch")
_RELEASES = re.compile("Free|Unmap|Release")
_NO_MODULES = (
    "--modules shows only compiled regions, if any. The job uses torch.compile, which hooks on its "
    "modules would make compile again, or it calls no module."
)
_STEP_WARNINGS = {
    "optimizer": "The trace marks no steps, so they run from one optimizer update to the next.",
    "repeats": "The trace marks no steps, so each repeat of its rarest recurring event is one.",
    "whole": "The trace marks no steps and nothing in it repeats, so it was judged as a whole. "
    "Call the profiler's `step()` once in each iteration.",
}


class Reduced(NamedTuple):
    """What was worked out from a trace, and is too large for its digest."""

    tree: operators.CallTree
    modules: Modules
    steps: Steps
    host_steps: Steps
    parts: Timeline
    comms: Comms | None
    labelled: dict[str, Spans]
    """Moments whose stack samples are kept apart."""


def reduce_trace(trace: Trace, rank: int, partial_reason: str | None = None) -> RankDigest:
    """Return the digest of a lone trace. The caller, who knows the file, reports its warnings."""
    metadata = trace.metadata
    digest = RankDigest(
        rank=rank,
        world_size=metadata.world_size,
        node=metadata.host,
        partial_reason=partial_reason or (CUT_OFF if trace.cut_off else None),
    )
    digest.groups = with_peers(rank, [group.ranks or () for group in metadata.groups])
    add_trace(digest, trace)
    return digest


def reduce_rank(folder: Path) -> RankDigest:
    """Return the digest of a session's rank folder. A damaged file only makes it partial."""
    record = _read_record(folder / records.RANK_RECORD)
    digest = RankDigest(rank=record.rank, world_size=record.world_size, node=record.node)
    if agent := record.agent:
        add_agent(digest, agent, record)
    path = folder / records.trace_name(record.rank)
    labelled = _add_trace_file(digest, path, record) if path.exists() else {}
    if agent:
        digest.overhead = overhead(agent, _raw_bytes(folder, record), digest.steps)
        digest.warnings += overrun(digest.overhead, record.max_pause_s)
    intervals = list(stack_intervals(agent, record.untraced_steps, labelled)) if agent else None
    if (path := folder / RANK_HISTORY).exists():
        _add_history_file(digest, path)
    digest.process = reduce_process(folder, record.start_ns, record.end_ns)
    digest.stacks = reduce_stacks(folder, record, intervals or None)
    digest.part = record.part
    if record.part or (digest.stacks and generates(digest.stacks.frames)):
        digest.turns = reduce_turns(folder, record, labelled.get("waiting"))
    digest.warnings += digest.stacks.warnings if digest.stacks else []
    digest.outline = outline_of(digest)
    return digest


def add_later_steps(digest: RankDigest, folder: Path) -> None:
    """Bring a digest up to date with a record that has gained steps after the capture."""
    record = _read_record(folder / records.RANK_RECORD)
    if agent := record.agent:
        digest.agent = trimmed(agent)
        digest.overhead = overhead(agent, _raw_bytes(folder, record), digest.steps)
        digest.outline = outline_of(digest)


def _read_record(path: Path) -> RankRecord:
    try:
        return msgspec.json.decode(path.read_bytes(), type=RankRecord)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Fetch the session again.") from None


def _add_trace_file(digest: RankDigest, path: Path, record: RankRecord) -> dict[str, Spans]:
    """Add the trace, and return the moments whose stack samples are to be kept apart."""
    try:
        trace = read_trace(path)
    except InputError as error:
        digest.partial_reason = str(error).replace(str(path), path.name)
        return {}
    digest.partial_reason = CUT_OFF if trace.cut_off else None
    digest.warnings += trace.warnings
    reduced = add_trace(digest, trace, record.agent)
    return reduced.labelled if reduced else {}


def _add_history_file(digest: RankDigest, path: Path) -> None:
    try:
        history = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=RankHistory)
        digest.history = reduce_history(history)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError, InputError) as error:
        digest.warnings.append(f"Its history cannot be read ({error}).")


def _raw_bytes(folder: Path, record: RankRecord) -> int:
    """Return the size of the samplers' files, not counting any digest stored beside them."""
    names = {records.trace_name(record.rank), *(stack.name for stack in record.stacks)}
    raw = [p for p in folder.iterdir() if p.name in names or p.suffix in (".prof", ".parquet")]
    return sum(path.stat().st_size for path in raw)


def add_trace(digest: RankDigest, trace: Trace, agent: AgentRecord | None = None) -> Reduced | None:
    """Fill in every part of the digest that comes from a trace. Return more, if it has steps."""
    digest.setup = trace.metadata.setup | digest.setup
    events = Events(trace)
    tree = operators.CallTree(events)
    digest.gpu, digest.gpu_idle = device.gpu_time(events), device.gpu_idle(events)
    digest.peak_memory_bytes = device.peak_memory_bytes(trace.memory)
    digest.setup |= _optimizer(events)
    digest.operators = operators.top_operators(tree, MAX_TABLE_ROWS)
    digest.kernels = operators.top_kernels(events, MAX_TABLE_ROWS)
    digest.launched_ns = operators.top_launchers(tree, MAX_TABLE_ROWS)
    _note_defects(digest, events, uses_gpu=bool(agent and agent.on_gpu))
    if digest.lacks_kernels:
        return None
    if not trace.duration_ns.any():
        return None
    if stepping.has_no_whole_step(events):
        digest.warnings.append(
            "The trace holds only the start of one step, so it gives operators and GPU time but "
            "no phases or collectives."
        )
        return None
    if not (steps := _steps(events, digest)):
        return None

    work = paint(blank_timeline(events), host_layers(events, steps))
    comms = find_comms(events, digest.rank, steps, work)
    blocked = blocked_spans(comms, on_gpu=False)
    by_phase = host_phases = paint(work, [(Phase.COMMUNICATION, blocked), *_pauses(agent)])
    # A compiler makes much garbage, so its collections count as compilation.
    by_part = host = paint(by_phase, [(Part.COMPILATION, events.spans(events.tagged(Tag.COMPILE)))])
    traced = Traced(tree, host_steps := steps, work, comms, digest.setup)
    patterns, labelled = find_patterns(traced), {}
    if len(events.gpu):
        silent = device.silences(events)
        waits = device.host_waits(events, silent)
        host = paint(host, [(Part.ALLOCATOR, events.spans(events.allocator_calls)), waits.layer])
        steps = stepping.device_steps(events, host_steps)
        blocked = blocked_spans(comms, on_gpu=True)
        by_phase, by_part = device.gpu_timelines(events, steps, work, by_phase, host, blocked)
        steps.host_ns = time_by_step(host, host_steps, Part)
        digest.device = device.device_lane(events, by_part, steps, waits, comms)
        _add_device_evidence(digest, tree, steps, waits)
        labelled = _labelled(tree, waits, patterns.get("read_loops", Found()).host)
        digest.holders_ns["host_bound"] = _idle_in_silences(tree, steps, by_part, silent)
    steps.phase_ns = time_by_step(by_phase, steps, Phase)
    steps.part_ns = time_by_step(by_part, steps, Part)
    if steps.busy_ns is not None:
        steps.busy_ns = (steps.busy_ns - steps.part_ns[:, Part.INTERRUPTED]).clip(min=0)
    steps.operator_ns = covered_by_step(_python_in_operators(events, by_part), steps)
    steps.calls = _calls(events, work, host_steps)
    steps.patterns_ns = {
        name: pattern_ns(traced, found, host, by_part, steps) for name, found in patterns.items()
    }
    steps.host_edges_ns = np.array([host_steps.start_ns, host_steps.end_ns])
    digest.steps = steps
    digest.kept_bytes = operators.top_keepers(tree, host_steps, MAX_HOLDERS)
    modules = Modules(events)
    digest.modules = modules.rows(host_phases, host_steps)
    digest.work = work_of(tree, work, host_steps, modules)
    if trace.metadata.with_modules and agent and not modules.has_layers:
        digest.warnings.append(_NO_MODULES)
    _keep_detail(digest, steps, host, comms)
    return Reduced(tree, modules, steps, host_steps, by_part, comms, labelled)


def _note_defects(digest: RankDigest, events: Events, *, uses_gpu: bool) -> None:
    if events.overruns:
        digest.warnings.append(
            f"{events.overruns} kernels are recorded as longer than their stream allows. "
            "Each was taken to end when the next began."
        )
    # Annotations on the GPU keep their times where its kernels and launches have lost theirs.
    is_annotated = len(events.of_kind(Kind.GPU_ANNOTATION))
    has_launches = events.named(events.runtime, _LAUNCH).any()
    digest.lacks_kernels = not len(events.gpu) and bool(uses_gpu or has_launches or is_annotated)
    if digest.lacks_kernels:
        digest.partial_reason = NO_KERNELS
        digest.warnings.append(
            "The trace has no usable kernels, so it was left out of the verdict. CUPTI may have "
            "failed to start, or another trace stopped before this one was saved."
        )


def _optimizer(events: Events) -> dict[str, str]:
    if not len(updates := events.tagged(Tag.OPTIMIZER_STEP)):
        return {}
    return {"optimizer": events.name(updates[-1]).partition("#")[2].removesuffix(".step")[:100]}


def _python_in_operators(events: Events, parts: Timeline) -> Spans:
    """Return the times outside every phase at which the training thread was in an operator."""
    return spans_of(parts, Part.PYTHON) & events.spans(events.on_training_thread(events.operators))


def _calls(events: Events, work: Timeline, steps: Steps) -> Ints:
    """Return how many events the threads that train began, by step and phase."""
    counts = np.zeros(len(steps.numbers) * len(Part), dtype=np.int64)
    # In pieces, since this would otherwise set a large trace's peak of memory.
    for rows in (*np.array_split(events.host, 4), events.runtime):
        start = events.start[rows[events.launching_tracks[events.trace.track[rows]]]]
        step = stepping.step_at(steps, start)
        cells = (step * len(Part) + label_at(work, start))[step >= 0]
        counts += np.bincount(cells, minlength=len(counts))
    return counts.reshape(-1, len(Part))


def _labelled(tree: operators.CallTree, waits: device.HostWaits, loops: Spans) -> dict[str, Spans]:
    """Return the host's waits for the GPU, and the calls whose line a finding may need."""
    events = tree.events
    copying = events.launch[events.bus_copies]
    is_large = (copying != ABSENT) & (events.trace.duration_ns[events.bus_copies] > CLOCK_SLACK_NS)
    is_sync = is_any(waits.why, Wait.SYNCHRONIZATION)
    found = {
        "waiting": waits.layer[1],
        "synchronization": Spans.union(waits.since_ns[is_sync], waits.until_ns[is_sync]),
        "read_loops": loops,
        # A call that reads a single value copies too, but its time is a wait.
        "memory_copy": events.spans(tree.outermost_operators(copying[is_large])),
        "allocator": events.spans(events.with_name(events.allocator_calls, _RELEASES)),
    }
    return {label: spans.coarsened(_LEAST_LABELLED_NS) for label, spans in found.items()}


def _add_device_evidence(
    digest: RankDigest, tree: operators.CallTree, steps: Steps, waits: device.HostWaits
) -> None:
    events = tree.events
    copies, allocations = events.bus_copies, events.allocator_calls
    syncs = waits.rows[is_any(waits.why, Wait.SYNCHRONIZATION)]
    syncs = syncs[stepping.step_at(steps, events.start[syncs]) >= 0]
    duration_ns = events.trace.duration_ns
    held: dict[str, tuple[Ints, Ints]] = {
        "synchronization": (syncs, device.idle_after_ns(events, events.end[syncs])),
        "allocator": (allocations, duration_ns[allocations]),
        "memory_copy": (events.launch[copies], duration_ns[copies]),
    }
    digest.holders_ns = {
        cause: operators.top_holders(tree, calls, time_ns, MAX_HOLDERS)
        for cause, (calls, time_ns) in held.items()
    }
    working = events.gpu[~events.has(events.gpu, Tag.COMM_KERNEL)]
    steps.busy_ns = covered_by_step(events.spans(working), steps)
    in_steps = stepping.step_at(steps, events.start[events.compute]) >= 0
    digest.blocks = int(events.trace.blocks[events.compute[in_steps]].sum(dtype=float))


def _idle_in_silences(
    tree: operators.CallTree, steps: Steps, gpu_parts: Timeline, silent: Spans
) -> dict[str, int]:
    """Return the GPU's idle time by the call that the host was in while it launched nothing."""
    if not len(silent.start):
        return {}
    idle = spans_of(gpu_parts, Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER, Part.PYTHON)
    since, until = np.minimum(np.maximum(silent, steps.start_ns[0]), steps.end_ns[-1])
    idle_ns = idle.time_between(since, until)
    return operators.top_holders(tree, tree.innermost_at(silent.start), idle_ns, MAX_HOLDERS)


def _steps(events: Events, digest: RankDigest) -> Steps | None:
    """Return the steps from the trace's best source, with a warning if it marks none."""
    steps = (
        stepping.marked_steps(events)
        or stepping.inferred_steps(events)
        or stepping.repeated_steps(events)
        or stepping.whole_trace(events)
    )
    if steps and steps.source in _STEP_WARNINGS:
        digest.warnings.append(_STEP_WARNINGS[steps.source])
    if steps and len(steps.numbers) > stepping.MAX_STEPS:
        digest.warnings.append(f"Only the first {stepping.MAX_STEPS} steps were analysed.")
        steps = stepping.first_steps(steps, stepping.MAX_STEPS)
    return steps


def _pauses(agent: AgentRecord | None) -> list[Layer]:
    def spans(pauses: Iterable[Pause]) -> Spans:
        return Spans.of((pause.start_ns, pause.start_ns + pause.duration_ns) for pause in pauses)

    if agent is None:
        return []
    return [(Phase.GC, spans(agent.gc_pauses)), (Phase.ORCH, spans(agent.own_pauses))]


def _keep_detail(digest: RankDigest, steps: Steps, host: Timeline, comms: Comms | None) -> None:
    """Keep the lanes and the operations for as many whole steps as the size limits allow."""
    digest.host = Lane(host.edges, host.label, lengths(host.edges) * ~is_any(host.label, *WAITS))
    fits = np.ones(len(steps.numbers), dtype=bool)
    for lane in (digest.host, *([digest.device.lane] if digest.device else [])):
        first = lane.edges.searchsorted(steps.start_ns[0])
        fits &= lane.edges.searchsorted(steps.end_ns) - first <= MAX_SEGMENTS
    if comms:
        fits &= np.bincount(comms.step[comms.step >= 0], minlength=len(fits)).cumsum() <= MAX_COMMS
    steps.detailed = count = max(int(np.count_nonzero(fits)), 1)
    until_ns = int(steps.end_ns[count - 1])
    digest.host = _until(digest.host, until_ns)
    if own := digest.device:
        launches, waits = own.launched_ns <= until_ns, own.wait_ns <= until_ns
        digest.device = replace(
            own,
            lane=_until(own.lane, until_ns),
            launch_ns=own.launch_ns[launches],
            launched_ns=own.launched_ns[launches],
            wait_ns=own.wait_ns[waits],
            wait=own.wait[waits],
        )
    if comms:
        digest.comms = comms.take(rows_where((comms.step >= 0) & (comms.step < count)))
        if count < len(fits):
            digest.warnings.append(
                f"Collectives were matched in the first {count} of {len(fits)} steps only, "
                "to keep the analysis small."
            )


def _until(lane: Lane, end_ns: int) -> Lane:
    count = max(int(lane.edges.searchsorted(end_ns)), 1)
    return Lane(lane.edges[: count + 1], lane.label[:count], lane.work_ns[:count])
