"""Observe: each rank's each step, divided into parts that add up to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from orch_analysis.align.ranks import AlignedRanks
from orch_analysis.ledger import limits
from orch_analysis.reduce.digest import DEVICE_PARTS, DEVICE_WORK, KERNELS, Part, RankDigest, Steps
from orch_analysis.schema.metrics import GpuSummary
from orch_analysis.schema.records import AgentRecord
from orch_analysis.spans import Floats, Ints, Mask

Parts = Sequence[Part]
_Totals = tuple[int | None, int | None]

PASSES = (Part.FORWARD, Part.BACKWARD)
HOST_PHASES = (Part.DATA_LOADING, *PASSES, Part.OPTIMIZER, Part.PYTHON)
HOST_PARTS = (*HOST_PHASES, Part.GC, Part.COMPILATION, Part.ALLOCATOR)
WORK = (*HOST_PARTS, *DEVICE_WORK)


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """Arrays are in milliseconds, by rank (in the order of `digests`), then step, then `Part`."""

    job: AlignedRanks
    digests: list[RankDigest]
    steps: list[int]
    rows: Ints
    """Where each step is in each rank's `Steps`."""
    step_ms: float
    time: Floats
    """Adds up to the step. On a GPU, the host's parts hold only time that left the GPU idle."""
    own: Floats
    """Each part's whole time on its own lane, hidden or not."""
    core: Floats
    """The part of `time` that is estimated to have been spent waiting for a core."""
    cpu: Floats
    core_wait: Floats
    """The training thread's, by rank and step. NaN without an agent."""
    sampling_error_ms: float = 0.0
    """Above zero if the times are estimates from stack samples, and not from a trace."""

    @classmethod
    def of(cls, job: AlignedRanks) -> Self | None:
        """Return None unless some rank has a trace of the steps that the ranks share."""
        steps = job.alignment.common
        digests, rows, times, hosts, scheduled = [], [], [], [], []
        for rank, digest in job.digests.items():
            table = digest.steps
            if not steps or table is None or table.part_ns is None or digest.lacks_kernels:
                continue
            if (found := job.alignment.rows(rank, steps)) is not None:
                digests.append(digest)
                rows.append(found)
                times.append(table.part_ns[found])
                hosts.append(times[-1] if table.host_ns is None else table.host_ns[found])
                numbers = [table.numbers[row] for row in found.tolist()]
                scheduled.append(_scheduling(job.outlines[rank].window, numbers))
        if not digests:
            return None
        time = np.array(times) / 1e6
        own = np.where(np.isin(list(Part), DEVICE_PARTS), time, np.array(hosts) / 1e6)
        before, after = np.array(scheduled, dtype=float).transpose(2, 3, 0, 1)
        cpu, core_wait = (after - before) / 1e6
        return cls(
            job=job,
            digests=digests,
            steps=steps,
            rows=np.array(rows),
            step_ms=float(np.median(time.sum(axis=2).mean(axis=1))),
            time=time,
            own=own,
            core=_core_wait_by_part(time, cpu, core_wait),
            cpu=cpu,
            core_wait=core_wait,
        )

    @cached_property
    def on_gpu(self) -> bool:
        return any(digest.has("device") for digest in self.digests)

    @cached_property
    def ranks(self) -> Ints:
        return np.array([digest.rank for digest in self.digests])

    @cached_property
    def roles(self) -> Ints:
        """Each rank's pipeline stage. All are alike where there is no pipeline."""
        return np.array([self.job.stages.get(digest.rank, 0) for digest in self.digests])

    @property
    def has_steps(self) -> bool:
        """False where a whole trace, or a whole window of samples, counts as one step."""
        return all(digest.steps and digest.steps.source != "whole" for digest in self.digests)

    @cached_property
    def sees_transfers(self) -> bool:
        """False with a rank unseen or an operation unmatched: a transfer may then be a wait."""
        return not self.sampling_error_ms and self.job.is_whole and self.job.is_matched()

    @property
    def useful(self) -> Parts:
        """The parts that are the model's own work."""
        return KERNELS if self.on_gpu else (*PASSES, Part.OPTIMIZER)

    @cached_property
    def net(self) -> Floats:
        return self.time - self.core

    @cached_property
    def computing(self) -> Floats:
        """By rank: the share of the host's own time that it spends on a core, and not asleep."""
        work_ms = total(self.own - self.core, HOST_PARTS).mean(axis=1)
        return np.asarray(np.nan_to_num(ratio(self.cpu.mean(axis=1), work_ms), nan=1).clip(0, 1))

    @cached_property
    def loader_ms(self) -> Floats:
        """By rank: how long its loader's workers need for one step's batches, or 0."""
        outlines = (self.job.outlines[digest.rank] for digest in self.digests)
        return np.array([outline.loader_busy_share * self.step_ms for outline in outlines])

    @property
    def has_saturated_loader(self) -> Mask:
        """By rank: whether its loader's workers are so busy that they set the pace."""
        return self.loader_ms >= limits.SATURATED * self.step_ms

    @cached_property
    def gpus(self) -> list[GpuSummary | None]:
        """By rank: NVML's readings of its GPU."""
        nodes = self.job.nodes.values()
        by_rank = {rank: gpu for node in nodes for gpu in node.gpus for rank in gpu.ranks}
        return [by_rank.get(digest.rank) for digest in self.digests]

    @cached_property
    def calls(self) -> Floats:
        """How many events the profiler recorded on the host."""
        return self._table(lambda steps: steps.calls, len(Part))

    @property
    def operator_ms(self) -> Floats:
        """By rank and step: the time outside every phase that was spent in torch's operators."""
        return self._table(lambda steps: steps.operator_ns) / 1e6

    def pattern(self, name: str) -> tuple[Floats, Floats] | None:
        """Return what is left of one of `reduce.patterns` in `time` and in `own`, if it occurs."""
        if not any(d.steps and name in d.steps.patterns_ns for d in self.digests):
            return None
        found = self._table(lambda steps: steps.patterns_ns.get(name), 2, len(Part)) / 1e6
        return np.minimum(found[:, :, 0], self.time), np.minimum(found[:, :, 1], self.own)

    def hinted_ms(self, hint: str) -> Floats:
        """Return, by rank and step, the time that the sampled stacks with that hint stand for."""
        outlines = (self.job.outlines[digest.rank] for digest in self.digests)
        shares = [o.hints_ns.get(hint, 0) / (sum(o.activities_ns.values()) or 1) for o in outlines]
        return np.outer(shares, np.full(len(self.steps), self.step_ms))

    def _table(self, read: Callable[[Steps], Ints | None], *shape: int) -> Floats:
        table = np.zeros((*self.rows.shape, *shape))
        for position, digest in enumerate(self.digests):
            if digest.steps and (column := read(digest.steps)) is not None:
                table[position] = column[self.rows[position]]
        return table

    def own_steps(self, position: int, columns: Ints) -> list[int] | None:
        """These steps as the rank itself numbers them."""
        steps = self.digests[position].steps
        return [steps.numbers[row] for row in self.rows[position, columns]] if steps else None

    def without(self, excess: Floats, removed: Floats, *, was_core_wait: bool = False) -> Self:
        """What is left to explain once `excess` is taken off `time`, and `removed` off `own`."""
        time = np.maximum(self.time - excess, 0)
        core = self.core - excess if was_core_wait else self.core * ratio(time, self.time)
        left = replace(self, time=time, own=np.maximum(self.own - removed, 0), core=core.clip(0))
        # These describe the recording, which no fix changes.
        left.__dict__.update(computing=self.computing, loader_ms=self.loader_ms, calls=self.calls)
        return left


