import shutil
from pathlib import Path

import msgspec
import psutil
import pytest

from orch_analysis.reduce.digest import encode_digest
from orch_analysis.reduce.rank import add_later_steps, reduce_rank
from orch_analysis.schema.records import RANK_RECORD, RankRecord
from orch_storage import layout
from orch_workers.capture.reducer import Reducers, make_digest
from tests.support.processes import wait_for

RANK = Path(__file__).parents[3] / "fixtures" / "session-v1" / "rank-00000"


@pytest.fixture
def folder(tmp_path):
    """A rank's folder as it is when its window has just closed."""
    folder = shutil.copytree(RANK, tmp_path / RANK.name, ignore=lambda *_: [layout.DIGEST])
    record = msgspec.json.decode((folder / RANK_RECORD).read_bytes(), type=RankRecord)
    agent = record.agent
    agent.boundaries = [b for b in agent.boundaries if b.step <= agent.end_step]
    (folder / RANK_RECORD).write_bytes(msgspec.json.encode(record))
    return folder


def test_later_steps_give_the_digest_of_the_whole_record(folder):
    digest = reduce_rank(folder)
    assert digest.overhead.step_ms_after is None
    shutil.copy(RANK / RANK_RECORD, folder)

    add_later_steps(digest, folder)

    assert digest.overhead.step_ms_after > 0
    assert encode_digest(digest) == encode_digest(reduce_rank(folder))


def test_a_folder_that_cannot_be_reduced_costs_the_others_nothing(folder, tmp_path):
    (empty := tmp_path / "rank-00001").mkdir()
    reducers = Reducers(1)
    reducers.begin([empty, folder])
    shutil.copy(RANK / RANK_RECORD, tmp_path)
    (tmp_path / RANK_RECORD).replace(folder / RANK_RECORD)

    reducers.finish()

    assert (folder / layout.DIGEST).read_bytes() == make_digest(folder)
    assert not any(empty.iterdir())


def test_suspended_reducers_take_no_cpu_until_they_are_given_work(folder):
    others, reducers = set(psutil.Process().children()), Reducers(1)
    reducers.start()
    (process,) = set(psutil.Process().children()) - others

    reducers.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the reducer to stop")
    reducers.begin([folder])
    reducers.finish()

    assert (folder / layout.DIGEST).read_bytes() == make_digest(folder)
