"""A GPU takes longer than its like over equal work, throttled or not."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from orch_analysis.causes.base import (
    Cause,
    growth_of,
    in_kernels,
)
from orch_analysis.hang.hardware import listed
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import (
    Ledger,
    total,
)
from orch_analysis.reduce.digest import KERNELS, Part
from orch_analysis.schema.metrics import GpuSummary
from orch_analysis.spans import Floats

MIN_THROTTLED_PCT = 20
# Busy GPUs commonly all report this one, so on its own it is no fault.
USUAL_REASON = "sw_power_cap"
# Where a GPU was never seen at its full clock: NVML's hardware slowdown at least halves it.
_HALVING_REASONS = frozenset({"hw_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown"})


def _throttle_reasons(gpu: GpuSummary | None) -> dict[str, float]:
    held = (gpu.throttled_pct or {}) if gpu else {}
    return {reason: pct for reason, pct in held.items() if pct >= MIN_THROTTLED_PCT}


def _clock_mhz(gpu: GpuSummary | None) -> tuple[float, float]:
    """Return the mean and the highest SM clock in the window, or NaN."""
    clock = gpu.metrics.get("sm_clock_mhz") if gpu else None
    return (clock.mean, clock.max) if clock and clock.mean else (np.nan, np.nan)


def _lost_to_throttling(ledger: Ledger) -> Floats:
    """Return, by rank, the share of kernel time that throttling adds, if it hits every rank."""
    found = ledger.gpus
    reasons = list(map(_throttle_reasons, found))
    if not all(own.keys() - {USUAL_REASON} for own in reasons):
        return np.zeros(len(found))
    mean, highest = np.array(list(map(_clock_mhz, found))).T
    seen = np.nan_to_num(1 - mean / np.nan_to_num(highest).max(initial=1))
    halved = [max(own.get(reason, 0) for reason in _HALVING_REASONS) / 200 for own in reasons]
    return np.asarray(np.maximum(seen, halved))


def _throttling(ledger: Ledger) -> Cells | None:
    lost_ms = total(ledger.time, KERNELS) * _lost_to_throttling(ledger)[:, None]
    return in_kernels(ledger, lost_ms)


def _is_throttled(ledger: Ledger, cells: Cells) -> bool:
    """Return whether every slow GPU has a reason that most of the others lack."""
    if cells.baseline != "peers" or not cells.is_on_device:
        return False
    reasons = [_throttle_reasons(gpu) for gpu in ledger.gpus]
    peers = np.flatnonzero(~cells.culprits)
    common = Counter(reason for position in peers for reason in reasons[position])
    return all(
        any(common[reason] <= len(peers) / 2 for reason in reasons[position])
        for position in np.flatnonzero(cells.culprits)
    )


def _is_slow_gpu(ledger: Ledger, cells: Cells) -> bool:
    """Return whether equal kernels or the optimizer take longer, or the SM clock is lower."""
    if cells.baseline != "peers" or not cells.is_on_device:
        return False
    growth = growth_of(ledger, cells, KERNELS)
    kernels_ms = ledger.time[cells.struck].mean(axis=0)
    large = [part for part in KERNELS if kernels_ms[part] > total(kernels_ms, KERNELS) / 5]
    if any(growth_of(ledger, cells, [part]) < growth / 3 for part in large):
        return False
    clocks = np.array([_clock_mhz(gpu)[0] for gpu in ledger.gpus])
    if np.median(clocks[~cells.culprits]) / clocks[cells.culprits].max() - 1 > growth / 2:
        return True
    if (same := _runs_same_kernels(ledger, cells)) is not None:
        return same
    return growth_of(ledger, cells, [Part.OPTIMIZER_KERNELS]) > growth / 2


def _runs_same_kernels(ledger: Ledger, cells: Cells) -> bool | None:
    """Return whether the culprits run as many thread blocks as their peers. None if unknown."""
    blocks = np.array([d.blocks / len(d.steps.numbers) if d.steps else 0 for d in ledger.digests])
    peers = ~cells.culprits & np.isin(ledger.roles, ledger.roles[cells.culprits])
    if not (peers.any() and blocks.all()):
        return None
    more = blocks[cells.culprits].mean() / np.median(blocks[peers]) - 1
    return bool(more < growth_of(ledger, cells, KERNELS) / 4)


def _readings(ledger: Ledger, cells: Cells) -> Iterator[str]:
    found, first = ledger.gpus, int(cells.culprits.argmax())
    if cells.cause == "gpu_throttle":
        reasons = _throttle_reasons(found[first]).items()
        held = ", ".join(f"{reason} for {pct:.0f}%" for reason, pct in reasons)
        yield f"NVML reports {held} of the window on rank {ledger.ranks[first]}."
    node = ledger.job.nodes.get(ledger.digests[first].node or "")
    if node and node.hardware:
        yield f"Node {node.node} had these errors meanwhile, so drain it: {listed(node.hardware)}."
    mean, highest = np.array(list(map(_clock_mhz, found))).T
    if cells.baseline == "ideal":
        yield (
            "The cost is an estimate. Kernels are taken to speed up with the SM clock, to the "
            "highest seen in the window, and a hardware slowdown is taken to halve that clock."
        )
    elif _runs_same_kernels(ledger, cells):
        yield "Its kernels run as many thread blocks as the others', so it has no more to do."
    if not np.isnan(mean).any():
        usual = highest.max() if cells.culprits.all() else np.median(mean[~cells.culprits])
        whose = "at its highest" if cells.culprits.all() else "on the others"
        yield f"The SM clock averages {mean[first]:,.0f} MHz, against {usual:,.0f} MHz {whose}."


GPU_THROTTLE = Cause(
    name="gpu_throttle",
    activity="the GPU's work",
    advice="Check cooling and power with `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER`, "
    "and move the job off the node if it persists.",
    title="The GPU is throttled on {who}.",
    finders=[_throttling],
    signs=[_is_throttled],
    evidence=_readings,
)


SLOW_GPU = Cause(
    name="slow_gpu",
    activity="the GPU's work",
    advice="Check that GPU's clocks, temperature and errors with `nvidia-smi -q`, and whether "
    "another process uses it. Move the job off it to confirm.",
    title="The GPU is slow on {who}, and the job waits for it.",
    signs=[_is_slow_gpu],
    evidence=_readings,
)