def total(table: Floats, parts: Parts) -> Floats:
    summed: Floats = table[..., list(parts)].sum(axis=-1)
    return summed


def only(table: Floats, parts: Parts) -> Floats:
    return np.where(np.isin(list(Part), parts), table, 0)


def ratio(part: Floats, whole: Floats, otherwise: float = 0) -> Floats:
    shares: Floats = np.divide(part, whole, out=np.full_like(part, otherwise), where=whole > 0)
    return shares


def share_out(amount: Floats, weights: Floats) -> Floats:
    """Split an amount by rank and step among parts, giving none more than its weight."""
    shares: Floats = weights * ratio(amount, weights.sum(axis=2)).clip(0, 1)[:, :, None]
    return shares


def _scheduling(agent: AgentRecord | None, steps: list[int]) -> list[tuple[_Totals, _Totals]]:
    """The training thread's CPU time and run-queue wait so far, before and after each step."""
    by_step = {
        a.step: ((a.cpu_ns, a.runqueue_wait_ns), (b.cpu_ns, b.runqueue_wait_ns))
        for a, b in pairwise(agent.boundaries if agent else [])
    }
    return [by_step.get(step, ((None, None), (None, None))) for step in steps]


def _core_wait_by_part(time: Floats, cpu: Floats, core_wait: Floats) -> Floats:
    """The kernel counts run-queue wait by step. It goes first to parts that overran their best.

    On a GPU, only the share of it that fell while the device was idle can have cost anything.
    """
    work = only(time, HOST_PARTS)
    if total(time, DEVICE_PARTS).any():
        # The thread may have slept through much of that time, and waits for no core while it does.
        idle = work.sum(axis=2)
        share = ratio(core_wait, np.maximum(cpu + core_wait, idle))
        return share_out(idle * np.nan_to_num(share), work)
    amount = np.nan_to_num(np.minimum(core_wait, work.sum(axis=2) - cpu))
    overruns = share_out(amount, work - work.min(axis=1, keepdims=True))
    return overruns + share_out(amount - overruns.sum(axis=2), work - overruns)
