"""Finds a traced window's losses: observe, expect, price, test, repeat, and only then name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from orch_analysis.causes.gc import is_set_off_by_garbage
from orch_analysis.causes.registry import CAUSES, IN_ORDER
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix
from orch_analysis.ledger.ledger import HOST_PARTS, HOST_PHASES, Ledger, only
from orch_analysis.ledger.loss import Loss
from orch_analysis.ledger.pace import Pace
from orch_analysis.ledger.period import period_of
from orch_analysis.reduce.digest import Part
from orch_analysis.replay.prices import Prices
from orch_analysis.stacks.line import Line, function_of
from orch_analysis.window.uneven import strikes_in, uneven_cells
from orch_analysis.wording import ms

_CAUSE_OF = {
    **{part: part.name.lower() for part in Part},
    Part.FORWARD_KERNELS: "forward",
    Part.BACKWARD_KERNELS: "backward",
    Part.OPTIMIZER_KERNELS: "optimizer",
    Part.OTHER_KERNELS: "python",
    Part.COPY: "memory_copy",
}


class Window:
    """`recurring` is what the run's history shows to recur, and `pace` its step without that."""

    def __init__(self, ledger: Ledger, recurring: Sequence[Loss], pace: Pace | None) -> None:
        self.pace, self.ledger = pace, ledger
        """The ledger has none of the strikes of what recurs."""
        self.struck: list[Loss] = []
        """Those of `recurring` whose strikes the window shows."""
        rare = sum(map(self._take_strikes, recurring), Fix())
        uneven, rest = uneven_cells(self.ledger)
        self.prices = Prices(ledger, rare, uneven, rest, pace)
        self.ledger, rest = (
            replace(one, step_ms=self.prices.profiled_ms) for one in (self.ledger, rest)
        )
        found = [
            self._named(cells) for cells in uneven if self._is_costly(cells, uneven, limits.FLOOR)
        ]
        found += [self._named(cells) for cells in self._shared(rest, found)]
        self.losses: list[Loss] = []
        for at, cells in enumerate(found):
            # Sharing a heavy stage's work out saves less than removing it, which found it.
            if not cells.other_fix or self._is_costly(cells, found, min(cells.floor, limits.FLOOR)):
                for loss in self._by_line(cells, found[:at]):
                    self._add(loss)

    @property
    def cells(self) -> list[Cells]:
        return [loss.cells for loss in self.losses if loss.cells]

    def cost_ms(self, cells: Cells, among: Sequence[Cells] | None = None) -> float:
        """Return what the cells would add to a step if nothing else held the job up."""
        found = self.cells if among is None else among
        if cells.baseline == "ideal":
            # It was found, and is priced, with only those before it fixed.
            others = list(found[: found.index(cells)])
        else:
            others = [other for other in found if other is not cells and other.baseline != "ideal"]
            if self.ledger.on_gpu and not cells.is_on_device:
                # Hosts that only just keep up, as they do under tracing, would hide a slower one.
                peers_ms = only(self.ledger.own, HOST_PARTS) * ~cells.culprits[:, None, None]
                others.append(replace(cells, fix=Fix(peers_ms)))
        return max(self.saving_ms(cells), self.prices.saving_ms(cells, others))

    def saving_ms(self, cells: Cells) -> float:
        """Return what fixing these cells alone would take off a usual step."""
        return self.prices.saving_ms(
            cells, [one for one in self.prices.passing if one is not cells]
        )

    def _take_strikes(self, loss: Loss) -> Fix:
        """Take a recurring loss's strikes out of the ledger. They tell its ranks better too."""
        ledger = self.ledger
        cells = strikes_in(ledger, loss.size_ms * (loss.every_steps or 1))
        ranks = set(ledger.ranks[cells.culprits].tolist()) if cells else set()
        if cells is None or (loss.is_proven and ranks.isdisjoint(loss.ranks)):
            return Fix()
        if not loss.is_proven:
            loss.activity, loss.evidence = self._named(cells).cause or "", loss.evidence[:1]
            loss.ranks, loss.is_proven = sorted(ranks), True
        loss.ranks = [rank for rank in loss.ranks if rank in ranks or rank not in ledger.ranks]
        loss.line = loss.line or next(iter(self._lines(cells, loss.activity)), None)
        self.struck.append(loss)
        self.ledger = ledger.without(cells.excess, cells.removed)
        return cells.fix

    def _is_costly(self, cells: Cells, among: Sequence[Cells], share: float) -> bool:
        """Return whether they alone would slow the job: two losses can hide each other."""
        return self.cost_ms(cells, among) >= self._least_ms(cells, share)

    def _least_ms(self, cells: Cells, share: float) -> float:
        """Return that share of a step, or the culprits' wait if that may be for an unseen rank."""
        ledger, least_ms = self.ledger, share * self.prices.usual_ms
        if ledger.job.is_whole or ledger.sampling_error_ms:
            return least_ms
        return max(least_ms, float(ledger.time[:, :, Part.COMMUNICATION][cells.struck].mean()))

    def _shared(self, rest: Ledger, fixed: Sequence[Cells]) -> list[Cells]:
        found: list[Cells] = []
        for name, find in ((cause.name, find) for cause in IN_ORDER for find in cause.finders):
            cells = find(rest)
            before = [*self.prices.passing, *fixed, *found]
            if cells and self.prices.saving_ms(cells, before) >= self._least_ms(cells, cells.floor):
                cells.cause = name
                found.append(cells)
                rest = rest.without(cells.excess, cells.removed)
        return found

    def _named(self, cells: Cells) -> Cells:
        """Give the cells the first cause whose sign fits, or else that of their largest part."""
        fitting = (c.name for c in IN_ORDER if any(sign(self.ledger, cells) for sign in c.signs))
        cells.cause = cells.cause or next(fitting, _CAUSE_OF[cells.main_part])
        return (
            cells if cells.baseline == "steps" else CAUSES[cells.cause].refined(self.ledger, cells)
        )

    def _lines(self, cells: Cells, cause: str) -> list[Line]:
        return CAUSES[cause].lines(self.ledger, cells)

    def _by_line(self, cells: Cells, earlier: Sequence[Cells]) -> Iterator[Loss]:
        """Yield the cells as a loss, or outside the model as one for each large function."""
        seen = cells
        # Where some ranks lose more in this phase, the line that all share is the others'.
        for other in earlier:
            rest = seen.struck & ~other.culprits[:, None]
            if cells.baseline == "ideal" and other.main_part == cells.main_part and rest.any():
                seen = replace(seen, struck=rest)
        lines = self._lines(seen, cells.cause or "")
        share = cells.floor if cells.baseline == "ideal" else limits.FLOOR
        large = [
            one for one in lines if one.ms >= max(share * self.ledger.step_ms, lines[0].ms / 3)
        ]
        if cells.cause != "python" or len(large) < 2 or cells in self.prices.passing:
            yield _loss(self.ledger, cells, next(iter(lines), None))
            return
        for line in large:
            yield _loss(self.ledger, cells.share(line.ms / sum(one.ms for one in large)), line)

    def _add(self, loss: Loss) -> None:
        """Add a loss, or join it to an earlier one that the same fix removes."""
        for at, earlier in enumerate(self.losses):
            if lead := self._leading(earlier, loss):
                assert lead.cells and earlier.cells and loss.cells
                excess, fix = (
                    earlier.cells.excess + loss.cells.excess,
                    earlier.cells.fix + loss.cells.fix,
                )
                cells = replace(lead.cells, excess=excess, fix=fix)
                self.losses[at] = replace(
                    lead, cells=cells, line=lead.line or earlier.line or loss.line
                )
                return
        self.losses.append(loss)

    def _leading(self, earlier: Loss, later: Loss) -> Loss | None:
        """If two losses are one fault, return the one that describes it."""
        first, second = earlier.cells, later.cells
        assert first and second
        same_ranks, is_shared = earlier.ranks == later.ranks, second.baseline == "ideal"
        if first in self.prices.passing or second in self.prices.passing:
            return None
        if same_ranks and earlier.line and later.line and earlier.line.frame == later.line.frame:
            return later if is_shared and earlier.activity == later.activity else earlier
        if (earlier.activity, first.pattern) == (later.activity, second.pattern):
            if on_other_lines(earlier, later):
                return None
            if same_ranks:
                return later if is_shared else earlier
            # Ranks that all have a fault differ in how much of it they show.
            is_most = self.prices.saving_ms(second, [first]) > self.prices.saving_ms(first)
            return later if is_shared and is_most else None
        for loss, collecting, making in (earlier, first, second), (later, second, first):
            is_pair = loss.activity == "gc" and same_ranks and making.main_part in HOST_PHASES
            is_large = collecting.excess.sum() > making.excess.sum() / 4
            if is_pair and is_large and is_set_off_by_garbage(self.ledger, collecting):
                extra = f"The code that makes the garbage takes {ms(making.by_part.sum())} more."
                return replace(loss, evidence=[*loss.evidence, extra])
        return None


