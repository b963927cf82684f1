"""py-spy's own output, from processes that train with torch."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from orch_analysis.reduce.profiles import is_python_profile, load_profiles, summarise_profiles
from orch_analysis.reduce.stacks import reduce_stacks
from orch_analysis.schema.records import StackFile
from orch_analysis.stacks.code import activity_of
from orch_analysis.stacks.functions import top_functions, weights_of
from orch_analysis.stacks.picks import Contrast, Pick
from tests.support.sampled import record, save_record

JOB = """\
import os, sys, threading, time, torch
def decode():
    time.sleep(0.1 if sys.argv[1] == "slow" else 0.001)
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            decode()
            yield torch.ones(4)
class Model(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.01)
        return super().forward(batch)
def train():
    model = Model(4, 1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=1)):
        model(batch).sum().backward()
        if step == 1:
            print("ready", flush=True)
threading.Thread(target=train, name="loop; (not main)", daemon=True).start()
os.read(0, 1)
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """Rank 0 is healthy and rank 1 has a slow dataset. Both train off the main thread."""
    root = tmp_path_factory.mktemp("sampled")
    script = root / "job.py"
    script.write_text(JOB)
    with ExitStack() as running:
        jobs = [_start(running, script, speed) for speed in ("fast", "slow")]
        assert all(job.stdout.readline() == b"ready\n" for job in jobs)
        spies = [record(jobs[1].pid, root / "raw.txt", "-f", "raw", "--subprocesses")[0]]
        files = [[], []]
        for rank, job in enumerate(jobs):
            (root / f"rank-{rank}").mkdir()
            for role, pid in (
                ("rank", job.pid),
                ("loader", psutil.Process(job.pid).children()[0].pid),
            ):
                output = root / f"rank-{rank}" / role
                spy, origin_ns = record(pid, output, "-f", "chrometrace", "--full-filenames")
                spies.append(spy)
                files[rank].append(
                    StackFile(name=role, role=role, pid=pid, origin_ns=origin_ns, rate_hz=100)
                )
        assert all(spy.communicate() and spy.returncode == 0 for spy in spies)
    folders = [root / "rank-0", root / "rank-1"]
    records = [save_record(folders[n], n, 0, time.time_ns(), files[n]) for n in (0, 1)]
    return root, list(map(reduce_stacks, folders, records))


def _start(running, script, speed):
    command = [sys.executable, script, speed, 'a "quoted"; argument\non two lines']
    return running.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )


def test_a_slow_loader_worker_is_named_with_peers_and_without(session):
    _, (healthy, slow) = session
    for peers in [Pick(healthy)], []:
        line, *_ = Contrast([Pick(slow)], peers).in_loading()
        assert (line.location, line.role) == ("job.py:3 in decode", "loader")


def test_the_training_thread_is_found_without_an_agent(session):
    _, (healthy, slow) = session
    assert {"data_loading", "forward"} <= set(map(activity_of, weights_of(slow)))
    line, *_ = Contrast([Pick(healthy)]).in_activity("forward")
    assert line.location == "job.py:11 in forward"


def test_top_functions_keep_loader_workers_apart(session):
    rows = top_functions(session[1][1:], limit=1)
    assert [row.role for row in rows] == ["rank", "loader"]
    assert (rows[1].function, rows[1].line, rows[1].own) == ("decode", 3, True)


def test_raw_output_keeps_a_worker_with_its_process(session):
    raw = session[0] / "raw.txt"
    warnings = []
    (profile,) = load_profiles([raw], warnings)
    assert warnings == []
    assert "job.py:3 in decode" in [stack[-1].location for stack in profile.roles["loader"]]
    functions = {frame.function for stack in profile.roles["rank"] for frame in stack}
    assert "train" in functions
    assert not any("argument" in name or "not main" in name for name in functions)


def test_both_formats_are_recognised_and_summarised(session):
    root = session[0]
    for path in root / "raw.txt", root / "rank-1" / "loader":
        assert is_python_profile(path)
        rows = summarise_profiles([path]).python_functions
        assert "decode" in [row.function for row in rows if row.role == "loader"]
    assert not is_python_profile(root / "job.py")
    assert not is_python_profile(root / "rank-1" / "capture.json")
