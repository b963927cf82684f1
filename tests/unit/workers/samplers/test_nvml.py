"""The NVML sampler, through the real pynvml and a stand-in for NVIDIA's library."""

import os
import time

import msgspec
import pytest

from orch_analysis.reduce.metrics import reduce_node
from orch_analysis.schema import records
from orch_workers.samplers import system
from orch_workers.samplers.gpus import COUNTERS
from orch_workers.samplers.nvml import NvmlSampler
from tests.support.nvml import FIRST_GPU, SECOND_GPU, counters_of
from tests.support.processes import wait_for


@pytest.fixture
def gpus(site, sleepers, driver, monkeypatch):
    monkeypatch.setenv("FAKE_NVML_PID", f"{sleepers[0].pid},{os.getpid()}")
    monkeypatch.setenv("FAKE_NVML_COUNTERS", counters_of("llm-large"))
    sampler = NvmlSampler(site)
    site.record.start_ns = time.time_ns()
    sampler.start()
    wait_for(lambda: len(sampler.table.recent) >= 10, "five samples")
    sampler.stop()
    site.record.end_ns, site.record.steps = site.record.start_ns + 360_000_000, 4
    (site.folder / records.NODE_RECORD).write_bytes(msgspec.json.encode(site.record))
    return {gpu.uuid: gpu for gpu in reduce_node(site.folder).summary.gpus}


@pytest.mark.parametrize("driver", [(), ("-DOLD_DRIVER",)], indirect=True)
def test_readings_are_in_their_units(gpus):
    means = {name: spread.mean for name, spread in gpus[FIRST_GPU].metrics.items()}

    assert {name: means[name] for name in means.keys() - COUNTERS} == {
        "utilization_pct": 87,
        "memory_used_bytes": 60 << 30,
        "memory_free_bytes": 20 << 30,
        "power_w": 250,
        "temperature_c": 71,
        "sm_clock_mhz": 1200,
        "memory_clock_mhz": 2600,
    }


def test_a_field_that_is_refused_is_null_with_its_reason(gpus):
    gpu = gpus[SECOND_GPU]

    assert gpu.metrics["utilization_pct"] is None
    assert gpu.unavailable["utilization_pct"] == "Insufficient Permissions"
    assert gpu.metrics["power_w"].mean == 60


def test_performance_counters_are_read_where_the_gpu_has_them(gpus):
    metrics = gpus[FIRST_GPU].metrics

    assert 95 < metrics["busy_pct"].mean <= 100
    assert 25 < metrics["tensor_pct"].mean < 45 < metrics["sm_busy_pct"].mean
    assert metrics["fp32_pct"].mean < 5
    assert {gpus[SECOND_GPU].metrics[name] for name in COUNTERS} == {None}
    assert gpus[SECOND_GPU].unavailable["tensor_pct"] == "Not Supported"


def test_another_users_process_on_the_gpu_has_no_name_or_pid(monkeypatch, request):
    monkeypatch.setattr(system, "scope_of", lambda pid, pod: "someone else")

    (other,) = request.getfixturevalue("gpus")[FIRST_GPU].other_processes

    assert (other.pid, other.memory_bytes) == (0, 5 << 30)
    assert "another user" in other.name


def test_other_processes_are_listed_only_where_the_ranks_can_be_told_from_them(gpus):
    (other,) = gpus[FIRST_GPU].other_processes

    assert (other.pid, other.memory_bytes) == (os.getpid(), 5 << 30)
    assert gpus[SECOND_GPU].other_processes is None
    assert "namespace" in gpus[SECOND_GPU].unavailable["other_processes"]


def test_energy_comes_from_the_counter_or_else_from_power(gpus):
    hours = 0.0001

    assert gpus[FIRST_GPU].energy_wh == pytest.approx(300 * hours, rel=0.1)
    assert gpus[SECOND_GPU].energy_wh == pytest.approx(60 * hours)
    assert gpus[SECOND_GPU].energy_wh_per_step == pytest.approx(15 * hours)


@pytest.mark.parametrize("driver", [(), ("-DOLD_DRIVER",)], indirect=True)
def test_being_idle_is_no_throttle(gpus):
    assert gpus[FIRST_GPU].throttled_pct == {"sw_power_cap": 100}
    assert gpus[SECOND_GPU].throttled_pct == {}


def test_gpus_are_tied_to_ranks_by_uuid_or_pid_and_never_by_index(gpus):
    assert {uuid: gpu.ranks for uuid, gpu in gpus.items()} == {FIRST_GPU: [0], SECOND_GPU: [1]}
