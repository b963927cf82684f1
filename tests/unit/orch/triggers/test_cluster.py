"""Each trouble of a simulated cluster is one incident, whatever else fails."""

import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from orch_storage import layout, watching
from orch_workers.spec import SessionSpec
from orch_workers.worker import Worker
from tests.support.simulated_cluster import World
from tests.support.watching import Receiver

PAIR = ["node-0", "node-1"]


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Receiver() as running:
        yield running


@pytest.fixture
def world(tmp_path, receiver):
    return World(tmp_path, 4, receiver.url)


def stored(world):
    return watching.load_incidents(world.store, None, None)[::-1]


def states(world):
    return [(one.kind, one.closed is not None) for one in stored(world)]


def crash(world, job, error="KeyError"):
    job.crash(world.time_ns(), error)
    world.advance(10)


def test_a_slowdown_that_never_changes_stays_open_with_its_start(world, receiver):
    job = world.start("train", 1, PAIR)
    world.advance(60)
    job.is_slow, step = True, job.run.step
    world.advance(1200)

    assert states(world) == [("slowdown", False)]
    assert stored(world)[0].since_step == pytest.approx(step, abs=3)
    assert [call["text"].splitlines()[-1] for call in receiver.calls] == [
        "http://head/#incidents?job=train"
    ]


def test_a_crash_loop_is_one_incident_and_another_error_is_a_second(world, receiver):
    for error in ["KeyError"] * 6 + ["OSError"]:
        job = world.start("train", 1, PAIR)
        world.advance(20)
        crash(world, job, error)

    assert states(world) == [("crash", True), ("crash", False)]
    assert "6 times" in stored(world)[0].notes[0]
    assert len(receiver.calls) == 2


def test_a_crash_is_closed_by_its_own_restart_and_not_by_a_twins(world):
    first, twin = world.start("train", 1, PAIR), world.start("train", 2, PAIR)
    world.advance(20)
    crash(world, first)
    assert states(world) == [("crash", False)]

    crash(world, twin)
    world.start("train", 2, PAIR)
    world.advance(20)

    assert states(world) == [("crash", False), ("crash", True)]


def test_an_open_incident_behind_a_thousand_newer_ones_is_closed(world):
    job = world.start("train", 1, PAIR)
    world.advance(20)
    crash(world, job)
    (first,) = stored(world)
    for age in range(1, 1002):
        later = first.opened + timedelta(seconds=age)
        other = replace(first, id=layout.new_session_id(later), job="other", closed=later)
        watching.save_incident(world.store, other)
    world.restart_controller()
    world.start("train", 1, PAIR)
    world.advance(20)

    assert stored(world)[0].closed
    assert len(world.watcher.incidents.all()) < 300


def test_one_jobs_unwritable_folder_holds_up_no_incident(world):
    world.store.refused = "team/locked/"
    jobs = [world.start(name, 1, PAIR) for name in ("locked", "open")]
    world.advance(20)
    for job in jobs:
        crash(world, job)
    archive = world.controller.archive
    assert [one.job for one in stored(world)] == ["locked", "open"]
    assert [one.job for one in archive.search(job="open")] == ["open"]

    world.store.refused = None
    world.advance(40)

    assert [one.incident for one in archive.search(job="locked")] == [stored(world)[0].id]


def test_a_controller_that_dies_as_its_message_arrives_leaves_none_to_send_again(world, receiver):
    marks = []

    class Calls(list):
        def append(self, call):
            marks.append(stored(world)[0].is_announced)

    receiver.calls = Calls()
    job = world.start("train", 1, PAIR)
    world.advance(20)
    crash(world, job)

    assert marks == [True]


def test_a_session_asks_only_the_nodes_of_its_job(world, monkeypatch):
    world.start("train", 1, PAIR)
    world.start("other", 2, ["node-2", "node-3"])
    world.advance(10)
    asked, call_each = [], world.call_each

    def noting(method, args_by_node, *rest):
        asked.extend(args_by_node if method is Worker.ranks else ())
        return call_each(method, args_by_node, *rest)

    monkeypatch.setattr(world, "call_each", noting)
    world.start("new", 3, PAIR)

    assert list(world.controller.select(SessionSpec(job="train")).ranks) == [0, 1]
    assert asked == PAIR
    assert list(world.controller.select(SessionSpec(job="new")).ranks) == [0, 1]


def fail_something(world, rng):
    """Take the controller, a worker or the store away for a while."""
    part, node = rng.choice(["controller", "worker", "store", None]), rng.choice(world.nodes())
    if part == "controller":
        world.controller = None
    elif part == "worker":
        world.stop_worker(node)
    elif part == "store":
        world.store.refused = ""
    world.advance(rng.choice([4, 20, 60]))
    world.store.refused = None
    if part == "controller":
        world.restart_controller()
    elif part == "worker":
        world.by_name[node].restart()
    world.advance(10)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_every_trouble_is_found_exactly_once(world, receiver, seed):
    rng, expected = random.Random(seed), []
    names = ["twin", "twin", "solo"]
    jobs = [
        world.start(name, port, rng.sample(world.nodes(), 2)) for port, name in enumerate(names)
    ]
    world.advance(90)
    for number in range(6):
        job = rng.choice(jobs)
        if rng.random() < 0.5:
            expected.append(("slowdown", job.name))
            for job.is_slow in (True, False):
                fail_something(world, rng)
                world.advance(90)
            continue
        expected.append(("crash", job.name))
        for _ in range(rng.choice([1, 3])):
            job.crash(world.time_ns(), f"{'ABCDEF'[number]}Error")
            world.advance(2)
            fail_something(world, rng)
            jobs[job.port] = job = world.start(job.name, job.port, rng.sample(world.nodes(), 2))
            world.advance(60)
    world.advance(60)

    incidents = stored(world)
    assert [(one.kind, one.job) for one in incidents] == expected
    assert [one.id for one in incidents if not one.closed] == []
    # While its worker is away, the slow rank cannot be named.
    assert {tuple(one.findings[0].ranks) for one in incidents} - {()} == {(1,)}
    assert [call["incident"]["id"] for call in receiver.calls] == [one.id for one in incidents]
