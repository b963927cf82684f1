import pytest

from orch_analysis.schema.stacks import Frame
from orch_analysis.stacks.code import UserCode, activity_of
from tests.support.sampled import SITE, frames

MAIN = "/app/train.py:1:<module>"
CALL = f"{SITE}/torch/nn/modules/module.py:1:_call_impl"
FETCH = f"{SITE}/torch/utils/data/_utils/fetch.py:1:fetch"
BACKWARD = f"{SITE}/torch/autograd/graph.py:1:_engine_run_backward"


@pytest.mark.parametrize(
    "library",
    [
        f"{SITE}/unheard_of/a.py",
        "/usr/lib/python3/dist-packages/yaml/loader.py",
        "/usr/lib/python3.12/json/decoder.py",
        "C:\\Python311\\Lib\\json\\decoder.py",
        "/src/pytorch/torch/nn/functional.py",
        "/tmp/torchinductor_me/ab/cab.py",
        "/tmp/orch-1/orch_agent/agent.py",
        "<frozen importlib._bootstrap>",
        "<eval_with_key>.3",
        "libtorch_cpu.so",
        "torch/nn/functional.py",
        "threading.py",
    ],
)
def test_library_code_is_passed_over(library):
    stack = frames(MAIN, f"{library}:5:f")
    assert UserCode([stack]).deepest(stack) == stack[0]


@pytest.mark.parametrize(
    "stack",
    [
        [MAIN, "/home/me/torch/experiments/data.py:5:mine", f"{SITE}/PIL/Image.py:1:open"],
        ["/usr/lib/python3.11/runpy.py:1:run", f"{SITE}/lab/a.py:5:mine", f"{SITE}/other/b.py:1:f"],
        ["/env/bin/lab:1:<module>", f"{SITE}/click/core.py:1:main", f"{SITE}/lab/a.py:5:mine"],
        [MAIN, FETCH, f"{SITE}/lab/data.py:5:mine", f"{SITE}/other/codec.py:1:f"],
        [MAIN, "/app/a.py:5:mine", CALL, f"{SITE}/transformers/modeling.py:1:forward"],
    ],
)
def test_the_users_code_is_found_even_when_installed(stack):
    assert UserCode([frames(*stack)]).deepest(frames(*stack)).function == "mine"


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ([FETCH, CALL], "data_loading"),
        ([BACKWARD, CALL], "backward"),
        ([f"{SITE}/torch/optim/lbfgs.py:1:step", CALL], "forward"),
        ([f"{SITE}/torch/optim/adam.py:1:step"], "optimizer"),
        ([CALL, f"{SITE}/torch/distributed/distributed_c10d.py:1:recv"], "communication"),
        (["/app/optim/log.py:1:backward"], "python"),
    ],
)
def test_activity(stack, expected):
    assert activity_of(frames(MAIN, *stack)) == expected


def test_a_generator_that_has_lost_its_callers_is_named_for_the_function_around_it():
    stack = (Frame("Reader.parse.<locals>.<genexpr>", "/app/a.py", 4),)

    assert UserCode([stack]).reported_frame(stack) == Frame("Reader.parse", "a.py", 4)
