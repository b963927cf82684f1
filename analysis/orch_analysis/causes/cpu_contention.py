"""Another process has the training thread's core, or another thread its interpreter lock."""

from collections.abc import Iterator

import numpy as np

from orch_analysis.causes.base import Cause, everywhere, most_gpus_idle, no_lines
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import HOST_PHASES, PASSES, Ledger, only, share_out, total
from orch_analysis.reduce.digest import Part, RankDigest
from orch_analysis.schema.records import BusyThread
from orch_analysis.spans import Floats
from orch_analysis.wording import ms, name_process

# Other threads of a process that use this many more cores than its peers' are in its way.
_BUSY_THREADS_CORES = 0.4
_LIMITS = ("CPU affinity", "CPU quota", "torch threads")


def _other_threads_cores(ledger: Ledger) -> Floats:
    process_pct = [d.process.cpu_pct if d.process else None for d in ledger.digests]
    cores: Floats = (
        np.array(process_pct, dtype=float) / 100 - ledger.cpu.mean(axis=1) / ledger.step_ms
    )
    return cores


def _has_busy_threads(ledger: Ledger, cells: Cells) -> bool:
    """Return whether other threads of the process hold up the training thread.

    If that thread itself computes more, they are only a pool that helps it.
    """
    if cells.baseline != "peers" or cells.culprits.all() or cells.main_part not in HOST_PHASES[1:]:
        return False
    cores, culprits = _other_threads_cores(ledger), cells.culprits
    extra_cpu_ms = ledger.cpu[culprits].mean() - ledger.cpu[~culprits].mean()
    is_busy = cores[culprits].min() - np.median(cores[~culprits]) >= _BUSY_THREADS_CORES
    return bool(is_busy and extra_cpu_ms < cells.by_part.sum() / 3)


def _busiest_thread(ledger: Ledger, digest: RankDigest) -> BusyThread:
    window = ledger.job.outlines[digest.rank].window
    threads = window.threads if window else []
    return max(threads, key=lambda thread: thread.cpu_cores, default=BusyThread("", 0, 0))


def _lock_waits(ledger: Ledger) -> Cells | None:
    """Find a host that sleeps while it should launch work, beside a Python thread that is busy."""
    cores = np.array([_busiest_thread(ledger, digest).cpu_cores for digest in ledger.digests])
    if not most_gpus_idle(ledger) or cores.max() < _BUSY_THREADS_CORES:
        return None
    parts = (*PASSES, Part.OPTIMIZER)
    awake_ms = ledger.cpu + ledger.core_wait - ledger.own[:, :, Part.DEVICE_WAIT]
    most_ms = (cores * (cores >= _BUSY_THREADS_CORES) * ledger.step_ms)[:, None]
    asleep_ms = np.nan_to_num(total(ledger.own, parts) - awake_ms.clip(min=0)).clip(0, most_ms)
    removed = share_out(asleep_ms, only(ledger.own, parts))
    cells = everywhere(ledger, parts, np.minimum(removed, ledger.time), removed)
    cells.struck &= most_ms > 0
    cells.is_proven = False
    return cells


def _cores(ledger: Ledger, cells: Cells) -> Iterator[str]:
    culprits = cells.culprits
    first = ledger.digests[int(culprits.argmax())]
    if "no_rivals" not in cells.fix.remedies:
        if not culprits.all():
            own, usual = (np.median(_other_threads_cores(ledger)[s]) for s in (culprits, ~culprits))
            yield f"Its other threads use {own:.1f} cores, against {usual:.1f} on the other ranks."
        if (thread := _busiest_thread(ledger, first)).cpu_cores >= _BUSY_THREADS_CORES:
            yield f"The Python thread {thread.name} uses {thread.cpu_cores:.1f} cores."
        yield "Python threads share one interpreter lock."
        return
    waits = ledger.core_wait
    others = "" if culprits.all() else f", against {ms(waits[~culprits].mean())} on the others"
    yield f"The training thread waits {ms(waits[culprits].mean())} a step for a core{others}."
    if known := [f"{name} {first.setup[name]}" for name in _LIMITS if name in first.setup]:
        yield f"Rank {first.rank} has {', '.join(known)}."
    nodes = {ledger.digests[position].node for position in np.flatnonzero(culprits)}
    for rival in ledger.job.rivals(nodes)[:3]:
        yield f"{name_process(rival.name, rival.pid)} uses {rival.cpu_cores:.1f} cores on the node."


CPU_CONTENTION = Cause(
    name="cpu_contention",
    activity="the work",
    advice="Stop or move the competing process or thread, or give the ranks cores of their own. "
    "Check CPU affinity and the container's CPU limit too.",
    title="Something else holds up the training thread on {who}.",
    finders=[_lock_waits],
    signs=[_has_busy_threads],
    evidence=_cores,
    lines=no_lines,
)