def on_other_lines(one: Loss, other: Loss) -> bool:
    """Return whether two losses are known to lie in different functions."""
    return bool(
        one.line and other.line and function_of(one.line.frame) != function_of(other.line.frame)
    )


def _loss(ledger: Ledger, cells: Cells, line: Line | None) -> Loss:
    """Return the loss in these cells, with the pattern that its steps show."""
    loss = Loss(
        pattern="steady",
        activity=cells.cause or "",
        ranks=ledger.ranks[cells.culprits].tolist(),
        cells=cells,
        line=line,
        is_proven=cells.is_proven and len(ledger.steps) > 1,
    )
    columns, is_stall = cells.struck_steps, cells.baseline == "steps"
    is_loaders = cells.main_part == Part.DATA_LOADING and ledger.has_saturated_loader.any()
    if cells.baseline == "turns" or len(columns) == len(ledger.steps) or is_loaders:
        return loss
    steps = [ledger.steps[column] for column in columns]
    period, members = period_of(steps)
    if len(members) == len(steps) and (is_stall or len(steps) > 2):
        loss.pattern, loss.every_steps = "recurring", period
    elif is_stall:
        loss.pattern, loss.since_step = "once", steps[0]
        loss.total_ms, loss.steps = float(cells.step_losses_ms.sum()), len(steps)
    elif len(columns) > 2 and 1 < columns[0] == len(ledger.steps) - len(columns):
        loss.pattern, loss.since_step = "since", steps[0]
    return loss
