from itertools import accumulate

import pytest

from orch_analysis.reduce.agent import overhead, overrun
from orch_analysis.schema.records import AgentRecord, Boundary, Pause

MS = 10**6


def receipt(after_ms, before_ms=(10,) * 5, during_ms=(12,) * 3):
    """Steps before, two of lead-in, three recorded, one in which the trace stops, the rest."""
    lengths_ms = [*before_ms, 30, 15, *during_ms, 210, *after_ms]
    lead_in, end = len(before_ms), len(before_ms) + 2 + len(during_ms)
    times_ns = [0, *accumulate(ms * MS for ms in lengths_ms)]
    record = AgentRecord(
        python_version="3",
        torch_version=None,
        step_source="optimizer",
        thread_id=None,
        groups={},
        boundaries=[Boundary(step, time_ns) for step, time_ns in enumerate(times_ns)],
        lead_in_step=lead_in,
        first_step=lead_in + 2,
        end_step=end,
        gc_pauses=[],
        own_pauses=[Pause(times_ns[end], 200 * MS, "stop")],
    )
    return overhead(record, 123)


def test_each_figure_covers_its_own_steps():
    found = receipt([11, 11, 11])

    assert (found.step_ms_before, found.step_ms_during, found.step_ms_after) == (10, 12, 11)
    assert (found.longest_pause_ms, found.bytes_written) == (200, 123)


def test_a_job_that_slowed_before_the_capture_is_held_to_its_new_speed():
    found = receipt([40] * 3, before_ms=[10] * 90 + [40] * 10, during_ms=[41] * 3)

    assert (found.step_ms_before, found.step_ms_during) == (40, 41)


def test_steps_of_which_every_other_is_long_are_compared_by_their_means():
    found = receipt([], before_ms=[10, 10, 90, 10, 90] * 4, during_ms=[90, 10, 90, 10])

    assert found.step_ms_before == found.step_ms_during == 50


@pytest.mark.parametrize(
    ("after_ms", "recovered"), [([12, 12, 13], False), ([30, 10, 25], True), ([20], None)]
)
def test_only_a_slowdown_that_lasts_counts(after_ms, recovered):
    assert receipt(after_ms).recovered is recovered


def test_a_pause_over_its_budget_is_a_warning():
    found = receipt([])

    assert overrun(found, 0.15) == ["orch paused it for 0.2 s, which is over --max-pause (0.15 s)."]
    assert overrun(found, 0.2) == overrun(found, None) == []
