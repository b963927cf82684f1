import subprocess
import sys

import psutil
import pytest

from tests.support.processes import wait_for

PRELUDE = """
import multiprocessing, os, signal, threading, time
from orch.errors import InputError
from orch.offline import parallel
parallel._core_count = lambda: 3
print("started")
"""
THREADS = pytest.mark.parametrize(
    "threads", ["", "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"]
)


def output_of(tmp_path, script):
    (tmp_path / "script.py").write_text(PRELUDE + script)
    command = [sys.executable, "-u", tmp_path / "script.py"]
    first, *lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert first == "started"
    return lines


@THREADS
@pytest.mark.parametrize("count", [2, 5000])
def test_every_item_has_its_result_in_order_and_the_script_runs_once(tmp_path, count, threads):
    script = f"{threads}\nprint(parallel.map_on_cores(hex, range({count})))"
    assert output_of(tmp_path, script) == [str([hex(n) for n in range(count)])]


@THREADS
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "died"),
        ("raise InputError('bad file')", "bad file"),
    ],
)
def test_a_workers_failure_is_an_error_and_leaves_no_process(tmp_path, fault, message, threads):
    script = f"""
{threads}
def work(_):
    {fault}
try:
    parallel.map_on_cores(work, range(3))
except InputError as error:
    print(error)
print(len(multiprocessing.active_children()))
"""
    error, children = output_of(tmp_path, script)
    assert message in error and children == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ranks processes for killing")
@THREADS
def test_a_worker_is_killed_for_memory_first_and_does_not_outlive_its_parent(tmp_path, threads):
    script = f"""
{threads}
def work(parent):
    os.write(1, b"%d %s" % (os.getpid(), open("/proc/self/oom_score_adj", "rb").read()))
    os.kill(parent, signal.SIGKILL)
    time.sleep(99)
parallel.map_on_cores(work, [os.getpid()] * 2)
"""
    pid, score = output_of(tmp_path, script)[0].split()
    assert score == "1000"
    wait_for(
        lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie",
        "the worker to end",
    )
