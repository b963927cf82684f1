"""What `orch run` keeps of a job, and says of its end, with no service."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from pytest import approx

import orch as sdk
from tests.support.fates import meet_fate
from tests.support.live import JOBS, LiveJob
from tests.support.processes import ORCH, end_tree, free_port, orch, orch_json, wait_for


def first(fate):
    finding = fate.history.findings[0]
    return finding.cause, finding.ranks, (finding.location or "").rpartition(" ")[2]


def test_an_exception_in_a_script_whose_path_is_not_utf_8(tmp_path):
    script = shutil.copy(JOBS / "fated.py", tmp_path / os.fsdecode(b"caf\xe9.py"))

    fate = meet_fate(tmp_path, "raises_unprintable", 1, 40, script=script)

    assert (first(fate), fate.statuses) == (("crash", [1], "raises_unprintable"), [1])
    verdict = fate.logs[0][fate.logs[0].index("orch: ") :].splitlines()
    assert verdict[0] == "orch: It crashed. Rank 1 raised Unprintable at step 40."
    assert all(line.startswith("orch: ") for line in verdict)
    store = ("--store", tmp_path / "store")
    assert orch_json("hang", "--job", fate.name, *store)["findings"][0]["ranks"] == [1]
    would_go = orch_json("prune", "--keep", 0, "--dry-run", *store)
    assert len(would_go["histories"]) == 1
    assert orch_json("prune", "--keep", 0, "--only", "sessions", *store)["histories"] == []
    pruned = orch_json("prune", "--keep", 0, "--only", "histories", *store)
    assert pruned["histories"] == would_go["histories"]
    assert "No job" in orch("history", "--job", fate.name, *store, status=2).stderr


def test_a_kill_on_the_second_of_two_nodes(tmp_path):
    fate = meet_fate(tmp_path, "is_killed", 1, 40, nodes=(1, 1))

    assert (fate.history.ranks, fate.history.earlier_runs) == ([0, 1], [])
    assert fate.history.findings[0].title == "Rank 1 was ended by SIGKILL at step 40."
    assert all("orch: It crashed. Rank 1 was ended by SIGKILL" in log for log in fate.logs)


def test_a_hang_is_put_down_to_the_rank_that_the_launcher_does_not_name(tmp_path):
    fate = meet_fate(tmp_path, "blocks", 1, 40, timeout_s=10)

    assert first(fate) == ("hang", [1], "blocks")
    assert fate.history.findings[0].since_step == 40
    assert list((tmp_path / "store").rglob("flight-recorder-*-rank-1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "title"),
    [
        ("exits_at_once", "Rank 1 exited with status 1 at step 9."),
        ("exits_after_a_debugger", "Rank 1 exited with status 3 at step 9."),
        ("segfaults", "Rank 1 was ended by SIGSEGV at step 9."),
    ],
)
def test_ends_with_no_exception(tmp_path, way, title):
    assert meet_fate(tmp_path, way, 1, 9).history.findings[0].title == title


@pytest.mark.slow
def test_start_up_and_goodput_over_two_launches(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    store = ("--store", tmp_path)

    done = orch_run(*store, "--", *launcher, JOBS / "resuming.py")

    assert (done.returncode, "orch:" in done.stderr) == (0, False)
    history = orch_json("history", "--job", "a", *store)
    startup, goodput = history["startup"], history["goodput"]
    parts = {part["location"].rpartition(" ")[2]: part["s"] for part in startup["parts"]}
    assert parts["build_index"] == approx(3, abs=0.7)
    assert parts["import_heavy_libraries"] > 0.5
    assert sum(part["s"] for part in startup["parts"]) == approx(startup["s"], abs=0.5)
    lost = {one["name"]: one["s"] for one in goodput["lost"]}
    assert (goodput["launches"], goodput["redone_steps"]) == (2, 15)
    assert lost["startup"] > 10
    assert goodput["useful_s"] + sum(lost.values()) == approx(goodput["wall_s"], abs=0.02)


def orch_run(*words, **options):
    command = [*ORCH, "run", "--job", "a", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_the_record_outlives_a_kill_of_orch_and_all_that_it_started(tmp_path):
    store = tmp_path / "store"
    with LiveJob(tmp_path, ranks=None, run=("--store", store)) as job:
        wait_for(lambda: sdk.Client(store=store).history(job.name).startup, "the start-up")
        wait_for(
            lambda: [p for p in store.rglob("*.json.gz") if p.stat().st_size > 900], "a record"
        )
        end_tree(job.process)

    history = orch_json("history", "--job", job.name, "--store", store)
    assert (history["is_running"], history["findings"]) == (False, [])
    assert history["ending"].startswith("It was last seen")


def test_a_store_that_never_answers_delays_no_job(tmp_path):
    code = "import orch_agent, time\nfor _ in range(40): time.sleep(0.05); orch_agent.step()\n"
    code += "print(time.time()); raise KeyError(7)"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        s3 = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        s3 |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        done = orch_run("--store=s3://away", "--", sys.executable, "-c", code, env=os.environ | s3)
        # The store's own deadline is longer.
        assert time.time() - float(done.stdout) < 9

    assert (done.returncode, "orch: It crashed. Rank 0 raised KeyError" in done.stderr) == (1, True)
