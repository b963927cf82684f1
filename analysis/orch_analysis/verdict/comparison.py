"""Each rank's own time by step and phase. Waiting is a phase apart, so victims look healthy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from orch_analysis.across.job import Job
from orch_analysis.rank.digest import Phase, RankDigest
from orch_analysis.spans import Floats, Ints, Mask

PASSES = (Phase.FORWARD, Phase.BACKWARD)
WORK = (Phase.DATA_LOADING, *PASSES, Phase.OPTIMIZER, Phase.PYTHON, Phase.GC)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Arrays are in milliseconds, by rank (in the order of `digests`), then step, then phase."""

    job: Job
    digests: list[RankDigest]
    steps: list[int]
    rows: Ints
    """Where each step is in each rank's `Steps`."""
    step_ms: float
    time: Floats
    net: Floats
    """`time` less an estimate of the part spent waiting for a core."""
    device: Floats
    """The part of `time` in which the GPU worked."""
    in_operators: Floats
    cpu: Floats
    core_wait: Floats
    """These three have no phase. The last two are NaN without an agent."""

    @classmethod
    def of(cls, job: Job) -> Self | None:
        steps = job.alignment.common
        digests, rows, times, devices, operators = [], [], [], [], []
        for rank, digest in job.digests.items():
            own = digest.steps
            if not steps or own is None or own.phase_ns is None or own.operator_ns is None:
                continue
            if (found := job.alignment.rows(rank, steps)) is not None:
                digests.append(digest)
                rows.append(found)
                times.append(own.phase_ns[found])
                devices.append(0 * times[-1] if own.device_ns is None else own.device_ns[found])
                operators.append(own.operator_ns[found])
        if not digests:
            return None
        time, device = np.array(times) / 1e6, np.array(devices) / 1e6
        cpu, core_wait = np.array(list(map(_scheduling, digests, rows))).transpose(2, 0, 1)
        return cls(
            job=job,
            digests=digests,
            steps=steps,
            rows=np.array(rows),
            step_ms=float(np.median(time.sum(axis=2).mean(axis=1))),
            time=time,
            net=time
            - _core_wait_by_phase(time - device, cpu, core_wait, on_gpu=bool(device.any())),
            device=device,
            in_operators=np.array(operators) / 1e6,
            cpu=cpu,
            core_wait=core_wait,
        )

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.any())

    @property
    def is_blind_to_cores(self) -> bool:
        """Whether the work ran on cores, with no record of the waits for them."""
        return not self.on_gpu and bool(np.isnan(self.core_wait).any())

    @property
    def history_ms(self) -> Floats:
        """The job's step time in successive stretches before the capture."""
        histories = [digest.history_ms for digest in self.digests if digest.history_ms] or [[]]
        count = min(map(len, histories))
        return np.asarray(np.median([own[len(own) - count :] for own in histories], axis=0))

    @property
    def everyone(self) -> list[int]:
        return list(range(len(self.digests)))

    def ranks(self, positions: Sequence[int]) -> list[int]:
        return [self.digests[position].rank for position in positions]

    def own_steps(self, position: int, columns: Ints) -> list[int]:
        """These steps as the rank itself numbers them."""
        steps = self.digests[position].steps
        return [steps.numbers[row] for row in self.rows[position, columns]] if steps else []

    def may_be_victims(self, slow: Mask, cost_ms: float) -> bool:
        """Ranks that stand still for longer than this may be waiting for ranks unseen."""
        blocked_ms = self.time[:, :, Phase.COMMUNICATION][slow].mean()
        return not self.job.is_whole and bool(blocked_ms >= cost_ms)

    def without(self, excess: Floats) -> Self:
        """What is left to explain once one rule has accounted for `excess`."""
        time = np.maximum(self.time - excess, 0)
        return replace(
            self, time=time, net=np.minimum(self.net, time), device=np.minimum(self.device, time)
        )


def total(table: Floats, phases: Sequence[Phase]) -> Floats:
    summed: Floats = table[:, :, list(phases)].sum(axis=2)
    return summed


def share_out(amount: Floats, weights: Floats) -> Floats:
    """Splits an amount by rank and step among phases, giving none more than its weight."""
    whole = weights.sum(axis=2)
    portion = np.divide(amount, whole, out=np.zeros_like(whole), where=whole > 0).clip(0, 1)
    shares: Floats = weights * portion[:, :, None]
    return shares


def only(table: Floats, phases: Sequence[Phase]) -> Floats:
    return table * np.isin(np.arange(len(Phase)), phases)


def _scheduling(digest: RankDigest, rows: Ints) -> list[tuple[float, float]]:
    """The training thread's CPU time and run-queue wait in each of these steps."""
    by_step = {}
    for a, b in pairwise(digest.agent.boundaries if digest.agent else []):
        first, last = (np.array([x.cpu_ns, x.runqueue_wait_ns], dtype=float) for x in (a, b))
        by_step[a.step] = tuple((last - first) / 1e6)
    numbers = digest.steps.numbers if digest.steps else []
    return [by_step.get(numbers[row], (np.nan, np.nan)) for row in rows]


def _core_wait_by_phase(host: Floats, cpu: Floats, core_wait: Floats, *, on_gpu: bool) -> Floats:
    """The kernel counts run-queue wait by step. It goes first to phases that overran their best.

    On a GPU, only the share of it that fell while the device was idle can have cost anything.
    """
    work = only(host, WORK)
    if on_gpu:
        return share_out(
            np.nan_to_num(core_wait / (cpu + core_wait + 1e-9)) * work.sum(axis=2), work
        )
    amount = np.nan_to_num(np.minimum(core_wait, work.sum(axis=2) - cpu))
    overruns = share_out(amount, work - work.min(axis=1, keepdims=True))
    return overruns + share_out(amount - overruns.sum(axis=2), work - overruns)
