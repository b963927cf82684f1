"""Signals, forks and exceptions at random moments of captures all have their usual effect."""

import itertools
import json

import pytest

from tests.support import agents
from tests.support.live import LiveJob

SEED, COUNT = 11, 1000
PLANS = (
    {},
    {"memory": True, "modules": True},
    {"profilers": ("torch", "cprofile"), "per_range": True},
    {"shapes": True, "max_events": 2000},
)


@pytest.mark.slow
def test_nothing_is_lost_in_a_thousand_of_each(tmp_path):
    with LiveJob(tmp_path, SEED, COUNT, script="unruly.py", ranks=None) as job:
        failures, traces = [], 0
        for plan in itertools.cycle(PLANS):
            progress, files, _ = agents.capture(job.pid, steps=20, **plan)
            failures += progress.failures.values()
            traces += "trace" in files
            if (tmp_path / "outcome").exists():
                break
        job.wait_for_steps(3)

    outcome = json.loads((tmp_path / "outcome").read_text())
    assert outcome["problems"] == [], "\n".join(outcome["problems"])
    assert outcome["counted"] == dict.fromkeys(("signal", "fork", "raise"), COUNT)
    # A trial step that waits for a child can look too large for the smallest budget.
    assert [text for text in failures if "--max-events" not in text] == []
    assert traces >= len(PLANS)
    assert "Exception ignored" not in job.log.read_text()
