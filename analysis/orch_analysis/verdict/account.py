"""Makes one account of what a job loses, from its history, from a window of it, or from both."""

from dataclasses import replace
from math import hypot, sqrt

import numpy as np

from orch_analysis.causes.communication import standing_still
from orch_analysis.hang.skipped import skipped_updates
from orch_analysis.history.past import Past
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix
from orch_analysis.ledger.ledger import WORK, Ledger, total
from orch_analysis.ledger.loss import Loss
from orch_analysis.ledger.pace import Pace
from orch_analysis.reduce.agent import SEGMENT_STEPS
from orch_analysis.schema.findings import Finding
from orch_analysis.verdict.window import Window, on_other_lines
from orch_analysis.verdict.words import Subject, finding_of
from orch_analysis.wording import ms

# How far off a price is taken to be, as a share of the saving and of the step.
_SAVING_ERROR, _STEP_ERROR = 0.05, 0.005
# How far two measurements of one loss can be apart, as a share of the larger.
_AGREEMENT = 0.25


class Account:
    """The history knows since when, and what is too rare for a window. The window knows why."""

    def __init__(self, past: Past | None, ledger: Ledger | None = None) -> None:
        self.past = past
        self.window: Window | None = None
        lasting = [replace(loss) for loss in past.losses if loss.pattern != "once"] if past else []
        self.losses = lasting + (past.stalls_by_line() if past else [])
        self.pace = (past.pace if past else None) or (_recent_pace(ledger) if ledger else None)
        if ledger and ledger.step_ms > 0:
            self._add_window(ledger)
        self._recurring_ms = sum(loss.size_ms for loss in self._recurring())
        steady_ms = self.window.prices.usual_ms if self.window else self.pace.ms if self.pace else 0
        self.step_ms = steady_ms + self._recurring_ms
        """The mean step from which predictions start."""
        self._subject = Subject.of(
            past.run if past else None, self.window.ledger if self.window else None
        )

    def findings(self) -> list[Finding]:
        """Return what matters, in the order of what each fix would save."""
        found = [self.finding(loss) for loss in self.losses if loss.matters]
        found += [leak.finding for leak in self.past.leaks if leak.matters] if self.past else []
        found += [still] if (still := self._standing_still()) else []

        def worth_ms(finding: Finding) -> tuple[float, float]:
            cost_ms, fixed_ms = finding.cost_ms or 0, finding.predicted_step_ms
            return cost_ms if fixed_ms is None else round(self.step_ms - fixed_ms, 1), cost_ms

        outlines = self.past.run.outlines if self.past else {}
        skipped = skipped_updates({rank: own.skipped_updates for rank, own in outlines.items()})
        return [*filter(None, [skipped]), *sorted(found, key=worth_ms, reverse=True)]

    def finding(self, loss: Loss) -> Finding:
        window, cells = self.window, loss.cells
        cost_ms = window.cost_ms(cells) if window and cells else loss.size_ms
        finding = finding_of(loss, cost_ms / (self.step_ms or 1), self._subject)
        is_of_steps = not (window and cells) or window.ledger.has_steps
        finding.cost_ms = round(cost_ms, 2) if is_of_steps or not self._is_sampled else None
        if (saving_ms := self.saving_ms(loss)) is not None:
            finding.predicted_step_ms = round(self.step_ms - saving_ms, 2)
            finding.predicted_range_ms = self._range_ms(loss, saving_ms)
            if saving_ms < cost_ms * (1 - _SAVING_ERROR):
                finding.evidence.append(
                    f"Fixing this alone saves {ms(saving_ms)}: something else then sets the pace."
                )
        if window and not cells and _lay_outside(window, loss):
            finding.evidence.append(
                "It lay outside the profiled steps, so only the run's history shows it."
            )
        return finding

    def shares_ms(self) -> dict[str, float]:
        """Divide a mean profiled step. Each loss is what its fix saves after those before it."""
        shares = self._shares_ms()
        if still := self._standing_still():
            shares[still.cause] = shares.get(still.cause, 0) + (still.cost_ms or 0)
            shares["unexplained"] = max(shares.pop("unexplained") - (still.cost_ms or 0), 0.0)
        return (
            shares if self.window and self.window.ledger.has_steps and not self._is_sampled else {}
        )

    @property
    def _is_sampled(self) -> bool:
        return bool(self.window and self.window.ledger.sampling_error_ms)

    def _recurring(self) -> list[Loss]:
        return [loss for loss in self.losses if loss.pattern == "recurring" and not loss.cells]

    def _add_window(self, ledger: Ledger) -> None:
        for loss in self._recurring():
            if self.pace and _is_loaders_pace(ledger, loss):
                self.losses.remove(loss)
                self.pace = self.pace._replace(ms=self.pace.ms + loss.size_ms)
        for loss in list(self.losses):
            if self.pace and _is_over(ledger, loss, self.pace):
                self.losses.remove(loss)
                self.pace = self.pace._replace(ms=self.pace.ms - loss.size_ms)
        recurring = sorted(
            self._recurring(), key=lambda loss: -loss.size_ms * (loss.every_steps or 1)
        )
        self.window = window = Window(ledger, recurring, self.pace)
        rises = [loss for loss in self.losses if loss.pattern == "since"]
        self.losses = [loss for loss in self.losses if loss not in rises or not _date(window, loss)]
        self.losses += window.losses

    def saving_ms(self, loss: Loss) -> float | None:
        """Return what its fix alone would save, or None if it is over or that cannot be known."""
        window, cells = self.window, loss.cells
        if window is None or cells is None:
            if loss.pattern == "once" or loss.size_ms >= self.step_ms:
                return None
            # Work on the host can take none of the GPU's with it.
            left_ms = window.prices.gpu_work_ms(Fix()) if window and loss.is_proven else 0
            is_floor = loss.pattern == "since" and left_ms < self.step_ms
            return min(loss.size_ms, self.step_ms - left_ms * is_floor)
        # A rank that was not profiled may be the next bottleneck.
        is_sure = cells.baseline == "ideal" or (
            window.prices.is_exact and window.ledger.job.is_whole
        )
        is_priced = window.ledger.has_steps and not self._is_sampled and is_sure
        return window.saving_ms(cells) if is_priced and cells not in window.prices.passing else None

    def _range_ms(self, loss: Loss, saving_ms: float) -> tuple[float, float]:
        """Return bounds of two standard errors, widened where a fix can be less thorough."""
        predicted_ms, window, cells = self.step_ms - saving_ms, self.window, loss.cells
        errors_ms = [
            _SAVING_ERROR * saving_ms + _STEP_ERROR * predicted_ms,
            2 * self.pace.error_ms if self.pace else 0,
        ]
        savings_ms = [saving_ms]
        if window and cells:
            profiling_ms = abs(window.ledger.step_ms - window.prices.usual_ms)
            errors_ms += [2 * _scatter_ms(window), min(profiling_ms / 2, _AGREEMENT * self.step_ms)]
            if cells.other_fix:
                savings_ms.append(window.saving_ms(replace(cells, fix=cells.other_fix)))
            elif cells.baseline == "ideal":
                # The ideal is seldom reached.
                savings_ms.append(saving_ms / 2)
        elif loss.pattern == "since":
            errors_ms.append(saving_ms * _AGREEMENT / 2)
        low_ms = max(self.step_ms - max(savings_ms) - hypot(*errors_ms), predicted_ms / 2)
        high_ms = min(self.step_ms - min(savings_ms) + hypot(*errors_ms), self.step_ms)
        return round(low_ms, 2), round(high_ms, 2)

    def _shares_ms(self) -> dict[str, float]:
        if (window := self.window) is None:
            return {}
        ledger, prices, fixed = window.ledger, window.prices, list[Cells]()
        whole_ms = max(prices.profiled_ms, prices.step_ms([])) + self._recurring_ms
        profiling = (
            {"profiling": whole_ms - self._recurring_ms - prices.step_ms([])} if self.pace else {}
        )
        left_ms, lost = whole_ms - sum(profiling.values()), dict[str, float]()
        for loss in sorted(self.losses, key=lambda loss: loss.cells is None):
            if loss.cells:
                lost_ms = prices.saving_ms(loss.cells, fixed)
                fixed.append(loss.cells)
            elif loss.pattern == "recurring" or (loss.pattern == "since" and loss.matters):
                lost_ms = loss.size_ms
            else:
                continue
            lost[loss.cause] = lost.get(loss.cause, 0) + min(lost_ms, left_ms)
            left_ms -= min(lost_ms, left_ms)
        kept = ledger.net - sum((cells.excess for cells in fixed), 0 * ledger.time)
        useful_ms = float(np.median(total(kept, ledger.useful).mean(axis=1)).clip(0, left_ms))
        return {"useful work": useful_ms, **lost, "unexplained": left_ms - useful_ms, **profiling}

    def _standing_still(self) -> Finding | None:
        if self.window is None:
            return None
        return standing_still(self.window.ledger, self._shares_ms()["unexplained"])


