"""Classifies a trace's events by their names, and indexes them for the other reducers."""

import re
from enum import IntFlag, auto
from functools import cached_property, lru_cache

import numpy as np

from orch_analysis.read.trace.model import ABSENT, Kind, Trace
from orch_analysis.reduce.kernels import COMMUNICATES, CROSSES_THE_BUS
from orch_analysis.schema.records import CUT_RANGE, FORWARD_RANGE, MODULE_RANGE_PREFIX
from orch_analysis.spans import NO_ROWS, NO_SPANS, Ints, Mask, Spans, is_any, rows_where


class Tag(IntFlag):
    STEP = auto()
    DATA = auto()
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    OPTIMIZER_STEP = auto()
    COMM_CALL = auto()
    """A host call that starts an operation with other ranks, or waits for one."""
    GLOO = auto()
    NCCL_RANGE = auto()
    COMM_KERNEL = auto()
    COMPILE = auto()
    READS_DEVICE = auto()
    """An operator that waits for the GPU, whether or not the trace has its runtime call."""
    CUT = auto()


def _named(words: str) -> str:
    """Return a pattern for a range with one of these names, however decorated: `## forward ##`."""
    return rf"(?i:[\W_]*(?:{words})[\W_]*$)"


_HOST_PATTERNS = {
    Tag.STEP: r"ProfilerStep#[0-9]{1,15}$",
    Tag.CUT: rf"{CUT_RANGE}$",
    Tag.DATA: r"enumerate\(DataLoader\)|.*_dataloader_next$|"
    + _named("data|data[_ ]?load(?:er|ing)?|(?:load|get|next)[_ ](?:batch|data)"),
    Tag.FORWARD: rf"{FORWARD_RANGE}$|{re.escape(MODULE_RANGE_PREFIX)}|Torch-Compiled Region"
    r"|(?:Distributed|FullySharded)?DataParallel\.forward|FSDP::(?:root_)?(?:pre|post)_forward|"
    + _named("forward(?:[_ ]pass)?|fwd"),
    Tag.BACKWARD: r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$"
    r"|torch\.distributed\.ddp\.reducer::copy_bucket|FSDP::\w*backward"
    r"|FullyShardedDataParallel\.\w*backward|" + _named("backward(?:[_ ]pass)?|bwd"),
    Tag.OPTIMIZER: r"Optimizer\.(?:step|zero_grad)#|" + _named("optimizer(?:[_ .]step)?"),
    Tag.OPTIMIZER_STEP: r"Optimizer\.step#",
    Tag.COMM_CALL: r"_?c10d\w*::|record_param_comms$",
    Tag.COMPILE: r".*\(dynamo_timed\)$|(?:entire_frame|backend|inductor)_compile$|dynamo$",
    Tag.READS_DEVICE: r"aten::_local_scalar_dense$",
    Tag.GLOO: r"gloo:",
    Tag.NCCL_RANGE: r"[nrx]ccl:",
}
_HOST_TAGS = [(int(tag), re.compile(pattern)) for tag, pattern in _HOST_PATTERNS.items()]
ALLOCATES = re.compile(
    r"^(?:cuda|hip|cu)(?:Host|Ext)?(?:Malloc|Free|Alloc|Mem(?:Alloc|Free|Create|Release|Map|Unmap"
    r"|SetAccess))"
)
_SYNCHRONISES = re.compile("Synchronize")
_ACCUMULATES = re.compile("AccumulateGrad")

# A stream with less of the kernels' time than this, such as a prefetcher's, does not set the pace.
_MAIN_STREAM_SHARE = 0.05
_MIN_OVERRUN_NS = 1_000_000
CLOCK_SLACK_NS = 50_000
"""How far the profiler's times for a GPU can be from its times for the host."""


@lru_cache(maxsize=4096)  # Ranks share their names.
def _host_tags(name: str) -> int:
    return sum(tag for tag, pattern in _HOST_TAGS if pattern.match(name))


