"""What every sampler promises."""

import threading
import time

import psutil
import pytest

from orch_workers.samplers import outside
from orch_workers.samplers.outside import SAMPLERS, OutsideSamplers
from tests.support.processes import wait_for

pytestmark = pytest.mark.usefixtures("driver")


def files(site):
    return [path for path in site.folder.parent.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_writes_whole_files_and_leaves_nothing_running(site, name):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    sampler = SAMPLERS[name](site)

    sampler.start()
    time.sleep(0.3)
    results = sampler.stop()

    assert {rank: result.status for rank, result in results.items()} == {0: "ok", 1: "ok"}
    assert files(site)
    assert all(path.stat().st_size and not path.name.startswith(".") for path in files(site))
    assert set(psutil.Process().children()) <= children
    wait_for(lambda: set(threading.enumerate()) <= threads, "its threads to end")


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_rank_that_exits_costs_the_others_nothing(site, sleepers, name):
    sampler = SAMPLERS[name](site)

    sampler.start()
    sleepers[0].kill()
    sleepers[0].wait()
    results = sampler.stop()

    assert results[1].status == "ok"
    assert results[0].status == "ok" or results[0].reason


def test_one_sampler_failing_stops_no_other(site, monkeypatch):
    def broken(site):
        raise RuntimeError("out of luck")

    monkeypatch.setitem(outside.SAMPLERS, "pyspy", broken)
    samplers = OutsideSamplers(site)

    samplers.start()
    results = samplers.stop()[0]

    assert {name: result.status for name, result in results.items()} == {
        "pyspy": "failed",
        "nvml": "ok",
        "system": "ok",
    }
    assert results["pyspy"].reason == "out of luck"
