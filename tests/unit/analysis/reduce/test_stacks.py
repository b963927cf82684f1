import gzip

import pytest

from orch_analysis.causes.data_loading import DATA_LOADING
from orch_analysis.export.flame import digest_tree
from orch_analysis.reduce.stacks import Interval, reduce_stacks
from orch_analysis.schema.records import Pause
from orch_analysis.stacks.code import framework_of
from orch_analysis.stacks.functions import weights_of
from orch_analysis.stacks.picks import Contrast, Pick
from tests.support.sampled import MS, SITE, chrometrace, frames, scripted_rank

MAIN = "/app/train.py:9:main"
WORK = frames(MAIN, "/app/model.py:4:attend", f"{SITE}/torch/nn/functional.py:1:linear")
SLOW = frames(MAIN, "/app/log.py:52:report", "/usr/lib/python3.11/json/encoder.py:1:encode")
WAIT = frames(MAIN, f"{SITE}/torch/distributed/distributed_c10d.py:1:all_reduce")
HEALTHY = [(50, WORK), (2, SLOW), (28, WAIT)]
FAULTY = [(50, WORK), (30, SLOW)]


def digest_of(folder, steps, intervals=None, **options):
    return reduce_stacks(folder, scripted_rank(folder, steps, **options), intervals)


def name_line(culprits, peers=(), lost_ms=0):
    return next(iter(Contrast(culprits, peers).in_activity(None, lost_ms)), None)


def test_the_line_is_the_excess_and_not_the_busiest(tmp_path):
    slow, healthy = digest_of(tmp_path / "a", [FAULTY] * 4), digest_of(tmp_path, [HEALTHY] * 4)
    line = name_line([Pick(slow)], [Pick(healthy)])
    assert (line.location, line.leaf) == ("log.py:52 in report", "encoder.py:1 in encode")
    assert (line.ms, line.share) == (pytest.approx(28), 1)
    assert name_line([Pick(slow)]).location == "model.py:4 in attend"
    assert name_line([Pick(healthy)], [Pick(healthy)]) is None


def test_a_fault_that_moves_between_ranks(tmp_path):
    first = digest_of(tmp_path / "a", [FAULTY, HEALTHY] * 2)
    second = digest_of(tmp_path / "b", [HEALTHY, FAULTY] * 2)
    line = name_line(
        [Pick(first, [0, 2]), Pick(second, [1, 3])], [Pick(first, [1, 3]), Pick(second, [0, 2])]
    )
    assert (line.location, line.ms) == ("log.py:52 in report", pytest.approx(28))


def test_intervals_cut_and_label_the_samples(tmp_path):
    digest = digest_of(tmp_path, [FAULTY], [Interval(40 * MS, 60 * MS, 0, "middle")])
    assert weights_of(digest, labels=["middle"]) == {WORK: 10 * MS, SLOW: 10 * MS}
    assert not weights_of(digest, labels=["other"])


def test_orchs_own_time_and_other_threads_are_left_out(tmp_path):
    agent = frames(MAIN, "/tmp/x/orch_agent/agent.py:1:step", f"{SITE}/torch/profiler/a.py:1:stop")
    digest = digest_of(
        tmp_path,
        [[(50, WORK), (10, agent)]],
        own_pauses=[Pause(10 * MS, 5 * MS, "start")],
        other_events=chrometrace([(60, WAIT)], tid=2, name="helper"),
    )
    assert weights_of(digest) == {WORK: 45 * MS}


def test_a_cut_off_file_keeps_its_start(tmp_path):
    record = scripted_rank(tmp_path, [FAULTY] * 500)
    path = tmp_path / record.stacks[0].name
    path.write_bytes(path.read_bytes()[:-1000])
    digest = reduce_stacks(tmp_path, record)
    assert 100 < len(digest.steps) < 500
    assert digest.warnings[0].startswith(path.name)


def test_samples_with_no_times_count_for_the_whole_window(tmp_path):
    record = scripted_rank(tmp_path, [FAULTY])
    (tmp_path / record.stacks[0].name).write_bytes(gzip.compress(b"f (/app/a.py:1) 7\n"))
    assert weights_of(reduce_stacks(tmp_path, record)) == {frames("/app/a.py:1:f"): 7 * MS}


def test_the_tree_sets_a_rank_beside_its_peers(tmp_path):
    root = digest_tree([digest_of(tmp_path / "a", [FAULTY])], [digest_of(tmp_path, [HEALTHY])])
    shares = [(n.function, n.share, n.peers_share, n.own) for n in root.children[0].children]
    assert shares == [("attend", 0.625, 0.625, True), ("report", 0.375, 0.025, True)]


def test_a_busy_line_that_leads_by_chance_is_not_named(tmp_path):
    # 30 samples more in 1,000 is chance, and 20 in a line that the peer never runs is not.
    healthy = digest_of(tmp_path, [[(100, WORK)]] * 10)
    slow = digest_of(tmp_path / "a", [[(103, WORK), (2, SLOW)]] * 10)
    assert name_line([Pick(slow)], [Pick(healthy)]).location == "log.py:52 in report"
    unlucky = digest_of(tmp_path / "b", [[(103, WORK)]] * 10)
    assert name_line([Pick(unlucky)], [Pick(healthy)]) is None


def test_a_loss_that_the_trace_proves_goes_to_the_only_line_that_can_hold_it(tmp_path):
    # The peer runs the same line, and at this rate the samples alone cannot tell 60 ms from 30.
    slow, healthy = (digest_of(tmp_path / str(ms), [[(ms, SLOW)]] * 8) for ms in (60, 30))
    slow.rate_hz = healthy.rate_hz = 40
    picks = [Pick(slow)], [Pick(healthy)]

    assert name_line(*picks) is None
    assert name_line(*picks, lost_ms=30).location == "log.py:52 in report"
    assert name_line(*picks, lost_ms=5) is None


def test_under_a_framework_its_deepest_frame_is_named_with_its_package(tmp_path):
    loop = frames(MAIN, f"{SITE}/transformers/trainer.py:20:train")
    collating = (*loop, *frames(f"{SITE}/transformers/data/data_collator.py:7:pad"))
    copying = (*collating, *frames(f"{SITE}/torch/_tensor.py:1:__iter__"))
    slow = digest_of(tmp_path, [[(50, copying)]] * 4)
    assert name_line([Pick(slow)]).location == "transformers/data/data_collator.py:7 in pad"
    assert "`dataloader_num_workers`" in DATA_LOADING.advice_for(framework_of(slow.frames))
