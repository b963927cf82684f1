"""What a node stores of a run, while the controller's orders lag behind its real ranks."""

import pytest

from orch_storage import watching
from orch_storage.store import Store
from orch_workers.monitor import node
from orch_workers.monitor.node import Monitor
from orch_workers.monitor.reports import Orders, Placement
from tests.support.live import LiveJob
from tests.support.processes import wait_for
from tests.support.service import LightJob

LAUNCH = "20260301-000000-abcdef"


class Node:
    """A monitor that looks for ranks, and stores them, only when a test says so."""

    def __init__(self, store_url):
        self.store = Store(store_url)
        self.orders = Orders(store_url=store_url, places={}, settled=set())
        self.monitor = Monitor("node", self.orders)

    def followed(self, job):
        """Each of the job's ranks by its key, as the monitor reports them."""
        reports = self.monitor.report(self.orders).ranks.items()
        return {key: one for key, one in reports if job.name in one.process.names}

    def find(self, job):
        def is_found():
            self.monitor._discover_at_s = 0
            self.monitor.discover()
            return len(self.followed(job)) == job.size

        wait_for(is_found, "the job's ranks")

    def place(self, job, ranks, settled=()):
        own = {key: one.process.rank for key, one in self.followed(job).items()}
        places = {key: Placement(LAUNCH, rank) for key, rank in own.items() if rank in ranks}
        self.orders = Orders(store_url=self.store.url, places=places, settled=set(settled))
        self.monitor.report(self.orders)

    def crash(self, job):
        job.crash(rank=1)
        wait_for(lambda: all(one.ending for one in self.followed(job).values()), "their ends")

    def save(self, job):
        """Returns whether each stored rank has ended."""
        self.monitor._save_due()
        return {
            rank.rank: rank.ending is not None
            for folder in watching.history_folders(self.store, job.name)
            for kept in watching.load_histories(self.store, folder)
            for rank in kept.ranks
        }


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "_TICK_S", 3600)
    monkeypatch.setattr(node, "_SCAN_EVERY_S", 3600)
    made = Node(str(tmp_path))
    yield made
    made.monitor.close()


@pytest.fixture
def job(own):
    with LightJob() as running:
        own.find(running)
        yield running


def test_a_runs_end_is_not_stored_without_a_rank_that_is_yet_to_be_placed(own, job):
    own.place(job, [0])
    assert own.save(job) == {0: False}

    own.crash(job)
    assert own.save(job) == {0: False}

    own.place(job, [0, 1])
    assert own.save(job) == {0: True, 1: True}


def test_a_runs_end_does_not_wait_for_another_jobs_ranks(own, job):
    with LightJob(ranks=1) as other:
        own.find(other)
        own.place(job, [0, 1])
        own.crash(job)

        assert own.save(job) == {0: True, 1: True}


def test_a_run_that_is_settled_during_a_save_loses_no_rank(own, job, monkeypatch):
    own.place(job, [0])
    own.crash(job)
    followers = own.monitor._followers
    late = next(key for key, one in own.followed(job).items() if one.process.rank == 1)
    unfound, save = followers.pop(late), watching.save_histories

    def slow_save(*args):
        followers[late] = unfound
        own.place(job, [0, 1], settled=[LAUNCH])
        save(*args)

    with monkeypatch.context() as patch:
        patch.setattr(watching, "save_histories", slow_save)
        own.save(job)

    assert own.save(job) == {0: True, 1: True}
    assert not own.followed(job)


LATE_OPTIMIZER = """
import os, sys, time, torch
model = torch.nn.Linear(2, 2)
while not os.path.exists(f"{sys.argv[1]}/go"):
    time.sleep(0.02)
torch.optim.SGD(model.parameters()).step()
raise ValueError
"""


def test_a_trainer_that_dies_before_it_is_discovered_again_is_a_trainer(own, tmp_path):
    script = tmp_path / "late.py"
    script.write_text(LATE_OPTIMIZER)
    job = LiveJob(tmp_path / "job", script=script, ranks=1)
    job.size = 1
    try:
        own.find(job)
        (job.out / "go").touch()
        wait_for(lambda: all(one.ending for one in own.followed(job).values()), "its end")
    finally:
        job.end()

    (report,) = own.followed(job).values()
    assert (report.process.does, report.process.step) == ("updates", 1)
