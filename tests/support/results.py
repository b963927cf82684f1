"""One of each kind of result that the SDK returns."""

from pathlib import Path

from msgspec.structs import asdict

import orch
from tests.support import simulated_run as sim

TESTS = Path(__file__).parents[1]
STORED = TESTS / "fixtures" / "session-v1"
SLOW, FIXED = (
    TESTS / "recordings" / name / "session" for name in ("llm-gradient-statistics", "llm-plain")
)
KINDS = "summary", "history", "comparison", "memory", "session"


def results():
    slowed = sim.SimulatedRun(extra=sim.between(300, 999, sim.UPLOAD, 100, [0])).advance(600)
    account = slowed.account()
    history = asdict(account.past.history())
    return {
        "summary": orch.analyze(SLOW),
        "history": orch.JobHistory(**history, job="train", findings=account.findings()),
        "comparison": orch.compare(SLOW, FIXED, max_regression_pct=5),
        "memory": orch.analyze_memory(TESTS / "recordings" / "out-of-memory"),
        "session": orch.Client().session(STORED),
    }
