"""Which stored launches count as the earlier runs of a job."""

from msgspec.structs import replace

from orch.sessions.history import FoundRun, job_history
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.history import StartupRecord
from tests.support.simulated_run import SimulatedRun
from tests.support.site import SCOPE, store_launch

SECOND_NS = 10**9


def test_a_restart_that_began_before_the_crash_was_seen_follows_it(service):
    crashed = SimulatedRun(ranks=1).advance(100)
    name = store_launch(service, "train", crashed, exit_code=-9, late_ns=SECOND_NS)
    started_ns = crashed.now_ns + SECOND_NS // 2
    startup = StartupRecord(started_ns=started_ns, until_ns=started_ns + SECOND_NS, seconds={})
    digest = replace(
        reduce_history(SimulatedRun(ranks=1).history(0)), startup=startup, time_ns=startup.until_ns
    )
    restart = FoundRun("train", SCOPE, "restart", {0: "node"}, 1, {0: digest})

    history = job_history(service.archive.store, restart)

    assert [run.run for run in history.earlier_runs] == [name]
    assert history.goodput.launches == 2
