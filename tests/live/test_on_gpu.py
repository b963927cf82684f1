"""`orch run` and the other commands, with default flags, on jobs that use the stand-in GPU."""

import gzip
import json
import subprocess
from pathlib import Path

import pytest

from tests.support.live import LiveJob
from tests.support.nvml import build_library, counters_of
from tests.support.processes import ORCH, orch, orch_json

# A hundred kernels a step fill the launch queue when the GPU is ten steps behind.
TEN_BEHIND = ("--kernels", 100, "--sync-every", 0)
STEP_MS = 32


def on_gpu(out, *args, ranks=None):
    return LiveJob(out / "job", *args, script="on_gpu.py", ranks=ranks)


def profile(job, *flags, **options):
    return orch_json("profile", "--job", job.name, "--store", job.out / "store", *flags, **options)


def outcome(job, *flags):
    """Return the summary whatever the exit status."""
    command = [*ORCH, "profile", "--job", job.name, "--store", job.out / "store", "--json", *flags]
    return json.loads(subprocess.run(command, capture_output=True, timeout=200).stdout)


def stored(summary, name):
    data = (
        Path(summary["session"]["url"].removeprefix("file://")) / "rank-00000" / name
    ).read_bytes()
    return json.loads(gzip.decompress(data) if name.endswith(".gz") else data)


class TestAHostThatRunsAhead:
    """It queues eight steps at once, and then waits for them."""

    @pytest.fixture(scope="class")
    @staticmethod
    def job(tmp_path_factory):
        with on_gpu(tmp_path_factory.mktemp("ahead")) as job:
            job.wait_for_steps(130)
            yield job

    @pytest.fixture(scope="class")
    @staticmethod
    def history(job):
        return orch_json("history", "--job", job.name)

    @pytest.fixture(scope="class")
    @staticmethod
    def summary(job, history):
        nvml = {"LD_LIBRARY_PATH": str(build_library(job.out))}
        return profile(job, env=nvml | {"FAKE_NVML_COUNTERS": counters_of("mlp-runs-ahead")})

    def test_its_history_has_the_gpus_steps_and_no_stall(self, history):
        assert history["findings"] == []
        assert history["step_ms"] == pytest.approx(STEP_MS, rel=0.1)
        assert history["lost_pct"] < 10

    def test_its_trace_has_kernels(self, summary):
        assert summary["ranks"][0]["gpu"]["compute_us"] > 3 * 0.9 * STEP_MS * 1000

    def test_a_few_steps_are_traced_with_shapes_after_some_that_are_only_sampled(self, summary):
        record, events = stored(summary, "capture.json"), stored(summary, "rank-0.pt.trace.json.gz")
        agent = record["agent"]
        sampled = [b for b in agent["boundaries"] if b["step"] < agent["lead_in_step"]]
        since_ns = record["stacks"][0]["origin_ns"]

        assert agent["end_step"] - agent["first_step"] == 5
        assert any("Input Dims" in event.get("args", {}) for event in events["traceEvents"])
        assert sum(b["time_ns"] > since_ns for b in sampled) > 0.9 * 3000 / STEP_MS

    def test_its_gpu_is_busy(self, summary):
        (gpu,) = (gpu for gpu in summary["nodes"][0]["gpus"] if gpu["ranks"])

        assert summary["findings"] == []
        assert summary["gpu_busy_pct"] > 90
        assert gpu["metrics"]["tensor_pct"]["mean"] > 50

    def test_a_trace_without_kernels_is_a_failed_sampler(self, job, summary):
        job.execute("cuda.kineto.is_broken = True")
        broken = outcome(job, "--steps", "3")
        job.execute("cuda.kineto.is_broken = False")

        assert (broken["session"]["status"], broken["checked"]) == ("partial", None)
        assert (
            "torch: the job uses a GPU, and its trace has no kernel" in broken["ranks"][0]["reason"]
        )
        assert broken["findings"] == []


@pytest.mark.parametrize("setting", [None, "1"])
def test_a_job_that_replays_a_graph_lives_through_captures(tmp_path, setting, monkeypatch):
    if setting:
        monkeypatch.setenv("TEARDOWN_CUPTI", setting)
    with on_gpu(tmp_path, "--graph", "--recording", "mlp-whole-step-graph") as job:
        # Now the host is the slower, so that only the graph speaks against a teardown.
        job.execute("each_step = lambda: time.sleep(0.02)")
        summaries = [outcome(job, "--steps", "2") for _ in range(2)]
        job.wait_for_steps(40)

    assert all(summary["ranks"][0]["gpu"] for summary in summaries)


@pytest.mark.slow
def test_a_step_of_a_large_model_is_traced_whole(tmp_path):
    with on_gpu(tmp_path, "--recording", "llm-large", "--kernels", 11_300) as job:
        summary = outcome(job)

    (rank,) = summary["ranks"]
    assert (rank["status"], rank["reason"]) == ("ok", None)
    assert rank["phases"]["backward_ms"] > 0
    assert sum(kernel["count"] for kernel in summary["kernels"]) >= 11_300


class TestTenStepsBehind:
    @pytest.fixture(scope="class")
    @staticmethod
    def job(tmp_path_factory):
        with on_gpu(tmp_path_factory.mktemp("behind"), *TEN_BEHIND, ranks=2) as job:
            job.wait_for_steps(60)
            yield job

    def test_a_healthy_job_has_no_finding(self, job):
        assert job.execute("result = sum(not cuda.gpu.is_done(w) for w in cuda.gpu.pending)") > 950
        (listed,) = (one for one in orch_json("jobs")["jobs"] if one["name"] == job.name)
        summary = profile(job)

        assert listed["step_ms"] == pytest.approx(STEP_MS, rel=0.1)
        assert summary["findings"] == []
        assert summary["unprofiled_step_ms"] == pytest.approx(STEP_MS, rel=0.07)

    def test_a_slow_rank_is_named_with_its_line_and_the_saving(self, job):
        job.execute("Pace.slow_s = 0.08", rank=1)
        job.wait_for_steps(60)
        (finding,) = profile(job)["findings"]

        assert (finding["cause"], finding["ranks"]) == ("python", [1])
        assert finding["location"].endswith("in read_from_slow_disk")
        assert finding["predicted_step_ms"] == pytest.approx(STEP_MS, rel=0.2)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_the_flight_recorder_is_dumped_on_the_ranks_gpu_and_spoils_no_graph(tmp_path, is_capturing):
    hold = tmp_path / "job" / "hold"
    with on_gpu(tmp_path) as job:
        hold.touch()
        job.execute(f"""
            graph = torch.cuda.CUDAGraph()
            def each_step():
                if (trainer.out / "hold").exists():
                    {is_capturing} and graph.capture_begin()
                    while (trainer.out / "hold").exists():
                        time.sleep(0.05)
                    {is_capturing} and graph.capture_end()
        """)
        store = ("--store", job.out / "store")
        orch("hang", "--job", job.name, "--patience", "3s", *store)
        hold.unlink()
        dumped_on = job.execute("result = [gpu for name, gpu, _ in calls if name == 'dump']")

    assert set(dumped_on) == (set() if is_capturing else {3})
