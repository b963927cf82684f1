"""Time that a job loses, whichever record shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from orch_analysis.ledger.cells import Cells
from orch_analysis.stacks.line import Line

Pattern = Literal["steady", "since", "recurring", "once"]


@dataclass(kw_only=True, eq=False)
class Loss:
    pattern: Pattern
    activity: str
    """What the evidence shows the time to go to. Only this has a say in whether it is reported."""
    ranks: list[int]
    size_ms: float = 0.0
    """What it adds to a mean step, where the job's own steps show that."""
    cells: Cells | None = None
    """Where it lies in the traced window, if it is priced by replaying that."""
    line: Line | None = None
    since_step: int | None = None
    every_steps: float | None = None
    strikes: Mapping[int, float] = field(default_factory=dict)
    """For long steps: the ms that each lost to it, by step."""
    total_ms: float = 0.0
    steps: int = 1
    """These two are for what happened once: all that it took, and in how many steps."""
    was_ms: float | None = None
    """For a rise: the step time before it."""
    is_even: bool = True
    """False for a rise that came gradually, and for strikes that keep no fixed period."""
    is_proven: bool = False
    """A test or a direct measurement supports it."""
    matters: bool = True
    """False if it is too small to be a finding."""
    evidence: list[str] = field(default_factory=list)

    @property
    def cause(self) -> str:
        """What to call it. Its line's hint can only say which kind of the job's own code it is."""
        hint = self.line and self.line.hint
        is_own_code = self.activity == "python" or (
            self.activity == "forward" and self.pattern in ("recurring", "once")
        )
        return hint if is_own_code and hint in ("checkpoint", "evaluation") else self.activity
