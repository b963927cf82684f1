"""GPU memory of live jobs on the stand-in, and the host memory of loader workers."""

import pickle
from pathlib import Path

import pytest

import orch as sdk
from tests.support.live import LiveJob
from tests.support.processes import orch, orch_json, wait_for
from tests.support.watching import watching

GB = 1 << 30
SYNCHRONOUS = ("--allocates", "--sync-every", 1)


def on_gpu(out, ranks=None):
    return LiveJob(out, *SYNCHRONOUS, script="on_gpu.py", ranks=ranks, run=("--store", out / "s"))


def run_out_on_rank_1(job):
    job.wait_for_steps(40)
    job.execute("Memory.leak_bytes = 250 << 20", rank=1)
    assert job.process.wait(120) == 1


def cause_of(findings):
    assert len(findings) > 1, (findings[0].title, findings[0].evidence)
    crash, cause = findings[:2]
    assert (crash.cause, crash.ranks, "piled up" in crash.evidence[0]) == ("crash", [1], True)
    return cause.cause, cause.ranks, cause.location.rpartition(" ")[2]


def test_one_rank_of_three_runs_out_with_no_service(tmp_path):
    with on_gpu(tmp_path, 3) as job:
        run_out_on_rank_1(job)

    client = sdk.Client(store=tmp_path / "s")
    assert cause_of(client.history(job.name).findings) == ("memory_growth", [1], "keep_logits")
    assert "torch.OutOfMemoryError: CUDA out of memory. Tried to" in job.log.read_text()
    memory = client.memory(job.name)
    parts = {part.name: part.bytes for part in memory.ranks[0].parts}
    assert (parts["weights"], parts["optimizer_state"]) == (4 * GB, 8 * GB)
    assert "on the other ranks" in memory.findings[0].evidence[-1]
    assert pickle.loads(Path(*memory.snapshots).read_bytes())["segments"]


@pytest.mark.slow
def test_the_same_with_a_service_is_stored_and_announced_once(tmp_path):
    with watching(tmp_path, store=tmp_path / "s") as service:
        with service.watch(on_gpu(tmp_path, 3)) as job:
            wait_for(lambda: f'orch_ranks{{job="{job.name}"' in service.metrics(), "the service")
            service.wait_until_followed(job)
            assert len(service.client.memory(job.name).ranks) == 3
            run_out_on_rank_1(job)
        service.wait_until_settled(job)
        # The leak may have been announced before.
        [call] = wait_for(
            lambda: [
                c for c in service.receiver.about(job.name) if c["incident"]["kind"] == "crash"
            ]
        )
        [incident] = (one for one in service.client.incidents(job.name) if one.kind == "crash")

        assert cause_of(incident.findings) == ("memory_growth", [1], "keep_logits")
        assert "piled up" in call["text"]
        assert b"memory-flames" in service.client.session(incident.session).read("report.html")
    assert len(list((tmp_path / "s/.orch/history").glob(f"*/{job.name}/*/*.json.gz"))) == 1


class TestARunningJob:
    @pytest.fixture(scope="class")
    @staticmethod
    def job(tmp_path_factory):
        with on_gpu(tmp_path_factory.mktemp("job")) as job:
            # The host sets the pace, so frames would cost it.
            job.execute("Pace.gpu_s, Pace.host_s = 0.0005, 0.02")
            yield job

    def test_its_parts_have_the_activations_of_a_steps_peak(self, job):
        memory = orch_json("memory", "--job", job.name)

        parts = {part["name"]: part["bytes"] for part in memory["ranks"][0]["parts"]}
        assert (memory["findings"], memory["ranks"][0]["total_bytes"]) == ([], 80 * 10**9)
        assert (parts["weights"], parts["activations"]) == (4 * GB, 8 * GB)

    def test_errors_that_it_catches_cost_it_a_bounded_time(self, job):
        caught, snapshots = job.execute("""
            slow = torch.cuda.memory._snapshot
            torch.cuda.memory._snapshot = lambda: (time.sleep(0.5), slow())[1]
            caught, before = 0, cuda.allocator.snapshots
            for _ in range(300):
                try:
                    cuda.allocator.allocate(1 << 40)
                except torch.OutOfMemoryError:
                    caught += 1
            torch.cuda.memory._snapshot = slow
            result = caught, cuda.allocator.snapshots - before
        """)

        assert (caught, snapshots < 8) == (300, True)
        assert "300 times, and went on" in orch("memory", "--job", job.name).stdout

    def test_a_recording_of_its_own_is_left_alone(self, job):
        count = job.execute("""
            torch.cuda.memory._record_memory_history("all")
            result = len(cuda.allocator.recordings)
        """)
        orch("memory", "--job", job.name)

        assert job.execute("result = cuda.allocator.recordings")[count - 1 :] == ["all"]


def test_frames_are_recorded_only_once_the_host_runs_ahead(tmp_path):
    with LiveJob(
        tmp_path, "--sync-every", 1, "--host-bound", script="on_gpu.py", ranks=None
    ) as job:
        job.wait_for_steps(150)
        assert job.execute("result = cuda.allocator.recordings") == []
        job.execute("Pace.gpu_s, Pace.host_s = 0.05, 0.001")
        wait_for(lambda: job.execute("result = cuda.allocator.recordings") == ["state"], "frames")


def test_loader_workers_that_copy_their_parents_pages(tmp_path):
    with LiveJob(tmp_path, "copy_on_write", script="mistakes.py", ranks=None) as job:

        def growth():
            job.wait_for_steps(40)
            return [
                f for f in sdk.Client().history(job.name).findings if f.cause == "memory_growth"
            ]

        [finding] = wait_for(growth, "the finding")

    assert finding.title.startswith("The loader workers' memory grows")
    assert "copy-on-write" in " ".join(finding.evidence)
