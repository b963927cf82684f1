"""Other threads of a rank keep its training thread from the interpreter or from its core."""

import numpy as np

from orch_analysis.across.wording import capitalised
from orch_analysis.verdict.comparison import WORK, Comparison
from orch_analysis.verdict.excess import stragglers
from orch_analysis.verdict.suspect import Suspect, contrast, waiting, who

MIN_EXTRA_CORES = 0.4
ADVICE = (
    "Find the busy thread with `py-spy top --pid PID`, and move its work to another process: "
    "Python threads share one interpreter lock."
)


def find(view: Comparison) -> Suspect | None:
    process_pct = [d.process.cpu_pct if d.process else None for d in view.digests]
    cores = np.array(process_pct, dtype=float) / 100 - view.cpu.mean(axis=1) / view.step_ms
    if np.isnan(cores).any() or np.ptp(cores) < MIN_EXTRA_CORES:
        return None
    excess = stragglers(view, WORK)
    if excess is None or excess.pattern != "steady" or excess.usual_ms is None:
        return None
    own, usual = cores[excess.culprits].min(), np.median(cores[excess.peers])
    # A training thread that computes more itself is merely being helped by a thread pool.
    extra_cpu_ms = view.cpu[excess.culprits].mean() - view.cpu[excess.peers].mean()
    if own - usual < MIN_EXTRA_CORES or extra_cpu_ms > (excess.slow_ms - excess.usual_ms) / 3:
        return None
    return Suspect(
        cause="cpu_contention",
        excess=excess,
        title=f"{capitalised(who(view, excess))}: background threads hold up the training thread.",
        evidence=[
            contrast(view, excess, "the work"),
            f"The process's other threads use {own:.1f} cores, against {usual:.1f} on the others.",
            *waiting(view, excess),
        ],
        advice=ADVICE,
    )
