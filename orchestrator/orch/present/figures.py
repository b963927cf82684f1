"""Prepares the data that the pages' scripts draw: step maps, flame graphs and charts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from orch.present.verdict import blamed_ranks, describe_mark, notable_ranks
from orch_analysis.export.flame import digest_tree
from orch_analysis.reduce.digest import RankDigest
from orch_analysis.reduce.metrics import NodeDigest, Series
from orch_analysis.schema.exports import CallNode
from orch_analysis.schema.history import History, MarkKind
from orch_analysis.schema.memory import GpuMemory
from orch_analysis.schema.metrics import GpuSummary
from orch_analysis.schema.stacks import ROLES, Role, StackDigest
from orch_analysis.schema.summary import RankSummary, Summary
from orch_analysis.spans import Floats
from orch_analysis.wording import numbered, printable

_MAX_COLUMNS = 150
_MAX_CELLS = 131_072
_MAX_APART = 8
_PHASES = (
    *("data", "forward", "backward", "optimizer", "other", "comms"),
    *("waiting", "step, with no trace to split it"),
)

# Ranks run the same code, so pooling more would cost time and not change the flame graph.
_MAX_POOLED = 32
_MAX_COMPARISONS = 3

# This limit, over all charts together, keeps the report of any job to a few megabytes.
_MAX_VALUES = 500_000

# For each column: the chart's title, its unit, and the divisor that converts to that unit.
_METRICS = {
    "busy_pct": ("GPU busy", "%", 1),
    "tensor_pct": ("Tensor cores active", "%", 1),
    "memory_bandwidth_pct": ("GPU memory bandwidth", "%", 1),
    "utilization_pct": ("NVML's utilisation, which lags", "%", 1),
    "memory_used_bytes": ("GPU memory in use, with torch's cache", "GB", 1e9),
    "power_w": ("GPU power", "W", 1),
    "temperature_c": ("GPU temperature", "°C", 1),
    "sm_clock_mhz": ("GPU clock", "MHz", 1),
    "cpu_pct": ("CPU", "%", 1),
    "memory_used_pct": ("Memory", "%", 1),
    "disk_read_bytes_per_s": ("Disk reads", "MB/s", 1e6),
    "disk_write_bytes_per_s": ("Disk writes", "MB/s", 1e6),
    "network_received_bytes_per_s": ("Network in", "MB/s", 1e6),
    "network_sent_bytes_per_s": ("Network out", "MB/s", 1e6),
}

_Ranks = Mapping[int, RankDigest]


class RankSteps(Struct, kw_only=True):
    rank: int
    node: str | None
    blamed: bool
    apart: bool
    """Whether the rank keeps its own row when a large job's ranks share rows."""
    problem: str | None
    """Why it has no steps, or only some."""
    stage: int | None
    step_ms: float
    phases: list[float]
    heat: list[list[float]]
    """Times by measure and column. A missing one is NaN, which JSON writes as null."""


class Steps(Struct, kw_only=True):
    """Each rank's steps and phases, for scripts/steps.js."""

    columns: list[tuple[int, int]]
    """The first and last step of each column."""
    measures: list[str]
    ranks: list[RankSteps]
    phases: tuple[str, ...] = _PHASES
    has_roles: bool = False
    """Whether a step can hold a wait for another role, which a trace does not tell from work."""


class Flame(Struct, kw_only=True):
    """One flame graph, for scripts/flame.js."""

    title: str
    note: str
    against: str = "the peers"
    measure: str = "time"
    samples: int | None = None
    peers_samples: int | None = None
    """These two are None for what was not sampled, but traced or counted."""
    frames: list[tuple[str, str, bool]]
    """A function, its file and line, and whether it is the user's own."""
    boxes: list[tuple[int, int, float, float | None]]
    """Each box's depth, frame index, share and peers' share, with callers before callees."""


class Source(Struct, kw_only=True):
    """A node or one of its GPUs: a line in each chart for which it has values."""

    node: str
    gpu: str | None
    blamed: bool
    time_s: list[float]
    values: dict[str, list[float]]
    """Readings by column. A missing one is NaN, which JSON writes as null."""


