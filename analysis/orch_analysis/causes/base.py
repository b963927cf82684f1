"""What a cause declares, and the pieces that several causes share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix, Remedy
from orch_analysis.ledger.ledger import HOST_PHASES, Ledger, Parts, only, share_out, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import KERNELS, Part
from orch_analysis.schema.findings import Resource
from orch_analysis.spans import Floats
from orch_analysis.stacks.code import Framework
from orch_analysis.stacks.line import Line
from orch_analysis.window.lines import lines_in_phase
from orch_analysis.window.significance import MIN_SAMPLES, capped

Finder = Callable[[Ledger], Cells | None]

FORWARD_PARTS = [Part.FORWARD, Part.FORWARD_KERNELS]
BACKWARD_PARTS = [Part.BACKWARD, Part.BACKWARD_KERNELS]

_PLAIN_TERMS = {
    "workers": "the loader's `num_workers`",
    "pin": "`pin_memory=True`",
    "compile": "`torch.compile`",
    "accumulate": "accumulate gradients over more batches",
    **dict.fromkeys(("logging", "saving", "evaluating"), ""),
}
_TERMS: dict[Framework | None, dict[str, str]] = {
    "trainer": {
        "workers": "`dataloader_num_workers` in `TrainingArguments`",
        "pin": "`dataloader_pin_memory=True`",
        "compile": "`torch_compile=True`",
        "accumulate": "raise `gradient_accumulation_steps`",
        "logging": " (`logging_steps`)",
        "saving": " (`save_steps`)",
        "evaluating": " (`eval_steps`)",
    },
    "lightning": {
        "accumulate": "raise `accumulate_grad_batches`",
        "logging": " (`log_every_n_steps`)",
        "saving": " (`every_n_train_steps` of `ModelCheckpoint`)",
        "evaluating": " (`val_check_interval`)",
    },
    "deepspeed": {
        "accumulate": "raise `gradient_accumulation_steps`",
    },
}


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    activity: str
    """What the time goes to, as in "the forward pass"."""
    advice: str
    """It may hold terms such as `{workers}`, which are spelled as the job's framework does."""
    advice_from: Callable[[Loss, Ledger | None], str | None] = lambda *_: None
    """Return better advice, where the loss's own evidence leads to some."""
    title: str | None = None
    """Replaces the usual title. It may hold `{who}` and `{share}`."""
    finders: Sequence[Finder] = ()
    """Each returns what all ranks lose to this cause, against an ideal in which that is zero."""
    is_measurable: Callable[[Ledger], bool] = lambda _: False
    """Return whether its finders are sure to see a loss of `limits.LARGE` in this recording."""
    allowed_ms: float = 0
    """What a healthy step may spend on it besides."""
    signs: Sequence[Callable[[Ledger, Cells], bool]] = ()
    """Any of these gives this name to a loss that was found on some ranks or in some steps."""
    refined: Callable[[Ledger, Cells], Cells] = lambda _, cells: cells
    """Return the cells with the ranks and the fix that follow from their having this cause."""
    evidence: Callable[[Ledger, Cells], Iterator[str]] = lambda *_: iter(())
    """Yields the measurements that a reader needs to believe it."""
    lines: Callable[[Ledger, Cells], list[Line]] = lines_in_phase
    resource: Resource | Literal["by lane"] | None = "by lane"

    def advice_for(
        self, framework: Framework | None, loss: Loss | None = None, ledger: Ledger | None = None
    ) -> str:
        advice = (loss and self.advice_from(loss, ledger)) or self.advice
        return advice.format_map(_PLAIN_TERMS | _TERMS.get(framework, {}))


def no_lines(ledger: Ledger, cells: Cells) -> list[Line]:
    """Name no line, for time that is spread thin, or lands on whichever line next waits."""
    return []