class Events:
    """A trace with its events classified. Row numbers always refer to the trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.start = trace.start_ns
        self.end: Ints = trace.start_ns + trace.duration_ns
        self.host = self.of_kind(Kind.OPERATOR, Kind.ANNOTATION)
        self.gpu = self.by_start(self.of_kind(Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET))
        kernels = self.gpu[is_any(trace.kind[self.gpu], Kind.KERNEL)]
        self._possible_tags = int(Tag.COMM_KERNEL)
        self._tags = np.zeros(len(trace), dtype=np.uint16)
        host_tags = np.zeros(len(trace.names), dtype=np.uint16)
        for name in self._names_in(self.host):
            host_tags[name] = tags = _host_tags(trace.names[name])
            self._possible_tags |= tags
        self._tags[self.host] = host_tags[trace.name[self.host]]
        self._tags[self.with_name(kernels, COMMUNICATES)] = int(Tag.COMM_KERNEL)
        self._tagged = self.by_start(rows_where(self._tags))
        self._by_tag: dict[Tag, Ints] = {}
        self.compute = kernels[self._tags[kernels] == 0]
        self.overruns = self._cut_overruns(kernels)
        """How many kernels were recorded as longer than their stream allows, and cut short."""
        self.work = self._on_main_streams(self.gpu[self._tags[self.gpu] == 0])
        """All that the GPU's main streams do but communicate."""

    def _cut_overruns(self, kernels: Ints) -> int:
        """Shorten the kernels that outlast the next two on their stream, and return their count.

        A stream runs one kernel at a time, so such a duration is a recording error.
        """
        trace = self.trace
        rows = kernels[trace.track[kernels].argsort(kind="stable")]
        own, following, third = rows[:-2], rows[1:-1], rows[2:]
        overruns = (
            (trace.track[own] == trace.track[third])
            & (self.end[own] > self.end[third] + _MIN_OVERRUN_NS)
            # The branches of a CUDA graph share a launch, and may run side by side.
            & (trace.correlation[own] != trace.correlation[following])
        )
        self.end[own[overruns]] = self.start[following[overruns]]
        return int(np.count_nonzero(overruns))

    def _on_main_streams(self, rows: Ints) -> Ints:
        track = self.trace.track
        time_ns = np.bincount(track[self.compute], self.compute_ns, len(self.trace.tracks))
        main: Ints = rows[(time_ns >= _MAIN_STREAM_SHARE * time_ns.sum())[track[rows]]]
        return main

    def named(self, rows: Ints, pattern: re.Pattern[str]) -> Mask:
        """Return whether the pattern occurs in each row's name."""
        if not len(rows):
            return np.zeros(0, dtype=bool)
        found = np.zeros(len(self.trace.names), dtype=bool)
        for name in self._names_in(rows):
            found[name] = pattern.search(self.trace.names[name]) is not None
        return found[self.trace.name[rows]]

    def with_name(self, rows: Ints, pattern: re.Pattern[str]) -> Ints:
        found: Ints = rows[self.named(rows, pattern)]
        return found

    def _names_in(self, rows: Ints) -> list[int]:
        names: list[int] = rows_where(np.bincount(self.trace.name[rows])).tolist()
        return names

    def of_kind(self, *kinds: Kind) -> Ints:
        return rows_where(is_any(self.trace.kind, *kinds))

    def has(self, rows: Ints, tag: Tag) -> Mask:
        return (self._tags[rows] & int(tag)).astype(bool)

    def tagged(self, tag: Tag) -> Ints:
        """Return the rows that have the tag, in order of start. They must not be changed."""
        if not self._possible_tags & int(tag):
            return NO_ROWS
        if tag not in self._by_tag:
            self._by_tag[tag] = self._tagged[self.has(self._tagged, tag)]
        return self._by_tag[tag]

    def by_start(self, rows: Ints) -> Ints:
        return rows[self.start[rows].argsort(kind="stable")]

    def spans(self, rows: Ints) -> Spans:
        return Spans.union(self.start[rows], self.end[rows]) if len(rows) else NO_SPANS

    def name(self, row: int) -> str:
        return self.trace.names[int(self.trace.name[row])]

    @property
    def compute_ns(self) -> Ints:
        """How long each compute kernel ran."""
        time_ns: Ints = self.end[self.compute] - self.start[self.compute]
        return time_ns

    @property
    def operators(self) -> Ints:
        return self.of_kind(Kind.OPERATOR)

    @cached_property
    def runtime(self) -> Ints:
        return self.of_kind(Kind.RUNTIME)

    @cached_property
    def operator_spans(self) -> Spans:
        return self.spans(self.operators)

    @cached_property
    def gpu_spans(self) -> Spans:
        return self.spans(self.gpu)

    def gpu_gaps(self, least_ns: float) -> Spans:
        """Return the times of at least that length in which none of the rank's work ran."""
        since, until = self.gpu_spans.end[:-1], self.gpu_spans.start[1:]
        is_long = until - since >= least_ns
        return Spans(since[is_long], until[is_long])

    @cached_property
    def compute_spans(self) -> Spans:
        return self.spans(self.compute)

    @cached_property
    def work_spans(self) -> Spans:
        return self.spans(self.work)

    @cached_property
    def work_launched_ns(self) -> Ints:
        return self.launched_ns(self.work)

    @cached_property
    def launching_tracks(self) -> Mask:
        """By track: whether it is the training thread, or another that launches compute kernels."""
        launches = self.launch[self.compute]
        launching: Mask = np.arange(len(self.trace.tracks)) == self.training_track
        launching[self.trace.track[launches[launches != ABSENT]]] = True
        return launching

    @cached_property
    def launching_calls(self) -> Ints:
        """The runtime calls, without those of helper threads, which pin memory or watch NCCL."""
        calls: Ints = self.runtime[self.launching_tracks[self.trace.track[self.runtime]]]
        return calls

    @cached_property
    def allocator_calls(self) -> Ints:
        return self.with_name(self.launching_calls, ALLOCATES)

    @cached_property
    def synchronisations(self) -> Ints:
        return self.by_start(self.with_name(self.launching_calls, _SYNCHRONISES))

    @cached_property
    def gradient_hooks(self) -> Spans:
        """The times in which autograd stores a parameter's gradient, and DDP's hook runs."""
        return self.spans(self.with_name(self.tagged(Tag.BACKWARD), _ACCUMULATES))

    def with_backward(self, forward: Spans) -> Spans:
        """Return those times, with the autograd nodes that the operators in them made."""
        sequence, backward = self.trace.sequence, self.tagged(Tag.BACKWARD)
        made = sequence[self.operators[forward.covers(self.start[self.operators])]]
        nodes = backward[np.isin(sequence[backward], made[made != ABSENT])]
        return forward | self.spans(nodes)

    @cached_property
    def bus_copies(self) -> Ints:
        """The copies between host and GPU."""
        copies = self.gpu[is_any(self.trace.kind[self.gpu], Kind.MEMCPY)]
        return self.with_name(copies, CROSSES_THE_BUS)

    @cached_property
    def training_track(self) -> int | None:
        """The thread that runs the training loop."""
        for rows in (self.tagged(Tag.STEP), self.tagged(Tag.OPTIMIZER)):
            if len(rows):
                return int(np.bincount(self.trace.track[rows]).argmax())
        # On a GPU, backward runs on a thread of its own, which may well have more events.
        outside = ~self.spans(self.tagged(Tag.BACKWARD)).covers(self.start[self.host])
        counts = np.bincount(self.trace.track[self.host], outside)
        return int(counts.argmax()) if len(counts) else None

    def on_training_thread(self, rows: Ints) -> Ints:
        own: Ints = rows[self.trace.track[rows] == self.training_track]
        return own

    @cached_property
    def launch(self) -> Ints:
        """For each row that is GPU work, the runtime call that launched it, or ABSENT."""
        launch = np.full(len(self.trace), ABSENT)
        launch[self.gpu] = look_up(self.runtime, self.trace.correlation, self.gpu)
        return launch

    def shares_a_launch(self, gpu_rows: Ints) -> Mask:
        """Return whether the call that launched each row also launched a compute kernel."""
        computes = np.zeros(len(self.trace) + 1, dtype=bool)
        computes[self.launch[self.compute]] = True
        computes[ABSENT] = False
        return computes[self.launch[gpu_rows]]

    def launched_ns(self, gpu_rows: Ints) -> Ints:
        """Return when each row was launched, or when it started if its launch is not on record."""
        launch, start = self.launch[gpu_rows], self.start[gpu_rows]
        return np.where(launch != ABSENT, np.minimum(self.start[launch], start), start)


def look_up(candidates: Ints, key: Ints, rows: Ints) -> Ints:
    """Return for each row the candidate with the same key, or ABSENT."""
    candidates = candidates[key[candidates] != ABSENT]
    if not len(candidates):
        return np.full(len(rows), ABSENT)
    candidates = candidates[key[candidates].argsort(kind="stable")]
    wanted = key[rows]
    found = candidates.take(key[candidates].searchsorted(wanted), mode="clip")
    return np.where(key[found] == wanted, found, ABSENT)