class Charts(Struct, kw_only=True):
    """Node and GPU readings over time, for scripts/charts.js."""

    sources: list[Source]
    window_s: float | None = None
    """The length of the profiled window, which opens at time 0."""
    metrics: tuple[tuple[str, str, str], ...] = tuple(
        (column, title, unit) for column, (title, unit, _) in _METRICS.items()
    )


class RunCharts(Struct, kw_only=True):
    """A whole run, for scripts/history.js. Times are seconds since its first step."""

    time_s: list[float]
    values: dict[str, list[float | None]]
    marks: list[tuple[float, MarkKind, str]]


class Figures(Struct, kw_only=True):
    """What a report draws that a summary does not hold. It is small, to pass between tasks."""

    flames: list[Flame] = []
    charts: Charts | None = None


def make_figures(
    summary: Summary, ranks: Sequence[RankDigest], nodes: Sequence[NodeDigest]
) -> Figures:
    blamed = set(blamed_ranks(summary))
    blamed_nodes = {rank.node for rank in summary.ranks if rank.rank in blamed}
    return Figures(
        flames=_flame_graphs(ranks, summary),
        charts=_node_charts(nodes, blamed, blamed_nodes),
    )


def run_charts(history: History | None) -> RunCharts | None:
    if history is None or len(history.points) < 2:
        return None
    points, began = history.points, history.points[0].time
    values = {
        "step": [point.step_ms for point in points],
        "host": [point.host_bytes and point.host_bytes / 1e9 for point in points],
        "gpu": [point.gpu_bytes and point.gpu_bytes / 1e9 for point in points],
    }
    return RunCharts(
        time_s=[(point.time - began).total_seconds() for point in points],
        values={name: some for name, some in values.items() if any(some)},
        marks=[
            ((mark.time - began).total_seconds(), mark.kind, printable(describe_mark(mark)))
            for mark in history.marks
        ],
    )


