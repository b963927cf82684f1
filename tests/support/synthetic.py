"""Simulates a data-parallel GPU job of any size, and writes it the way Kineto would.

    job = SyntheticJob(ranks=8, host_ms={"data": slow(1, {3: 40})})
    job.write(folder); job.digests(); job.summary(); job.step_ms

The host runs ahead of the device unless `synchronise` is set. Nothing here was measured on a GPU.
"""

import json
import random
from dataclasses import dataclass, field
from functools import cached_property

from orch_analysis.merge import merge
from orch_analysis.reduce.rank import reduce_trace
from tests.support import kineto
from tests.support.kineto import START_US, event

HOST_MS = {"python": 0.2, "data": 0.5, "forward": 2, "backward": 3, "optimizer": 0.5}
DEVICE_MS = {"forward": 12, "backward": 24, "optimizer": 4}
LAYERS = 4
BUCKET_ELEMENTS = 1 << 20
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
PAUSES = {
    "compilation": ("_compile.compile_inner (dynamo_timed)", "cpu_op"),
    "allocator": ("cudaMalloc", "cuda_runtime"),
    "memory_copy": ("cudaMemcpyAsync", "cuda_runtime"),
}


def slow(usual_ms, by_rank, every=1):
    """A time that is `by_rank[rank]` on those ranks, in one step of `every`."""
    return lambda rank, step: by_rank.get(rank, usual_ms) if step % every == 0 else usual_ms


@dataclass
class _Rank:
    rank: int
    events: list = field(default_factory=list)
    host: float = 0
    compute: float = 0
    comm: float = 0
    launches: int = 0

    def launch(self, name, at, start, dur, stream, **args):
        self.launches += 1
        self.events += kineto.launch(name, at, start, dur, self.launches, stream, **args)[:2]

    def pause(self, cause, ms):
        self.launches += 1
        name, category = PAUSES[cause]
        self.events.append(event(name, self.host, 1e3 * ms, category, correlation=self.launches))
        if cause == "memory_copy":
            copy = "Memcpy HtoD (Pageable -> Device)", self.host + 5, 1e3 * ms - 10, "gpu_memcpy"
            self.events.append(event(*copy, 0, 7, correlation=self.launches))
        self.host += 1e3 * ms


@dataclass
class SyntheticJob:
    ranks: int = 4
    steps: int = 8
    host_ms: dict = field(default_factory=dict)
    device_ms: dict = field(default_factory=dict)
    """By phase: a number, or a function of rank and step."""
    transfer_ms: float = 1
    """Of each all-reduce. One follows each layer's backward, and overlaps the next layer's."""
    tensor_parallel: int = 1
    """Neighbouring ranks in groups of this size also meet after each layer's forward."""
    synchronise: bool = False
    meeting: str | None = "ncclDevKernel_AllReduce_Sum_f32"
    """The kernel in which ranks meet. With None, a stream waits for a signal and shows nothing."""
    pause: tuple | None = None
    """A cause of `PAUSES`, and the ms for which it holds up the start of each step."""
    ranks_per_node: int = 8
    skew_us: dict = field(default_factory=dict)
    """By rank."""
    noise: float = 0.02
    seed: int = 0

    def document(self, rank):
        shift = START_US + self.skew_us.get(rank, 0)
        events = [e | {"ts": round(e["ts"] + shift, 3)} for e in self._simulated[rank].events]
        host = f"node-{rank // self.ranks_per_node}"
        return kineto.document(events, rank, self.ranks, indent=None, host_name=host)

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(self.ranks):
            (folder / f"rank-{rank}.pt.trace.json").write_bytes(self.document(rank))
        return folder

    def digests(self):
        return [reduce_trace(kineto.read(self.document(r)), r) for r in range(self.ranks)]

    def summary(self):
        return merge(self.digests())

    @property
    def step_ms(self):
        """The simulation's own answer, which no analysis had a part in."""
        return max(max(r.compute, r.host) for r in self._simulated) / self.steps / 1e3

    @cached_property
    def _simulated(self):
        self._random = random.Random(self.seed)
        ranks = [_Rank(rank) for rank in range(self.ranks)]
        for step in range(self.steps):
            self._step(ranks, step)
        return ranks

    def _us(self, table, defaults, phase, rank, step):
        ms = table.get(phase, defaults[phase])
        ms = ms(rank.rank, step) if callable(ms) else ms
        return round(1e3 * ms * self._random.gauss(1, self.noise))

    def _step(self, ranks, step):
        width = self.tensor_parallel
        starts = [rank.host for rank in ranks]
        for rank in ranks:
            rank.host += self._us(self.host_ms, HOST_MS, "python", rank, step)
            if self.pause:
                rank.pause(*self.pause)
            dur = self._us(self.host_ms, HOST_MS, "data", rank, step)
            rank.events.append(event(LOADER, rank.host, dur, "user_annotation"))
            rank.host += dur
        for layer in range(LAYERS):
            for rank in ranks:
                self._operator(rank, "forward", "aten::mm", step, step * LAYERS + layer)
            for first in range(0, self.ranks, width) if width > 1 else ():
                self._all_reduce(ranks[first : first + width], f"tp{first}", blocking=True)
        for layer in reversed(range(LAYERS)):
            name = "autograd::engine::evaluate_function: MmBackward0"
            for rank in ranks:
                self._operator(rank, "backward", name, step, step * LAYERS + layer)
            for first in range(width) if self.ranks > width else ():
                self._all_reduce(ranks[first::width], f"dp{first}", blocking=layer == 0)
        for rank, start in zip(ranks, starts, strict=True):
            self._operator(rank, "optimizer", "Optimizer.step#SGD.step", step)
            if self.synchronise and rank.compute > rank.host:
                dur = rank.compute - rank.host
                rank.events.append(event("cudaStreamSynchronize", rank.host, dur, "cuda_runtime"))
                rank.host = rank.compute
            name = f"ProfilerStep#{step + 10}"
            rank.events.append(event(name, start, rank.host - start, "user_annotation"))

    def _operator(self, rank, phase, name, step, sequence=None):
        parts, args = (1, {}) if sequence is None else (LAYERS, {"Sequence_number": sequence})
        host_us = self._us(self.host_ms, HOST_MS, phase, rank, step) // parts
        device_us = self._us(self.device_ms, DEVICE_MS, phase, rank, step) // parts
        category = "user_annotation" if sequence is None else "cpu_op"
        rank.events.append(event(name, rank.host, host_us, category, **args))
        rank.host += host_us
        start = max(rank.host, rank.compute)
        rank.launch(f"{phase}_kernel", rank.host - 10, start, device_us, 7)
        rank.compute = start + device_us

    def _all_reduce(self, members, group, *, blocking):
        starts = [max(rank.host + 10, rank.compute, rank.comm) for rank in members]
        end = max(starts) + 1e3 * self.transfer_ms
        args = {
            "Collective_name": "allreduce",
            "Process_Group_Name": group,
            "In_msg_nelems": BUCKET_ELEMENTS,
            "dtype": "Float",
        }
        if "nccl" not in (self.meeting or ""):
            args = {}
        elif len(members) <= 16:
            args["Process_Group_Ranks"] = json.dumps([rank.rank for rank in members])
        for rank, start in zip(members, starts, strict=True):
            if self.meeting:
                rank.launch(self.meeting, rank.host, start, end - start, 20, **args)
            rank.host += 10
            rank.comm = end
            if blocking:
                rank.compute = end