def _recent_pace(ledger: Ledger) -> Pace | None:
    """Return the pace of the steps just before the capture, for a job with no history."""
    histories = [digest.history_ms for digest in ledger.digests if digest.history_ms]
    if not histories:
        return None
    count = min(map(len, histories))
    means_ms = np.median([own[-count:] for own in histories], axis=0)
    # A job that once ran at quite another speed did not have its fault then.
    off = np.abs(np.log(means_ms / np.median(means_ms[-3:])))
    alike_ms = means_ms[off <= max(np.log1p(limits.CPU_TOLERANCE), off.min())]
    return Pace.of([(SEGMENT_STEPS, ms) for ms in alike_ms.tolist()])


def _is_loaders_pace(ledger: Ledger, loss: Loss) -> bool:
    """Return whether what recurs is only the turns of loader workers that cannot keep up."""
    is_saturated = ledger.has_saturated_loader[np.isin(ledger.ranks, loss.ranks)].any()
    return loss.activity == "data_loading" and bool(is_saturated)


def _is_over(ledger: Ledger, loss: Loss, pace: Pace) -> bool:
    """Return whether a rise has ended: even traced, the window's steps are nearer the old pace."""
    if loss.pattern != "since" or not ledger.has_steps or ledger.sampling_error_ms:
        return False
    by_chance_ms = limits.FREAK * pace.scatter_ms / sqrt(len(ledger.steps))
    quicker_ms = pace.ms - ledger.step_ms
    return loss.size_ms < pace.ms and quicker_ms > max(loss.size_ms / 2, by_chance_ms)


