"""The budget's estimate of a trace's events, against a simulated clock and heap."""

from types import SimpleNamespace

import pytest

from orch_agent.link.protocol import CapturePlan
from orch_agent.profilers import host_budget as budget
from orch_agent.profilers.budget import Usage
from orch_agent.profilers.gpu_budget import GpuBudget
from orch_agent.profilers.host_budget import HostBudget

STEP_S, STEP_EVENTS, BYTES_PER_EVENT = 0.02, 1000, 200
FASTEST_MEASURED = 4_100_000


class Core:
    def __init__(self):
        self.now_s, self.events, self.tensor_bytes, self.has_heap = 0.0, 0, 0, True

    def heap_bytes(self):
        return self.events * BYTES_PER_EVENT + self.tensor_bytes if self.has_heap else None

    def work(self, seconds, events=0):
        self.now_s += seconds
        self.events += events

    def events_until_spent(self, limits, rate):
        before = self.events
        while not limits.is_spent():
            self.work(limits.poll_s, rate * limits.poll_s)
        return self.events - before


@pytest.fixture
def core(monkeypatch):
    core = Core()
    clock = SimpleNamespace(monotonic=lambda: core.now_s, process_time=lambda: core.now_s)
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(budget, "_heap_bytes", core.heap_bytes)
    return core


def trial(**limits):
    made = HostBudget(CapturePlan(first_step=10, **limits))
    made.begin_step()
    return made


def window(**limits):
    made = trial(**limits)
    made.learn(STEP_EVENTS, stop_s=0.001, whole=Usage(STEP_S, 0), cut_at=None)
    made.begin_step()
    return made


@pytest.mark.parametrize("has_heap", [True, False])
@pytest.mark.parametrize("rate", [500_000, 2_000_000, FASTEST_MEASURED])
@pytest.mark.parametrize("begin", [trial, window])
def test_a_burst_of_events_is_cut_at_the_budget_on_any_core(core, begin, rate, has_heap):
    core.has_heap = has_heap
    limits = begin(max_events=200_000)
    core.work(STEP_S, STEP_EVENTS)

    assert core.events_until_spent(limits, rate) < 1.125 * 200_000


def test_a_default_trial_gets_a_tenth_of_a_second_with_another_allocator(core):
    core.has_heap = False

    core.events_until_spent(trial(), 50_000)

    assert core.now_s == pytest.approx(0.1, abs=0.005)


def test_stalls_that_hold_the_gil_leave_the_budget_for_later_steps(core):
    limits = window()

    for _ in range(50):
        core.work(2, STEP_EVENTS)
        assert not limits.is_spent() and limits.fits_another_step()
        limits.begin_step()


def test_tensors_that_a_slow_step_frees_are_not_charged_to_the_window(core):
    limits = window()

    for _ in range(100):
        core.tensor_bytes = 20_000_000
        core.work(2 * STEP_S, STEP_EVENTS)
        assert not limits.is_spent()
        core.tensor_bytes = 0
        assert limits.fits_another_step()
        limits.begin_step()


def test_a_burst_is_cut_although_its_step_freed_much_memory(core):
    core.tensor_bytes = 10**9
    limits = window(max_events=200_000)
    core.tensor_bytes = 0

    assert core.events_until_spent(limits, FASTEST_MEASURED) < 1.5 * 200_000


@pytest.mark.parametrize("rate", [100_000, 600_000, 1_200_000])
def test_a_gpus_host_makes_a_small_part_of_the_budget_between_two_polls(rate):
    limits = GpuBudget(CapturePlan(first_step=10, max_events=30_000), gpu=None, graphs=None)
    cut_at, whole = Usage(15_000 / rate, 15_000), Usage(160_000 / rate, 160_000)

    limits.learn(15_000, stop_s=0.001, whole=whole, cut_at=cut_at)

    assert limits.poll_s * rate < 30_000 / 20
