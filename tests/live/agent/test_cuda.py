"""What the agent asks of CUDA and Kineto, on the stand-in GPU."""

import itertools
import json
import time

import pytest

from tests.support import agents
from tests.support.live import LiveJob
from tests.support.nvml import FIRST_GPU
from tests.support.processes import wait_for

TRACE = ["prepare", "enable", "disable"]
DENSE_STEP = """
    def each_step():
        if torch.autograd._profiler_enabled():
            for _ in range(20_000):
                cuda.operator("aten::add", 1000)
"""
OWN_TRACE = """
    own = torch.autograd.profiler.profile(use_kineto=True)
    own.use_device, own.kineto_activities = "cuda", {torch.profiler.ProfilerActivity.CUDA}
    with own:
        cuda.operator("aten::mm", 1000)
"""


def on_gpu(out, *args):
    return LiveJob(out, *args, script="on_gpu.py", ranks=None)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with on_gpu(tmp_path_factory.mktemp("cuda")) as job:
        yield job


@pytest.fixture
def job(running):
    reset(running, "12.8", None)
    return running


def reset(job, cuda, setting):
    """Make the job host-bound, so that it gains by a teardown, as if it always had been."""
    agents.connect(job.pid).close()
    job.execute(f"""
        from orch_agent._runtime import agent
        torch.version.cuda, each_step = {cuda!r}, lambda: None
        Pace.host_s, Pace.gpu_s, Pace.sync_every = 0.01, 0.002, 8
        os.environ.pop("TEARDOWN_CUPTI", None)
        os.environ.update({{"TEARDOWN_CUPTI": {setting!r}}} if {setting!r} else {{}})
        cuda.item(), agent.probes.boundaries.clear(), calls.clear()
    """)


def kernel_times(trace):
    return [
        event["ts"] for event in json.loads(trace)["traceEvents"] if event.get("cat") == "kernel"
    ]


def teardowns(job):
    calls_once_idle(job)
    return job.execute("result = cuda.kineto.teardowns")


def calls_once_idle(job):
    agents.connect(job.pid).close()
    job.wait_for_steps(2)
    return job.execute("result = calls")


def settings(calls):
    """Return Kineto's calls with the variable's value, then its value in each later step."""
    kinetos = [(name, value) for name, _, value in calls if name in TRACE]
    after = itertools.takewhile(lambda call: call[0] != "disable", reversed(calls))
    values = [value for name, _, value in after if name == "step"][::-1]
    return kinetos, [value for value, _ in itertools.groupby(values)]


