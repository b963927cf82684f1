import pytest

from orch_analysis.history.endings import outcome
from orch_analysis.schema.hang import Raised
from orch_analysis.schema.records import HardwareError
from orch_analysis.schema.watch import Ending, Pulse

FRAMES = [("/job/train.py", "<module>", 9), ("/job/train.py", "decode", 5)]
PEER = "RuntimeError", "[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed"


def ended(at_s, code, *raised, exits=False, host_bytes=10**9, frames=FRAMES, **facts):
    pulse = Pulse(
        time_ns=10**18,
        step=40,
        boundaries=[],
        frames=frames,
        timeout_s=100,
        world_size=facts.pop("world_size", None),
        host_bytes=host_bytes,
        is_exiting=exits or bool(raised),
        raised=Raised(name=raised[0], message=raised[1], frames=FRAMES) if raised else None,
    )
    facts = {"had_launcher": True, "was_out_of_memory": False} | facts
    return Ending(time_ns=10**18 + int(at_s * 1e9), pulse=pulse, exit_code=code, **facts)


def judged(*endings, nodes="aaaa", running=()):
    return outcome(dict(enumerate(endings)), dict(enumerate(nodes)), running)


@pytest.mark.parametrize(
    ("endings", "title"),
    [
        (
            [ended(0.3, 1, *PEER), ended(0, 1, "KeyError", "x")],
            "Rank 1 raised KeyError at step 40.",
        ),
        ([ended(0, 1, *PEER), ended(2, -15, "KeyError", "x")], "Rank 1 raised KeyError"),
        ([ended(0, 1, "KeyError", "x"), ended(0.1, 1, "KeyError", "y")], "Ranks 0, 1 raised"),
        ([ended(0, -15), ended(0.01, -9)], "Rank 1 was ended by SIGKILL just after step 40."),
        ([ended(0.1, None), ended(0, -9)], "Rank 1 was ended by SIGKILL"),
        ([ended(0.1, 1, *PEER), ended(0, None)], "Rank 1 died"),
        ([ended(0.1, 1, *PEER), ended(0, -15)], "Rank 1 was ended by SIGTERM"),
        ([ended(0.1, -15), ended(0, 1)], "Rank 1 exited with status 1"),
        ([ended(0.1, -15), ended(0, None, exits=True)], "Rank 1 left the job early"),
        ([ended(0.1, -15), ended(0, None)], "Rank 1 died"),
        ([ended(0, -6), ended(0.05, -9)], "Rank 1 was ended by SIGKILL"),
        ([ended(0.1, -15), ended(0, -11)], "Rank 1 was ended by SIGSEGV"),
        ([ended(0.1, -15), ended(0, 3, exits=True)], "Rank 1 exited with status 3"),
        ([ended(0, 0, exits=True), ended(9, 1, "OSError", "disk")], "Rank 1 raised OSError"),
        ([ended(1, 1, *PEER), ended(0, 0, exits=True)], "Rank 1 left the job early"),
        (
            [ended(0, 1, *PEER), ended(0, 1, "DistBackendError", "")],
            "The job failed in a collective",
        ),
        (
            [ended(0, -9, was_out_of_memory=True, host_bytes=n) for n in (10**9, 10**10)],
            "Rank 1 was killed for lack of memory",
        ),
    ],
)
def test_a_crash_names_the_rank_that_went_first(endings, title):
    crash = judged(*endings).crash

    assert crash.title.startswith(title)
    assert (crash.cause, crash.since_step) == ("crash", 40)


@pytest.mark.parametrize(
    ("endings", "verb"),
    [
        ([ended(0, 0, exits=True), ended(50, 0, exits=True)], "finished"),
        ([ended(0, 0, exits=True), ended(50, None, exits=True)], "ended at"),
        ([ended(0, 0, exits=True), ended(0, None)], "ended at"),
        ([ended(0, 0, exits=True), ended(0, -6, exits=True)], "ended at"),
        ([ended(0, 0, "ValueError", "left by an earlier cell")], "finished"),
        ([ended(0, -15), ended(0.01, None)], "was stopped"),
        ([ended(0, -15), ended(30, -9)], "was stopped"),
        ([ended(0, -9), ended(0.01, -9)], "was stopped"),
        ([ended(0, -9, had_launcher=False), ended(0.01, None)], "was stopped"),
        ([ended(0, 143, exits=True), ended(2, 143, exits=True)], "was stopped"),
        ([ended(0, -2, "KeyboardInterrupt", ""), ended(0.5, -15)], "was stopped"),
        (
            [ended(0, -15), ended(1, 1, "RuntimeError", "DataLoader worker is killed")],
            "was stopped",
        ),
        ([ended(0, 1, is_actor=True), ended(0.2, 1, is_actor=True)], "was stopped"),
        ([ended(0, None, was_seen=False)], "ended unseen"),
    ],
)
def test_a_job_that_ends_as_a_whole_has_not_crashed(endings, verb):
    found = judged(*endings)

    assert found.findings == []
    assert found.sentence.startswith(f"It {verb}")


def test_nodes_may_be_stopped_a_moment_apart_but_not_left_running():
    assert judged(ended(0, -15), ended(0.5, 1, *PEER), nodes="ab").crash is None
    assert judged(ended(0, -15), nodes="ab", running=[1]).crash.ranks == [0]


def test_a_kill_gives_the_last_stack_and_memory_and_rules_out_the_oom_killer():
    crash = judged(ended(0.5, -9), ended(0.6, -15)).crash

    assert crash.location == "train.py:5 in decode"
    assert crash.evidence[1:] == [
        "Its last stack, from 0.5 s before, innermost first: train.py:5 in decode, "
        "train.py:9 in <module>.",
        "It last held 1.00 GB of host memory.",
        "The kernel killed nothing for lack of memory at that time.",
        "Rank 1 ended afterwards.",
    ]


def test_the_ranks_that_the_watchdog_aborts_only_waited():
    waiting = [FRAMES[0], ("/site-packages/torch/distributed/distributed_c10d.py", "all_reduce", 1)]
    aborted = ended(0, -6, frames=waiting, still_s=160)

    crash = judged(aborted, ended(0.1, -15, still_s=160), aborted).crash

    assert (crash.cause, crash.ranks, crash.location) == ("hang", [1], "train.py:5 in decode")


def test_ranks_whose_node_left_no_record_are_named_and_not_those_that_were_stopped():
    crash = judged(ended(0, 1, *PEER, world_size=4), ended(0.2, -15)).crash

    assert (crash.ranks, crash.confidence) == ([2, 3], "low")


@pytest.mark.parametrize(("kind", "causes"), [("Xid 79", ["hardware"]), ("Xid 43", [])])
def test_a_node_is_to_be_drained_unless_the_job_can_cause_its_error(kind, causes):
    errors = [HardwareError(time_ns=0, device="GPU 3", kind=kind, count=1)]

    crash, *more = judged(ended(1, 1, *PEER), ended(0, -6, hardware=errors), nodes="ab").findings

    assert f"{kind} on GPU 3" in crash.evidence[-1]
    assert [one.cause for one in more] == causes
    assert all(one.advice.startswith("Drain node b") for one in more)
