"""Verdicts on the shared recordings of real H100 jobs, by the shared script that scores them."""

import json
import runpy
from pathlib import Path

import msgspec
import pytest

import orch

SHARED = Path(__file__).parents[3] / "shared"
JOBS = SHARED / "data" / "gpu"
pytestmark = pytest.mark.skipif(not JOBS.exists(), reason="the recordings are not in ../shared")
EXPECTED = json.loads((JOBS / "expected.json").read_text()) if JOBS.exists() else {}
OPPORTUNITIES = {"precision", "attention", "alignment", "memory_layout", "recomputation"}
OPPORTUNITIES |= {"optimizer", "fusion", "graph_break"}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cause_the_saving_and_the_usual_step(name):
    judge = runpy.run_path(str(SHARED / "tools" / "score-gpu"))["judge"]
    path, want = JOBS / name / "measured.json", EXPECTED[name]
    summary = json.loads(msgspec.json.encode(orch.analyze(JOBS / name / "session")))

    checks = judge(summary, want, json.loads(path.read_text()) if path.exists() else {})

    if want.get("cause", [""])[0] in OPPORTUNITIES:
        del checks["named"], checks["priced"]
    if "seconds_to_limit" in want:
        del checks["priced"]
    assert [check for check, holds in checks.items() if not holds] == []