def assert_torn_down_once(calls, off="0", jobs_value=None):
    kinetos, later = settings(calls)
    assert [name for name, _ in kinetos] == TRACE * (len(kinetos) // 3)
    assert [value for _, value in kinetos] == [off] * (len(kinetos) - 1) + ["1"]
    # Kineto's teardown thread reads it during the next step.
    assert later == list(dict.fromkeys(["1", jobs_value]))


@pytest.mark.parametrize(
    ("cuda", "setting", "off"), [("12.8", None, "0"), ("13.0", "1", "0"), ("12.1", "1", None)]
)
def test_cupti_is_torn_down_at_the_last_stop_only(job, cuda, setting, off):
    reset(job, cuda, setting)
    for _ in range(2):
        assert "trace" in agents.capture(job.pid, steps=2)[1]

        assert_torn_down_once(calls_once_idle(job), off, setting)
        job.execute("calls.clear()")


@pytest.mark.parametrize(
    ("cuda", "setting", "off"), [("12.8", "0", "0"), ("12.4", None, None), ("12.1", "0", None)]
)
def test_cupti_is_left_attached_where_that_is_asked_for_or_safer(job, cuda, setting, off):
    reset(job, cuda, setting)
    agents.capture(job.pid, steps=2)

    kinetos, later = settings(calls_once_idle(job))
    assert (kinetos, later[-1]) == ([(name, off) for name in TRACE * 2], setting)


def test_a_trace_is_saved_and_freed_before_the_teardown(job):
    with agents.connect(job.pid) as link:
        agents.arm(link, steps=2)
        agents.wait_for_state(link, "ended")
        job.wait_for_steps(5)
        assert all(kernel_times(agents.finish(link)[1]["trace"]))

    names = [name for name, _, _ in calls_once_idle(job) if name not in ("step", "query")]
    assert names[names.index("save") - 3 :][:8] == [*TRACE, "save", "free", *TRACE]


def test_cupti_is_left_attached_where_the_host_runs_ahead(job):
    job.execute("Pace.gpu_s, Pace.sync_every = 0.03, 1")
    job.wait_for_steps(20)
    before = teardowns(job)
    agents.capture(job.pid, steps=2)

    assert teardowns(job) == before


@pytest.mark.parametrize("state", ["warming_up", "recording"])
def test_cupti_is_torn_down_when_the_worker_is_lost(job, state):
    job.execute("each_step = lambda: time.sleep(0.15)")
    with agents.connect(job.pid) as link:
        agents.arm(link, ahead=4, steps=5000)
        agents.wait_for_state(link, state)

    assert_torn_down_once(calls_once_idle(job))


def test_cupti_is_torn_down_when_the_trial_step_is_over_budget(job):
    progress, _, _ = agents.capture(job.pid, max_events=5, steps=2)

    assert "--max-events" in progress.failures["torch"]
    assert_torn_down_once(calls_once_idle(job))


def test_a_cut_in_mid_step_waits_for_no_gpu(job):
    job.execute(DENSE_STEP)
    _, files, _ = agents.capture(job.pid, steps=2, max_events=30_000)

    names = agents.event_names(files["trace"])
    assert "orch::cut" in names
    assert len(names) < 30_000
    assert {"query", "synchronize"}.isdisjoint(name for name, _, _ in calls_once_idle(job))


def test_a_flood_of_operators_on_the_cpu_is_cut_although_it_allocates_nothing(job):
    job.execute("""
        traced = []
        def each_step():
            traced.extend([0] * torch.autograd._profiler_enabled())
            while len(traced) == 3 and torch.autograd._profiler_enabled():
                torch.ones(1) + 1
    """)
    _, _, record = agents.capture(job.pid, steps=5, max_events=30_000)

    assert record.ended_early.startswith("a step went over")


def test_a_step_that_spins_on_its_gpu_for_long_is_kept(job):
    job.execute("""
        traced = []
        def each_step():
            traced.extend([0] * torch.autograd._profiler_enabled())
            if len(traced) == 3:
                cuda.operator("aten::mm", 10**9), cuda.item()
    """)
    _, _, record = agents.capture(job.pid, steps=4, max_events=30_000)

    assert (record.ended_early, record.end_step - record.first_step) == (None, 4)


def test_our_trace_keeps_its_times_when_the_jobs_own_profiler_follows(job):
    with agents.connect(job.pid) as link:
        agents.arm(link, steps=2)
        agents.wait_for_state(link, "ended")
        job.execute(OWN_TRACE)
        times = kernel_times(agents.finish(link)[1]["trace"])
    job.execute("del own")

    assert times and all(times)


def test_the_jobs_own_trace_keeps_its_times_until_it_is_exported(job, tmp_path):
    job.execute(OWN_TRACE)
    progress, _, _ = agents.capture(job.pid, steps=2)
    job.execute(f"own.export_chrome_trace({str(tmp_path / 'own.json')!r})")

    assert "a trace of its own" in progress.failures["torch"]
    assert kernel_times((tmp_path / "own.json").read_text())[-1] > 0
    assert agents.capture(job.pid, steps=2)[0].failures == {}


def test_no_trace_is_taken_under_nsight(job):
    job.execute("os.environ['CUDA_INJECTION64_PATH'] = 'libToolsInjection64.so'")
    progress, _, _ = agents.capture(job.pid, steps=2)
    job.execute("del os.environ['CUDA_INJECTION64_PATH']")

    assert "Nsight" in progress.failures["torch"]


def test_the_jobs_own_profiler_finds_the_variable_as_the_job_left_it(job):
    with agents.connect(job.pid) as link:
        agents.arm(link, steps=5000)
        agents.wait_for_state(link, "recording")
        job.execute("with torch.autograd.profiler.profile(use_kineto=True): pass")

    kinetos, later = settings(calls_once_idle(job))
    assert kinetos == [(name, "0") for name in TRACE * 2] + [(name, None) for name in TRACE]
    assert later == [None]


def test_only_the_gpu_of_the_optimizers_parameters_is_touched(job):
    progress, _, _ = agents.capture(job.pid, steps=2)

    calls = calls_once_idle(job)
    assert progress.gpu_uuids == [FIRST_GPU]
    assert {(name, gpu) for name, gpu, _ in calls if name not in ("save", "free")} == {
        ("step", 0),
        *((name, 3) for name in (*TRACE, "query")),
    }


def test_an_offloaded_optimizer_leaves_the_gpu_that_holds_the_memory(job):
    job.execute("""
        parameters = trainer.optimizer.param_groups[0]["params"]
        cuda.memory[5]["reserved"], on_gpu = 10**12, parameters.pop()
        parameters.append(torch.zeros(1))
    """)
    progress, _, _ = agents.capture(job.pid, steps=2)
    job.execute("parameters[0], cuda.memory[5]['reserved'] = on_gpu, 0")

    assert progress.gpu_uuids == ["GPU-number-5"]


def test_autograds_thread_counts_towards_the_ranks_cpu_time(job):
    job.execute("""
        import concurrent.futures, threading
        def spin():
            Path("/proc/thread-self/comm").write_text("pt_autograd_3")
            until_s = time.thread_time() + 0.05
            while time.thread_time() < until_s:
                pass
        pool = concurrent.futures.ThreadPoolExecutor(1)
        each_step = lambda: pool.submit(spin).result()
    """)
    job.wait_for_steps(2)
    _, _, record = agents.capture(job.pid, steps=4)

    cpu_ns = {boundary.step: boundary.cpu_ns for boundary in record.boundaries}
    assert cpu_ns[record.end_step] - cpu_ns[record.first_step] > 4 * 0.04e9


def test_the_probes_read_the_ranks_own_gpu_and_never_wait_for_it(job):
    job.execute("""
        cuda.memory[0]["allocated"], cuda.memory[3]["allocated"] = 1, 7 * 10**10
        Pace.gpu_s, Pace.sync_every = 0.03, 10
    """)
    with agents.connect(job.pid) as link:
        wait_for(lambda: link.history().series["gpu_bytes"][-1] == 7 * 10**10, "a GPU reading")
        wait_for(lambda: link.history().series["host_lead_ns"][-1] > 10**7, "the host's lead")
        history = link.history()
    limit, series = history.limits[-1], history.series

    assert (limit.kind, limit.limit_bytes, limit.free_bytes) == ("gpu", 8 * 10**10, 10**10)
    assert (series["gpu_peak_bytes"][-1], series["gpu_reserved_bytes"][-1]) == (
        5638385152,
        5874122752,
    )
    assert {name for name, _, _ in calls_once_idle(job)} == {"step"}
    assert job.execute("result = cuda.counts['Event']") <= 13


def test_no_event_is_queried_while_another_thread_captures_a_graph(tmp_path):
    with on_gpu(tmp_path) as job:
        job.execute("""
            graphs = []
            def capture_often():
                for _ in range(200):
                    graphs.append(graph := torch.cuda.CUDAGraph())
                    graph.capture_begin(), time.sleep(0.01), graph.capture_end(), time.sleep(0.005)
            (capturer := threading.Thread(target=capture_often)).start()
        """)
        agents.capture(job.pid, steps=2)
        while job.execute("result = capturer.is_alive()"):
            time.sleep(0.2)

        assert job.execute("result = [graph.is_spoiled for graph in graphs]") == [False] * 200


def test_a_graph_that_native_code_launches_is_found_in_the_trace(tmp_path):
    with on_gpu(tmp_path) as job:
        reset(job, "13.0", "1")
        job.execute("""
            cuda.has_graphs = True
            each_step = lambda: cuda.launch("cuGraphLaunch", [("kernel", 1000)])
        """)
        agents.capture(job.pid, steps=2)

        assert teardowns(job) == 0


def test_an_agent_that_came_late_tears_nothing_down(tmp_path):
    with on_gpu(tmp_path, "--late") as job:
        reset(job, "13.0", "1")
        agents.capture(job.pid, steps=2)

        assert teardowns(job) == 0


class TestGraphs:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(tmp_path_factory):
        """From its first step on, the job only replays a graph that holds its optimizer."""
        with on_gpu(tmp_path_factory.mktemp("graphs"), "--graph") as job:
            yield job

    def test_each_replay_is_a_step(self, job):
        _, files, _ = agents.capture(job.pid, steps=3)

        assert agents.event_names(files["trace"]).count("cudaGraphLaunch") == 3

    def test_so_is_an_eager_update_after_a_replayed_pass(self, job):
        job.execute("""
            whole, trainer.graph = trainer.graph, torch.cuda.CUDAGraph()
            trainer.graph.kernels, each_step = whole.kernels, trainer.optimizer.step
        """)
        with agents.connect(job.pid) as link:
            before = link.status().step
            job.wait_for_steps(10)
            assert link.status().step - before >= 9
        job.execute("trainer.graph = whole")

    @pytest.mark.parametrize(("cuda", "off"), [("12.4", None), ("13.0", "0")])
    def test_not_even_the_jobs_setting_tears_cupti_down(self, job, cuda, off):
        reset(job, cuda, "1")
        job.execute("each_step = lambda: time.sleep(0.05)")
        agents.capture(job.pid, steps=2)

        assert {value for _, value in settings(calls_once_idle(job))[0]} == {off}

    def test_before_cuda_12_there_is_no_trace(self, job):
        reset(job, "11.8", None)
        progress, files, _ = agents.capture(job.pid, steps=2)

        assert "CUDA graphs" in progress.failures["torch"]
        assert files == {}
        assert {name for name, _, _ in calls_once_idle(job)} == {"step"}
