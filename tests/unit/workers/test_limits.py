import os

import pytest

from orch_workers.capture import reducer
from orch_workers.host import limits


@pytest.mark.parametrize(
    ("files", "free_gib", "count"),
    [
        ({"cpu.max": "max 100000"}, 999, 32),
        ({"cpu.max": "350000 100000"}, 999, 4),
        ({"cpu.cfs_quota_us": "200000\n", "cpu.cfs_period_us": "100000\n"}, 999, 2),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 3, 3),
        ({}, 0, 1),
    ],
)
def test_reducers_fit_the_cgroup_of_a_node_with_128_cores(
    tmp_path, monkeypatch, files, free_gib, count
):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr("orch_agent.cgroups.folders", lambda _: [("cpu.max" in files, tmp_path)])
    monkeypatch.setattr(limits, "free_bytes", lambda: free_gib << 30)

    assert reducer.how_many_at_once() == count
