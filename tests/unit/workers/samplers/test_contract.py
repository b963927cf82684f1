"""What every sampler in the registry promises."""

import dataclasses
import threading
import time

import msgspec
import psutil
import pytest

from orch_analysis.reduce.metrics import decode_node_digest
from orch_analysis.schema import records
from orch_workers.capture.recording import OutsideSamplers
from orch_workers.capture.reducer import make_digest
from orch_workers.samplers.registry import SAMPLERS
from orch_workers.samplers.table import BIT_MASK
from orch_workers.spec import SessionSpec
from tests.support.processes import wait_for

OUTSIDE = [name for name, kind in SAMPLERS.items() if not kind.runs_in_rank]


def files(site):
    return [path for path in site.folder.parent.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_can_be_asked_for_and_declares_only_what_exists(name):
    kind = SAMPLERS[name]

    assert SessionSpec(job="train", samplers=name).active_samplers == [kind]
    assert {kind.needed_by_option, kind.excludes_option} <= {None, *SessionSpec.model_fields}
    assert kind.excludes_sampler in (None, *SAMPLERS)
    assert bool(kind.columns) <= bool(kind.reduce) <= bool(kind.files)
    others = [other for other in SAMPLERS.values() if other is not kind]
    assert not any(set(kind.columns) & set(other.columns) for other in others)


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", OUTSIDE)
def test_it_writes_its_declared_files_whole_and_leaves_nothing_running(site, name):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    sampler = SAMPLERS[name].make(site)

    sampler.start()
    time.sleep(0.3)
    results = sampler.stop()

    assert {rank: result.status for rank, result in results.items()} == {0: "ok", 1: "ok"}
    declared = [set(site.folder.parent.glob(f"*/{pattern}")) for pattern in SAMPLERS[name].files]
    assert declared and all(declared)
    assert set(files(site)) == set().union(*declared)
    assert all(path.stat().st_size and not path.name.startswith(".") for path in files(site))
    assert set(psutil.Process().children()) <= children
    wait_for(lambda: set(threading.enumerate()) <= threads, "its threads to end")


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", [name for name in OUTSIDE if SAMPLERS[name].columns])
def test_its_declared_columns_reach_the_digest(site, name):
    sampler = SAMPLERS[name].make(site)

    site.record.start_ns = time.time_ns()
    sampler.start()
    sampler.stop()
    site.record.end_ns = time.time_ns()
    (site.folder / records.NODE_RECORD).write_bytes(msgspec.json.encode(site.record))
    digest = decode_node_digest(make_digest(site.folder))

    reduced = {*digest.summary.metrics, *(c for gpu in digest.gpus.values() for c in gpu.values)}
    assert reduced == set(SAMPLERS[name].columns) - {BIT_MASK}


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_rank_that_exits_costs_the_others_nothing(site, sleepers, name):
    sampler = SAMPLERS[name].make(site)

    sampler.start()
    sleepers[0].kill()
    sleepers[0].wait()
    # py-spy says that it has attached just before it can be stopped cleanly.
    time.sleep(0.3)
    results = sampler.stop()

    assert results[1].status == "ok"
    assert results[0].status == "ok" or results[0].reason


@pytest.mark.usefixtures("driver")
def test_one_sampler_failing_is_logged_and_stops_no_other(site, caplog):
    def broken(site):
        raise RuntimeError("out of luck")

    site.session_id = "ours"
    site.samplers = [dataclasses.replace(SAMPLERS["pyspy"], make=broken)]
    site.samplers += [SAMPLERS["nvml"], SAMPLERS["system"]]
    samplers = OutsideSamplers(site)

    samplers.start()
    results = samplers.stop()[0]

    assert {name: result.status for name, result in results.items()} == {
        "pyspy": "failed",
        "nvml": "ok",
        "system": "ok",
    }
    assert results["pyspy"].reason == "out of luck"
    assert caplog.messages == ["session ours: the pyspy sampler failed"]