def _lay_outside(window: Window, loss: Loss) -> bool:
    """Return whether a loss of the history struck in none of the window's steps."""
    ledger = window.ledger
    if not ledger.has_steps or ledger.sampling_error_ms or loss in window.struck:
        return False
    if loss.pattern != "recurring":
        return loss.pattern == "once"
    # What has a shorter period than the window was in it, even if it was too small to show.
    return (loss.every_steps or 0) > len(ledger.steps)


def _date(window: Window, rise: Loss) -> bool:
    """Date the window's loss that lies on a rise's cells. Return whether there is one."""
    for loss in window.losses:
        if loss.since_step is not None or (cells := loss.cells) is None:
            continue
        if rise.is_proven and set(rise.ranks).isdisjoint(loss.ranks):
            continue
        cost_ms = window.cost_ms(cells)
        slack_ms = _AGREEMENT * max(cost_ms, rise.size_ms) + limits.FLOOR * window.prices.usual_ms
        older_ms = cost_ms - rise.size_ms
        if loss.activity != rise.activity and not (rise.matters and abs(older_ms) <= 2 * slack_ms):
            continue
        if older_ms <= slack_ms or loss.activity != rise.activity:
            loss.since_step, loss.evidence = rise.since_step, [*loss.evidence, rise.evidence[0]]
            loss.pattern = "since" if loss.pattern == "steady" else loss.pattern
            if (loss.activity, loss.ranks) == (rise.activity, rise.ranks):
                loss.line = loss.line or rise.line
        elif rise.matters:
            share = rise.size_ms / cost_ms
            loss.cells, loss.line = (
                cells.share(1 - share),
                loss.line if on_other_lines(loss, rise) else None,
            )
            loss.evidence = [
                *loss.evidence,
                f"This is older than the rise at step {rise.since_step:,}.",
            ]
            window.losses.append(replace(rise, cells=cells.share(share), ranks=loss.ranks))
        return True
    return False


def _scatter_ms(window: Window) -> float:
    """Return the standard error of the mean step that all fixes would leave."""
    lost_ms = sum(cells.excess.sum(axis=2) for cells in window.cells)
    left_ms = (total(window.ledger.time, WORK) - lost_ms).max(axis=0)
    return float(left_ms.std()) / sqrt(len(left_ms))
