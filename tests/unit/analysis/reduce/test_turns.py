"""Which of a process's lines are waits, where only the kernel shows that."""

import pytest

from orch_analysis.reduce.turns import reduce_turns
from tests.support.sampled import MS, frames, scripted_rank

WORK, RECEIVE = frames("/app/job.py:1:generate"), frames("/app/job.py:2:receive")


@pytest.mark.parametrize(
    ("reads_ms", "waits"),
    [({740, 760, 0, 20}, ["receive"]), ({100, 300, 500, 740}, []), (set(), [])],
    ids=["half of its looks", "spread evenly", "none"],
)
def test_a_short_bare_read_is_the_line_on_which_the_reads_gather(tmp_path, reads_ms, waits):
    record = scripted_rank(tmp_path, [[(700, WORK), (100, RECEIVE)]] * 6)
    for at_ms in range(0, 4800, 20):
        state = "reading" if at_ms % 800 in reads_ms else "asleep"
        record.thread_states.setdefault(state, []).append((at_ms + 5) * MS)

    places = reduce_turns(tmp_path, record, None).places

    assert [place.frame.function for place in places if place.may_wait] == waits
