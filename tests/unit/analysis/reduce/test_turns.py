"""Which of a process's threads and lines are work, and which are waits."""

import pytest

from orch_analysis.reduce.turns import reduce_turns
from tests.support.sampled import MS, chrometrace, frames, scripted_rank

WORK, RECEIVE = frames("/app/job.py:1:generate"), frames("/app/job.py:2:receive")
LIB = "/usr/lib/python3.11"
GET, SELECT = frames(f"{LIB}/queue.py:1:get"), frames(f"{LIB}/selectors.py:1:select")
LOOP = frames(f"{LIB}/asyncio/base_events.py:1:run_forever")
POOL = frames(f"{LIB}/concurrent/futures/thread.py:1:_worker")
TASK = POOL + frames(f"{LIB}/concurrent/futures/thread.py:2:run")
HANDLER = frames(f"{LIB}/socketserver.py:1:process_request_thread")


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


@pytest.mark.parametrize(
    ("name", "spans", "busy_ms"),
    [
        ("loop", [(700, LOOP + SELECT), (300, LOOP + WORK)], 300),
        ("pool", [(700, POOL), (300, TASK + WORK)], 300),
        ("handler", [(700, ()), (300, HANDLER + WORK)], 300),
        ("MainThread", [(700, GET), (300, WORK)], 300),
        ("MainThread", [(1000, WORK)], 0),
        ("endless task", [(1000, TASK + WORK)], 0),
        ("bare read", [(100, POOL), (900, TASK)], 0),
        ("chores", [(100, GET), (900, WORK)], 0),
    ],
)
def test_work_on_requests_counts_beside_an_idle_model(tmp_path, name, spans, busy_ms):
    others = chrometrace(spans, tid=2, name=name)
    record = scripted_rank(tmp_path, [[(1000, GET)]], other_events=others)

    turns = reduce_turns(tmp_path, record, None)

    assert 10 * sum(not turns.places[index].may_wait for index in turns.at) == busy_ms


def test_a_handler_that_polls_does_not_hide_the_models_work(tmp_path):
    others = chrometrace([(1000, HANDLER + RECEIVE)], tid=2, name="handler")
    record = scripted_rank(tmp_path, [[(1000, WORK)]], other_events=others)

    places = reduce_turns(tmp_path, record, None).places

    assert [place.frame.function for place in places] == ["generate"]