def step_map(summary: Summary) -> Steps | None:
    """Return the heat map of step times. A column of several steps shows their maximum."""
    ranks = [rank for rank in summary.ranks if rank.step_times_ms or rank.status != "ok"]
    if not any(rank.step_times_ms for rank in ranks):
        return None
    numbers = sorted({step for rank in ranks for step in rank.steps})
    width = -(-len(numbers) // min(_MAX_COLUMNS, max(_MAX_CELLS // len(ranks), 1)))
    groups = [numbers[at : at + width] for at in range(0, len(numbers), width)]
    measures, has_roles = _measures(ranks, numbers), len(summary.roles) > 1
    if any(finding.cause == "role_wait" for finding in summary.findings):
        measures = {"Whole step": measures["Whole step"]}
    starts = range(0, len(numbers), width)
    heat = np.fmax.reduceat(np.stack(list(measures.values()), 1), starts, axis=2).round(2).tolist()
    blamed, apart = set(blamed_ranks(summary)), notable_ranks(summary)[:_MAX_APART]
    apart += [rank.rank for rank in ranks if rank.status != "ok"][:_MAX_APART]
    return Steps(
        columns=[(group[0], group[-1]) for group in groups],
        measures=list(measures),
        has_roles=has_roles,
        ranks=[
            RankSteps(
                rank=rank.rank,
                node=rank.node and printable(rank.node),
                blamed=rank.rank in blamed,
                apart=rank.rank in apart,
                problem=None if rank.status == "ok" else printable(f"{rank.status}: {rank.reason}"),
                stage=rank.stage,
                step_ms=rank.step_ms or 0,
                phases=_phases(rank),
                heat=rank_heat,
            )
            for rank, rank_heat in zip(ranks, heat, strict=True)
        ],
    )


def _measures(ranks: list[RankSummary], numbers: list[int]) -> dict[str, Floats]:
    """Return each measure as an array of ranks by steps.

    Ranks that synchronise have equal step times, so only their working time tells them apart. All
    time in communication is taken off, as a wait that could not be matched looks like a transfer.
    """
    whole, blocked, waiting = np.full((3, len(ranks), len(numbers)), np.nan)
    known = np.array(numbers)
    for row, rank in enumerate(ranks):
        columns = known.searchsorted(np.array(rank.steps, int))
        whole[row, columns] = rank.step_times_ms
        if blocked_ms := rank.step_communication_ms or rank.step_waits_ms:
            blocked[row, columns] = blocked_ms
        elif rank.phases and not rank.phases.communication_ms:
            blocked[row, columns] = 0
        if rank.step_waits_ms:
            waiting[row, columns] = rank.step_waits_ms
    measures = {"Working": whole - blocked} if (blocked > 0).any() else {}
    if not np.isnan(waiting).all():
        measures["Waiting"] = waiting
    return measures | {"Whole step": whole}


def _phases(rank: RankSummary) -> list[float]:
    """Return the times of `_PHASES`, in that order. They add up to the step."""
    phases = rank.phases
    if phases is None:
        return [*[0] * (len(_PHASES) - 1), rank.step_ms or 0]
    wait_ms = min(rank.wait_ms or 0, phases.communication_ms)
    return [
        *(phases.data_loading_ms, phases.forward_ms, phases.backward_ms, phases.optimizer_ms),
        *(phases.other_ms, round(phases.communication_ms - wait_ms, 3), wait_ms, 0),
    ]


def _flame_graphs(digests: Sequence[RankDigest], summary: Summary) -> list[Flame]:
    """Return graphs of the blamed ranks against their peers, and then of the whole job."""
    by_role = {role: _sampled(digests, summary, role) for role in ROLES}
    culprits = dict.fromkeys(tuple(finding.ranks) for finding in summary.findings)
    flames = []
    for ranks in list(culprits)[:_MAX_COMPARISONS]:
        for role, sampled in by_role.items():
            blamed = {rank: sampled[rank] for rank in ranks if rank in sampled}
            # Another role runs other code, so it is no peer.
            alike = next(
                (set(r.ranks) for r in summary.roles if set(ranks) & set(r.ranks)), sampled
            )
            peers = {r: digest for r, digest in sampled.items() if r in alike and r not in blamed}
            if blamed and peers:
                who = numbered("Rank" if role == "rank" else "Loaders of rank", blamed)
                flames.append(_flame(f"{who} against peers", role, blamed, peers))
    for role, sampled in by_role.items():
        if sampled:
            flames.append(_flame("All ranks" if role == "rank" else "All loaders", role, sampled))
    return flames


def _sampled(digests: Sequence[RankDigest], summary: Summary, role: Role) -> _Ranks:
    """Return the ranks that have samples of this role."""
    found = {r.rank for r in summary.ranks if any(f.role == role for f in r.python_functions)}
    return {digest.rank: digest for digest in digests if digest.rank in found}


def _flame(title: str, role: Role, ours: _Ranks, peers: _Ranks | None = None) -> Flame:
    peers = peers or {}
    notes = [
        f"Drawn from {_MAX_POOLED} of the {len(group):,} {noun}, evenly spaced."
        for noun, group in (("ranks", ours), ("peers", peers))
        if len(group) > _MAX_POOLED
    ]
    sides = _pooled(ours), _pooled(peers)
    flame = flame_of(title, digest_tree(*sides, role), " ".join(notes))
    flame.samples, flame.peers_samples = (sample_count(side, role) for side in sides)
    return flame


def sample_count(digests: Sequence[StackDigest], role: Role) -> int:
    slices = ((one, part) for one in digests for part in one.slices if part.role == role)
    return round(sum(sum(part.time_ns.values()) * one.rate_hz for one, part in slices) / 1e9)


def memory_flames(memory: GpuMemory | None) -> list[Flame]:
    if memory is None or memory.tree is None:
        return []
    return [
        replace(flame_of(f"Rank {memory.tree_rank}", memory.tree, ""), measure="tensors' bytes")
    ]


def flame_of(title: str, root: CallNode, note: str, peers_scale: float = 1) -> Flame:
    frames: dict[tuple[str, str, bool], int] = {}
    boxes = []
    for depth, node in _walk(root, 0):
        place = f"{node.file}:{node.line}" if node.line else node.file
        frame = frames.setdefault((node.function, place, node.own), len(frames))
        peers_share = None if node.peers_share is None else round(node.peers_share * peers_scale, 5)
        boxes.append((depth, frame, round(node.share, 5), peers_share))
    names = [(printable(function), printable(place), own) for function, place, own in frames]
    return Flame(title=title, note=note, frames=names, boxes=boxes)


def _pooled(ranks: _Ranks) -> list[StackDigest]:
    every = list(ranks.values())
    count = min(len(every), _MAX_POOLED)
    chosen = (every[index * len(every) // count].stacks for index in range(count))
    return [stacks for stacks in chosen if stacks]


def _walk(node: CallNode, depth: int) -> Iterator[tuple[int, CallNode]]:
    yield depth, node
    for child in node.children:
        yield from _walk(child, depth + 1)


def _node_charts(
    nodes: Sequence[NodeDigest], blamed_ranks: Collection[int], blamed_nodes: Collection[str | None]
) -> Charts:
    """Return the charts. Times count from each node's own window, since nodes' clocks differ."""
    sources = []
    for node in (thinned(node, len(nodes)) for node in nodes):
        name = node.summary.node
        if node.system:
            blamed = name in blamed_nodes and len(nodes) > 1
            sources.append(source(name, None, node.system, node.start_ns, blamed))
        for gpu in node.summary.gpus:
            if series := node.gpus.get(gpu.uuid):
                blamed = any(rank in blamed_ranks for rank in gpu.ranks)
                sources.append(source(name, _gpu_name(gpu), series, node.start_ns, blamed))
    window_s = max((node.summary.duration_s for node in nodes), default=None)
    return Charts(sources=sources, window_s=window_s)


def thinned(node: NodeDigest, node_count: int) -> NodeDigest:
    """Return the node with no more points than the report of a job of this size draws."""
    every = (series for series in (node.system, *node.gpus.values()) if series)
    columns = sum(len(_METRICS.keys() & series.values) for series in every)
    points = max(_MAX_VALUES // max(node_count * columns, 1), 1)
    gpus = {uuid: _averaged(series, points) for uuid, series in node.gpus.items()}
    return replace(node, system=node.system and _averaged(node.system, points), gpus=gpus)


def _averaged(series: Series, points: int) -> Series:
    """Return a series of at most this many points, each the mean of some consecutive ones."""
    if (count := len(series.time_ns)) <= points:
        return series
    first_ns, starts = series.time_ns[0], np.arange(0, count, -(-count // points))
    columns = [column for column in series.values if column in _METRICS]
    since_ns = [time_ns - first_ns for time_ns in series.time_ns]
    table = np.array([since_ns, *(series.values[column] for column in columns)], float)
    means = np.add.reduceat(table, starts, axis=1) / np.diff(starts, append=count)
    times_ns, *values = means.tolist()
    return Series([first_ns + int(ns) for ns in times_ns], dict(zip(columns, values, strict=True)))


def source(
    node: str, gpu: str | None, series: Series, origin_ns: int, blamed: bool = False
) -> Source:
    """Return a series ready to draw."""
    columns = [column for column in series.values if column in _METRICS]
    units = np.array([1e9, *(_METRICS[column][2] for column in columns)])
    since_ns = [time_ns - origin_ns for time_ns in series.time_ns]
    table = np.array([since_ns, *(series.values[column] for column in columns)], float)
    time_s, *values = (table / units[:, None]).round(2).tolist()
    is_read = (~np.isnan(table[1:])).any(axis=1)
    return Source(
        node=printable(node),
        gpu=gpu and printable(gpu),
        blamed=blamed,
        time_s=time_s,
        values=dict(compress(zip(columns, values, strict=True), is_read)),
    )


def short_uuid(uuid: str) -> str:
    return uuid[: len("GPU-01234567")]


def _gpu_name(gpu: GpuSummary) -> str:
    return f"GPU of {numbered('rank', gpu.ranks)}" if gpu.ranks else short_uuid(gpu.uuid)
