import subprocess
import sys

import pytest

# Only a process with one thread forks, and pytest's may have several.
PRELUDE = """
import os, signal
from orch.errors import InputError
from orch.offline import parallel
parallel._core_count = lambda: 3
parent = os.getpid()
"""


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("count", [2, 5000])
def test_every_item_has_its_result_in_order(count):
    script = f"print(parallel.map_on_cores(lambda n: -n, range({count})))"
    assert output_of(script) == f"{[-n for n in range(count)]}\n"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "died"),
        ("raise InputError('bad file')", "bad file"),
    ],
)
def test_a_childs_failure_is_an_error_and_leaves_no_process(fault, message):
    script = f"""
began, begin = os.pipe()
def work(_):
    if os.getpid() == parent:
        return os.read(began, 1)
    os.write(begin, b"...")
    {fault}
try:
    parallel.map_on_cores(work, range(3))
except InputError as error:
    print(error)
try:
    os.wait()
except ChildProcessError:
    print("no children")
"""
    error, children = output_of(script).splitlines()
    assert message in error and children == "no children"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ranks processes for killing")
def test_a_child_is_killed_for_memory_before_its_parent():
    script = """
began, begin = os.pipe()
def work(_):
    if os.getpid() == parent:
        os.read(began, 1)
    else:
        os.write(begin, b"...")
        print(open("/proc/self/oom_score_adj").read(), flush=True)
parallel.map_on_cores(work, range(3))
"""
    assert set(output_of(script).split()) == {"1000"}
