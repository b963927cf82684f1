"""Causes in which the host's own time is lost, with or without a GPU."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from orch_analysis.reduce.digest import Part, RankDigest
from orch_analysis.spans import Floats
from orch_analysis.stacks.code import EVALUATES, SAVES
from orch_analysis.stacks.functions import weights_of
from orch_analysis.verdict import limits
from orch_analysis.verdict.causes.base import (
    BACKWARD_PARTS,
    FORWARD_PARTS,
    Cause,
    all_of,
    everywhere,
)
from orch_analysis.verdict.ledger import HOST_PHASES, Ledger, only, ratio, share_out, total
from orch_analysis.verdict.loss import (
    Loss,
    is_intermittent,
    main_part,
    struck_steps,
)
from orch_analysis.verdict.significance import MIN_SAMPLES, capped
from orch_analysis.wording import ms

# Other threads of a process that use this many more cores than its peers' are in its way.
_BUSY_THREADS_CORES = 0.4

FORWARD = Cause(
    name="forward",
    activity="the forward pass",
    advice="Look for what only the slow ranks or steps run in the model: a branch on the rank or "
    "on the data, a hook, or logging.",
)


BACKWARD = Cause(
    name="backward",
    activity="the backward pass",
    advice="Look for what only the slow ranks or steps run in backward: a gradient hook, a custom "
    "autograd function, or recomputation.",
)


OPTIMIZER = Cause(
    name="optimizer",
    activity="the optimizer step",
    advice="Check that the slow ranks hold no more optimizer state than the others, and run the "
    "same implementation (fused or foreach) with no extra hook.",
)


COMPILATION = Cause(
    name="compilation",
    activity="compilation",
    advice="Run with `TORCH_LOGS=recompiles` to see which guard fails. Then pad inputs to fixed "
    "shapes or mark them dynamic, and pass numbers that change as tensors.",
    finders=[all_of(Part.COMPILATION)],
)


def _rare_collections(ledger: Ledger) -> Loss | None:
    """Find full collections that recur in a rank's history. A healthy job has the odd one too."""
    longest_ms = total(ledger.time, [Part.GC]).max(axis=1)
    recurs = np.array(list(map(_collects_often, ledger.digests, longest_ms)))
    if not recurs.any():
        return None
    excess, removed = (
        only(t, [Part.GC]) * recurs[:, None, None] for t in (ledger.time, ledger.own)
    )
    loss = everywhere(ledger, [Part.GC], excess, removed)
    loss.struck &= recurs[:, None]
    loss.floor = limits.FLOOR
    return loss


def _collects_often(digest: RankDigest, longest_ms: float) -> bool:
    agent = digest.agent if longest_ms >= limits.HOST_JITTER_MS else None
    if agent is None or len(agent.boundaries) < 2:
        return False
    seen_ms = (agent.boundaries[-1].time_ns - agent.boundaries[0].time_ns) / 1e6
    pauses_ms = sorted(pause.duration_ns / 1e6 for pause in agent.gc_pauses)
    alike_ms = [pause_ms for pause_ms in pauses_ms if pause_ms >= longest_ms / 3]
    return len(alike_ms) >= MIN_SAMPLES and sum(alike_ms[:-1]) >= limits.FLOOR * seen_ms


GC = Cause(
    name="gc",
    activity="garbage collection",
    advice="Call `gc.freeze()` after start-up and make fewer short-lived objects, or call "
    "`gc.disable()` and collect on all ranks in the same step, every few hundred steps.",
    finders=[all_of(Part.GC), _rare_collections],
    is_measurable=lambda ledger: all(digest.has("agent") for digest in ledger.digests),
)


def _loading(ledger: Ledger) -> Loss | None:
    """Find time lost to loaders. Busy workers set the pace even if tracing hides the wait."""
    excess = only(ledger.time, [Part.DATA_LOADING])
    stalls_ms = capped(total(ledger.net, [Part.DATA_LOADING])).mean(axis=1)
    least_ms = 0 if ledger.on_gpu else limits.HOST_LOADING_MS
    least_ms = max(least_ms, limits.FLOOR * ledger.step_ms, 4 * ledger.sampling_error_ms)
    busy = ledger.loader_ms / ledger.step_ms
    if stalls_ms.max() < least_ms and busy.max() < 0.5:
        return None
    removed = only(ledger.own, [Part.DATA_LOADING])
    loss = everywhere(ledger, [Part.DATA_LOADING], excess, removed, "no_loader")
    # Of ranks whose workers are equally busy, the first to run dry does all the stalling.
    if busy.max() >= 0.5:
        loss.struck &= (busy >= 0.7 * busy.max())[:, None]
    elif np.median(stalls_ms) < stalls_ms.max() / 3:
        loss.struck &= (stalls_ms >= stalls_ms.max() / 3)[:, None]
    loss.floor = limits.FLOOR if busy.max() >= limits.SATURATED else limits.LARGE
    return loss


def _loader(ledger: Ledger, loss: Loss) -> Iterator[str]:
    culprit = ledger.digests[int(loss.culprits.argmax())]
    if any("SingleProcessDataLoaderIter" in row.name for row in culprit.operators):
        yield "The loader has no workers: it runs on the training thread."
    elif needed_ms := ledger.loader_ms[loss.culprits].max():
        yield f"The loader's workers need {ms(needed_ms)} for one step's batches."


DATA_LOADING = Cause(
    name="data_loading",
    activity="data loading",
    advice="Raise {workers}, or do less for each sample.",
    finders=[_loading],
    evidence=_loader,
)


