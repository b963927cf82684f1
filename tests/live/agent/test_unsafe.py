"""Where a trace could harm the job, the agent gives it up or takes none."""

import subprocess

import pytest

from benchmarks.released import released_env
from tests.support import agents
from tests.support.live import LiveJob
from tests.support.processes import orch, orch_json

DENSE_BACKWARD = """
    class Dense(torch.autograd.Function):
        forward = staticmethod(lambda context, values: values.clone())
        @staticmethod
        def backward(context, gradient):
            for _ in range(100_000):
                gradient + 1
            return gradient
    traced = []
    def each_step():
        traced.extend([0] * torch.autograd._profiler_enabled())
        if len(traced) == 3:
            traced.append(Dense.apply(torch.ones(1, requires_grad=True)).backward())
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, poisoned):
    with LiveJob(tmp_path_factory.mktemp("unsafe"), ranks=None, env=poisoned) as job:
        yield job
        job.assert_unharmed()


@pytest.fixture
def job(running):
    yield running
    running.execute("each_step = lambda: None")


def failure(job, **plan):
    return agents.capture(job.pid, steps=4, **plan)[0].failures.get("torch")


def load_library(job, symbol):
    """Load a library that refers to a symbol of torch's, as an extension would."""
    source = job.out / "extension.c"
    source.write_text(f"void {symbol}(void); void use(void) {{ {symbol}(); }}")
    library = job.out / "extension.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    job.execute(f"import ctypes; ctypes.CDLL(None).dlopen({bytes(library)}, os.RTLD_LAZY)")


@pytest.mark.parametrize("state", ["lead_in", "warming_up", "recording"])
def test_the_jobs_profiler_on_another_thread_overtakes_ours(job, state):
    job.execute(f"""
        def profile():
            with torch.profiler.profile() as own:
                torch.ones(3).cumsum(0)
            own.export_chrome_trace(f"{{trainer.out}}/own.json")
        def each_step():
            from orch_agent._runtime import agent
            if agent.capture and agent.capture.state == {state!r}:
                (thread := threading.Thread(target=profile)).start()
                thread.join()
    """)

    assert "on another thread" in failure(job, max_pause_s=0.3)
    assert "aten::cumsum" in agents.event_names((job.out / "own.json").read_text())
    job.execute("each_step = lambda: None")
    assert failure(job) is None


def test_a_trace_that_ran_far_over_its_budget_is_dropped_unread(tmp_path):
    with LiveJob(tmp_path, ranks=None) as job:
        job.execute(DENSE_BACKWARD)

        assert "far over the event budget" in failure(job, max_events=30_000)
        job.assert_unharmed()


def test_no_trace_is_taken_beside_kinetos_daemon(job):
    job.execute("os.environ['KINETO_USE_DAEMON'] = '1'")
    reason = failure(job)
    job.execute("del os.environ['KINETO_USE_DAEMON']")

    assert "KINETO_USE_DAEMON" in reason


def test_no_trace_is_taken_where_an_extension_can_start_a_profiler(tmp_path):
    with LiveJob(tmp_path, ranks=None) as job:
        load_library(job, "_ZN5torch8autograd8profiler15prepareProfilerEv")

        assert failure(job).startswith("extension.so could start")


def test_nor_where_one_can_send_through_a_gloo_group_that_is_in_use(tmp_path):
    with LiveJob(tmp_path, ranks=1) as job:
        load_library(job, "_ZN4c10d21resolve_process_groupEv")
        progress, _, _ = agents.capture(agents.rank_pids(job)[0], steps=2)

        assert progress.failures["torch"].startswith("extension.so may send through gloo")


def test_nor_where_nothing_could_hold_it_to_its_budget(tmp_path):
    with LiveJob(tmp_path, "--compile", "--on-thread", ranks=None) as job:
        job.execute("""
            def each_step():
                while True:
                    trainer.model(torch.ones(8, 32)).sum().backward()
                    trainer.updates[0](), time.sleep(0.02)
        """)

        assert "could not be held to its budget" in failure(job)


def test_a_model_that_is_first_compiled_in_a_capture_is_compiled_once(tmp_path):
    with LiveJob(tmp_path, ranks=None) as job:
        job.execute("""
            compiled = []
            def each_step():
                if torch.autograd._profiler_enabled() and not compiled:
                    compiled.append(torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager"))
                for model in compiled:
                    model(torch.ones(2))
        """)
        agents.capture(job.pid, steps=2)
        job.wait_for_steps(5)

        assert job.state() == (False, 1)


def test_the_idle_agent_reads_two_process_groups_however_many_there_are(tmp_path):
    with LiveJob(tmp_path, ranks=1) as job:
        job.execute("""
            groups = [dist.new_group() for _ in range(12)]
            each_step = lambda: [dist.barrier(group) for group in groups[:5]]
        """)
        job.wait_for_steps(120)
        pid = agents.rank_pids(job)[0]
        with agents.connect(pid) as link:
            idle = link.status().boundaries[-1]
        _, _, record = agents.capture(pid, steps=2)

    assert list(idle.sequences) == ["0", "1"]
    assert len(record.boundaries[-1].sequences) == 13


def test_a_job_with_an_earlier_releases_agent_gets_stacks_and_no_trace(tmp_path):
    try:
        env = {"PYTHONPATH": released_env()["PYTHONPATH"], "ORCH_JOB": "earlier"}
    except subprocess.CalledProcessError:
        pytest.skip("the earlier release is not in this clone's history")
    with LiveJob(tmp_path, ranks=None, agent=False, env=env) as job:
        flags = ("--job", "earlier", "--store", tmp_path / "store")
        summary = orch_json("profile", *flags, "--duration", "1s", "--inject")
        refusal = orch("history", *flags, status=2).stderr
        job.assert_unharmed()

    assert summary["python_functions"] and not summary["operators"]
    assert "earlier release: restart the job" in summary["warnings"][0]
    assert "restart the job" in refusal
