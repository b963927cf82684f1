"""Time spent waiting for work neither hides a hang nor makes a small loss an alarm."""

import pytest
from msgspec.structs import replace

from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.verdict import alarms
from tests.support import simulated_run as sim

WAIT = sim.at(8, ("/usr/lib/python3.11/queue.py", "get", 171))


@pytest.mark.parametrize(("does", "patience_s"), [("infers", alarms.HANG_S), ("updates", 7200)])
def test_only_a_servers_idle_hours_do_not_put_off_a_hang(does, patience_s):
    run = sim.SimulatedRun(ranks=1, extra=sim.every(100, WAIT, 3_600_000)).advance(350)
    history = replace(run.digests()[0], does=does)

    assert alarms.hang_patience_s({0: history}, 0.1) == pytest.approx(patience_s, rel=0.01)


@pytest.mark.parametrize(("does", "patience_s"), [("infers", alarms.HANG_S), ("updates", 3000)])
def test_nor_do_its_rare_requests(does, patience_s):
    run = sim.SimulatedRun(ranks=1, extra=sim.every(1, WAIT, 600_000)).advance(20)
    history = replace(run.digests()[0], does=does)

    assert alarms.hang_patience_s({0: history}, 600) == patience_s


@pytest.mark.parametrize(("slower_ms", "kinds"), [(15, []), (200, ["slowdown"])])
def test_a_trainers_slowdown_is_held_against_its_whole_cycle(slower_ms, kinds):
    def extra(step, rank):
        waits = [(WAIT, 2000)] * (step % 4 == 0)
        return waits + [(sim.SLOW_LAYER, slower_ms)] * (step > 600 and rank == 1)

    run = sim.SimulatedRun(step_ms=50, extra=extra).advance(1200)
    past = Past(RunHistory(run.digests(), {}, 2), has_roles=True)

    assert [alarm.kind for alarm in alarms.alarms(past)] == kinds