def everywhere(
    ledger: Ledger, parts: Parts, excess: Floats, removed: Floats, *remedies: Remedy
) -> Cells:
    """Return cells that are struck on every rank in every step."""
    struck = np.ones(ledger.time.shape[:2], dtype=bool)
    fix = Fix(removed, frozenset(remedies))
    return Cells(baseline="ideal", parts=parts, struck=struck, excess=excess, fix=fix)


def all_of(part: Part, *remedies: Remedy) -> Finder:
    """Return a finder for which all of a part's time is lost."""

    def find(ledger: Ledger) -> Cells | None:
        excess, removed = only(ledger.time, [part]), only(ledger.own, [part])
        return _if_usual(ledger, everywhere(ledger, [part], excess, removed, *remedies), excess)

    return find


def in_pattern(name: str, *remedies: Remedy) -> Finder:
    """Return a finder for which all the time in one of `reduce.patterns` is lost."""

    def find(ledger: Ledger) -> Cells | None:
        if (found := ledger.pattern(name)) is None:
            return None
        excess, removed = found
        parts = [part for part in Part if removed[:, :, part].any()]
        cells = everywhere(ledger, parts, excess, removed, *remedies)
        cells.struck &= (removed.sum(axis=(1, 2)) > 0)[:, None]
        cells.pattern = name
        return _if_usual(ledger, cells, removed)

    return find


def in_stacks(ledger: Ledger, hint: str) -> Cells:
    """Return the host's time that the stack samples with that hint stand for."""
    parts = HOST_PHASES[1:]
    removed = share_out(ledger.hinted_ms(hint), only(ledger.own, parts))
    cells = everywhere(ledger, parts, np.minimum(removed, ledger.time), removed)
    cells.struck &= (removed.sum(axis=(1, 2)) > 0)[:, None]
    return cells


def in_kernels(ledger: Ledger, lost_ms: Floats) -> Cells | None:
    """Return that much of the kernels' time, by rank and step, which rests on an assumption."""
    if not lost_ms.any():
        return None
    excess = share_out(lost_ms, only(ledger.time, KERNELS))
    cells = everywhere(ledger, KERNELS, excess, excess)
    cells.is_proven = False
    return cells


def most_gpus_idle(ledger: Ledger) -> bool:
    """Return whether most GPUs wait for their hosts. A few that do are found by comparing ranks."""
    idle_ms = total(ledger.time, HOST_PHASES).mean(axis=1)
    return ledger.on_gpu and bool(np.median(idle_ms) >= limits.FLOOR * ledger.step_ms)


def _if_usual(ledger: Ledger, cells: Cells, lost: Floats) -> Cells | None:
    """Return the cells unless one step decides, as it may only where there are too few to tell."""
    worst = lost.sum(axis=2).max(axis=0)
    cells.is_proven = bool(capped(worst).mean() >= limits.FLOOR * ledger.step_ms)
    return cells if worst.any() and (cells.is_proven or len(ledger.steps) <= MIN_SAMPLES) else None


def growth_of(ledger: Ledger, cells: Cells, parts: Sequence[Part]) -> float:
    """Return how much longer these parts take where the loss struck, over their usual time."""
    excess_ms = float(total(cells.by_part, parts))
    return excess_ms / max(float(total(ledger.time, parts)[cells.struck].mean()) - excess_ms, 1e-9)


def both_passes_grew(ledger: Ledger, cells: Cells) -> bool:
    passes = FORWARD_PARTS, BACKWARD_PARTS
    less, more = sorted(growth_of(ledger, cells, parts) for parts in passes)
    less_ms, more_ms = sorted(float(total(cells.by_part, parts)) for parts in passes)
    # On a host, a pass that takes next to no time can double by chance.
    is_jitter = not cells.is_on_device and less_ms < min(limits.HOST_JITTER_MS, more_ms / 4)
    in_passes = less_ms + more_ms > cells.by_part.sum() / 2
    return bool(in_passes and less > more / 4 and not is_jitter)