def _script(ledger: Ledger) -> Loss | None:
    """Find interpreter time outside the model. Operators there may well be the model's own."""
    interpreting = (total(ledger.net, [Part.PYTHON]) - ledger.by_step("operator_ns")).clip(min=0)
    least_ms = limits.LOOP_MS + limits.LARGE * ledger.step_ms
    if ledger.sampling_error_ms or np.median(capped(interpreting).mean(axis=1)) < least_ms:
        return None
    excess = share_out(interpreting, only(ledger.time, [Part.PYTHON]))
    removed = ledger.own * ratio(excess, ledger.time)
    return everywhere(ledger, [Part.PYTHON], excess, removed)


PYTHON = Cause(
    name="python",
    activity="code outside the model",
    advice="Take logging and metrics off the training thread, or run them less often{logging}.",
    finders=[_script],
)


def _stall_is_in(pattern: re.Pattern[str]) -> Callable[[Ledger, Loss], bool]:
    """Return a sign that fits if most of a stall lies under a frame or range so named."""

    def fits(ledger: Ledger, loss: Loss) -> bool:
        position = int(loss.excess.sum(axis=(1, 2)).argmax())
        digest, lost_ns = ledger.digests[position], loss.excess[position].sum() * 1e6
        if not is_intermittent(loss) or main_part(loss) in (Part.GC, Part.COMPILATION):
            return False
        named_ns = [row.total_ns for row in digest.operators if pattern.search(row.name)]
        if digest.stacks:
            weights = weights_of(digest.stacks)
            frames = {
                f
                for f in digest.stacks.frames
                if pattern.search(f.function) or (pattern is SAVES and pattern.search(f.file))
            }
            named_ns.append(sum(ns for stack, ns in weights.items() if frames.intersection(stack)))
        return bool(max(named_ns, default=0) > lost_ns / 2)

    return fits


def _only_runs_forward(ledger: Ledger, loss: Loss) -> bool:
    """Return whether the slow steps run extra forward passes with no backward pass."""
    if (
        not is_intermittent(loss)
        or total(loss.by_part, BACKWARD_PARTS) > total(loss.by_part, FORWARD_PARTS) / 4
    ):
        return False
    calls, struck = ledger.by_step("forward_calls")[loss.culprits], struck_steps(loss)
    usual = np.median(np.delete(calls, struck, axis=1))
    return bool(calls[:, struck].mean() > 1.5 * usual > 0)


CHECKPOINT = Cause(
    name="checkpoint",
    activity="saving a checkpoint",
    advice="Save less often{saving}, or in the background with "
    "`torch.distributed.checkpoint.async_save`.",
    signs=[_stall_is_in(SAVES)],
)


EVALUATION = Cause(
    name="evaluation",
    activity="evaluation",
    advice="Evaluate less often{evaluating} or on fewer batches, shared among all ranks.",
    signs=[_stall_is_in(EVALUATES), _only_runs_forward],
)


def _other_threads_cores(ledger: Ledger) -> Floats:
    process_pct = [d.process.cpu_pct if d.process else None for d in ledger.digests]
    cores: Floats = (
        np.array(process_pct, dtype=float) / 100 - ledger.cpu.mean(axis=1) / ledger.step_ms
    )
    return cores


def _has_busy_threads(ledger: Ledger, loss: Loss) -> bool:
    """Return whether other threads of the process hold up the training thread.

    If that thread itself computes more, they are only a pool that helps it.
    """
    if loss.pattern != "ranks" or loss.culprits.all() or main_part(loss) not in HOST_PHASES[1:]:
        return False
    cores, culprits = _other_threads_cores(ledger), loss.culprits
    extra_cpu_ms = ledger.cpu[culprits].mean() - ledger.cpu[~culprits].mean()
    is_busy = cores[culprits].min() - np.median(cores[~culprits]) >= _BUSY_THREADS_CORES
    return bool(is_busy and extra_cpu_ms < loss.by_part.sum() / 3)


def _cores(ledger: Ledger, loss: Loss) -> Iterator[str]:
    culprits = loss.culprits
    if "no_rivals" not in loss.fix.changes:
        own, usual = (
            np.median(_other_threads_cores(ledger)[side]) for side in (culprits, ~culprits)
        )
        yield (
            f"The process's other threads use {own:.1f} cores, against {usual:.1f} on the other "
            "ranks. Python threads share one interpreter lock."
        )
        return
    waits = ledger.core_wait
    others = "" if culprits.all() else f", against {ms(waits[~culprits].mean())} on the others"
    yield f"The training thread waits {ms(waits[culprits].mean())} a step for a core{others}."
    nodes = {ledger.digests[position].node for position in np.flatnonzero(culprits)}
    for rival in ledger.job.rivals(nodes)[:3]:
        yield f"{rival.name} (pid {rival.pid}) uses {rival.cpu_cores:.1f} cores on the node."


CPU_CONTENTION = Cause(
    name="cpu_contention",
    activity="the work",
    advice="Stop or move the competing process or thread, or give the ranks cores of their own. "
    "Check CPU affinity and the container's CPU limit too.",
    title="Something else holds up the training thread on {who}.",
    signs=[_has_busy_threads],
    evidence=_cores,
    has_line=False,
)


STALL = Cause(
    name="stall",
    activity="something that the stacks do not show",
    advice="Check the node's logs at that time for swapping, a paused container, or a slow disk "
    "or network.",
    resource=lambda _: None,
)


SLOWDOWN = Cause(
    name="slowdown",
    activity="something that the stacks do not show",
    advice="Compare a profile with one from before that step, and check the GPUs' clocks, the "
    "network and the nodes' other load.",
    resource=lambda _: None,
)


MEMORY_GROWTH = Cause(
    name="memory_growth",
    activity="memory growth",
    advice="Look for a list or a cache that keeps something from every step, such as a loss with "
    "its graph: keep `.item()` or `.detach()` of it, or bound the cache.",
)
