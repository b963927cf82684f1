"""A process that knows nothing of torch or orch, profiled from outside."""

import io
import secrets
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orch
from tests.support.live import JOBS
from tests.support.processes import wait_for

SYSTEM_FIELDS = (
    *("cpu_pct", "memory_available_bytes", "disk_used_pct", "disk_iops"),
    *("disk_read_bytes_per_s", "disk_write_bytes_per_s"),
    *("network_sent_bytes_per_s", "network_received_bytes_per_s"),
)


@pytest.fixture(scope="module")
def plain():
    command = [sys.executable, str(JOBS / "plain.py"), secrets.token_hex(8)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        assert process.poll() is None
        process.kill()


def leaves(session):
    return orch.load_stacks(session).report(rows=None).tables[0].leaves


def share_pct(session, function):
    return sum(leaf.share_pct for leaf in leaves(session) if leaf.function == function)


def test_by_pid_with_idle_time_and_a_chosen_rate(plain, client):
    session = client.profile(pids=[plain.pid], duration_s=1.5, rate_hz=200)

    assert session.status == "complete"
    assert share_pct(session, "rest") > 0
    assert share_pct(session, "crunch") > 0
    assert b'"rate_hz":200' in session.read("rank-00000/capture.json")
    assert session.summary.ranks[0].process.rss_bytes > 1 << 20


def test_by_pattern_with_only_samples_that_hold_the_gil(plain, client):
    session = client.profile(match=f"plain.py*{plain.args[-1]}", duration_s=1.5, gil=True)

    assert len(session.summary.ranks) == 1
    assert share_pct(session, "crunch") > 80


def test_native_frames(plain, client):
    session = client.profile(pids=[plain.pid], duration_s=1.5, native=True, rate_hz=20)

    assert any("sleep" in leaf.function or "libc" in leaf.file for leaf in leaves(session))


def test_a_program_that_is_not_python_gets_metrics(client):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        session = client.profile(pids=[process.pid], duration_s=0.3)

    assert session.status == "complete"
    assert session.summary.ranks[0].process.cpu_pct == 0


def test_metrics_reach_the_store_while_they_run_as_points_of_several_samples(plain, client):
    options = {"samplers": "system", "interval_s": 0.1, "samples_per_point": 5}
    with client.start(pids=[plain.pid], **options) as session:
        wait_for(lambda: list(Path(session.url).glob("node-*/system-*.parquet")), "a stored table")
        assert session.progress().status == "running"

    parts = [key for key in session.files if "/system-" in key]
    points = [
        row for key in parts for row in pq.read_table(io.BytesIO(session.read(key))).to_pylist()
    ]
    assert session.status == "complete"
    assert len(points) >= 2
    assert all(point["interval_ns"] >= 5 * 0.1e9 for point in points[:-1])
    for point in points:
        assert set(SYSTEM_FIELDS) <= point.keys()
        least, mean, most = (point[f"memory_available_bytes{end}"] for end in ("_min", "", "_max"))
        assert least - 1 <= mean <= most + 1
