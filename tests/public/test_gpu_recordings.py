"""Verdicts on the shared recordings of real H100 jobs, by the shared script that scores them."""

import json
import runpy
from functools import cache
from pathlib import Path

import msgspec
import pytest

import orch

SHARED = Path(__file__).parents[3] / "shared"
JOBS = SHARED / "data" / "gpu"
pytestmark = pytest.mark.skipif(not JOBS.exists(), reason="the recordings are not in ../shared")
EXPECTED = json.loads((JOBS / "expected.json").read_text()) if JOBS.exists() else {}


@cache
def checks_of(name):
    judge = runpy.run_path(str(SHARED / "tools" / "score-gpu"))["judge"]
    path = JOBS / name / "measured.json"
    summary = json.loads(msgspec.json.encode(orch.analyze(JOBS / name / "session")))
    return judge(summary, EXPECTED[name], json.loads(path.read_text()) if path.exists() else {})


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cause_and_the_usual_step(name):
    assert {check for check, holds in checks_of(name).items() if not holds} <= {"priced"}


def test_the_savings_are_within_30_percent_of_the_measured_ones():
    priced = {name: checks_of(name)["priced"] for name in EXPECTED if "priced" in checks_of(name)}

    assert sum(priced.values()) >= 0.95 * len(priced), priced
