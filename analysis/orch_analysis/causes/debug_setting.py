"""A setting for debugging was left on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orch_analysis.causes.base import Cause, in_pattern, in_stacks, no_lines
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells, Fix
from orch_analysis.ledger.ledger import WORK, Ledger
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import RankDigest

_TRACEBACKS = "traceback"


def _anomaly_mode(ledger: Ledger) -> Cells | None:
    """Find the checks of each gradient, and the traceback that is formatted for each operator."""
    checks = in_pattern("nan_checks", "no_sync")(ledger)
    is_on = np.array([_has_anomaly_mode(digest) for digest in ledger.digests])
    if not is_on.any():
        return None
    cells = in_stacks(ledger, _TRACEBACKS)
    if checks:
        cells.excess = np.minimum(cells.excess + checks.excess, ledger.time)
        cells.parts, cells.fix = WORK, cells.fix + checks.fix
    cells.excess *= is_on[:, None, None]
    cells.fix = Fix(cells.removed * is_on[:, None, None], cells.fix.remedies)
    cells.struck[:] = is_on[:, None]
    cells.is_proven = bool(ledger.hinted_ms(_TRACEBACKS).any())
    cells.floor, cells.pattern = limits.FLOOR, "nan_checks"
    return cells


def _has_anomaly_mode(digest: RankDigest) -> bool:
    is_checking = bool(digest.steps and "nan_checks" in digest.steps.patterns_ns)
    return is_checking or digest.setup.get("anomaly mode") == "True"


def _blocking_launches(ledger: Ledger) -> Cells | None:
    cells = in_pattern("blocking_launches", "no_waits")(ledger)
    return cells and replace(cells, floor=limits.FLOOR)


def _setting(ledger: Ledger, cells: Cells) -> Iterator[str]:
    if cells.pattern == "blocking_launches":
        yield "Each launch returns only once its kernel has ended, as under CUDA_LAUNCH_BLOCKING=1."
        return
    yield (
        "Autograd's anomaly detection is on. It formats a traceback for each operator, and checks "
        "each gradient for NaN."
    )
    if not cells.is_proven:
        yield "No stack samples show the tracebacks, so the cost is that of the checks alone."


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    is_blocking = loss.cells and loss.cells.pattern == "blocking_launches"
    return "Unset `CUDA_LAUNCH_BLOCKING`, and start the job again." if is_blocking else None


DEBUG_SETTING = Cause(
    name="debug_setting",
    activity="debugging",
    advice="Turn anomaly detection off: remove `torch.autograd.set_detect_anomaly(True)`, "
    "`detect_anomaly()` or Lightning's `detect_anomaly=True`.",
    advice_from=_advice,
    title="A debug setting was left on for {who}, and costs {share} of each step.",
    finders=[_anomaly_mode, _blocking_launches],
    evidence=_setting,
    lines=no_lines,
    resource="host",
)
