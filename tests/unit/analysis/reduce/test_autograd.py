from orch_analysis.reduce.stacks import reduce_stacks
from orch_analysis.stacks.functions import weights_of
from tests.support.sampled import MS, SITE, chrometrace, frames, scripted_rank

MAIN = "/app/train.py:9:<module>"
FORWARD = frames(MAIN, "/app/model.py:4:attend")
BACKWARD = frames(MAIN, f"{SITE}/torch/autograd/graph.py:1:_engine_run_backward")
HOOK = frames("/app/hooks.py:7:clip")
LOGGER = frames("/usr/lib/python3.11/threading.py:1:_bootstrap", "/app/log.py:3:flush")


def times_ms(folder, step, other_events=()):
    digest = reduce_stacks(folder, scripted_rank(folder, [step], other_events=other_events))
    return {stack: round(time_ns / MS, -1) for stack, time_ns in weights_of(digest).items()}


def test_what_autograds_thread_runs_is_put_under_backward(tmp_path):
    others = chrometrace([(20, HOOK), (30, ()), (40, HOOK), (10, ())], tid=2, name="Dummy-1")
    others += chrometrace([(100, LOGGER)], tid=3, name="logger")

    assert times_ms(tmp_path, [(30, FORWARD), (70, BACKWARD)], others) == {
        FORWARD: 30,
        BACKWARD: 30,
        BACKWARD + HOOK: 40,
    }


def test_time_under_one_of_the_agents_wrappers_is_the_jobs(tmp_path):
    wrapped = FORWARD + frames("/agents/orch_agent/patches.py:80:pass_through")

    assert times_ms(tmp_path, [(50, wrapped)]) == {FORWARD: 50}
    assert times_ms(tmp_path, [(50, wrapped), (10, wrapped[-1:])]) == {FORWARD: 50}
