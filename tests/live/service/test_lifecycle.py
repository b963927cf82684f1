"""What `orch up` refuses, and what `orch down` ends and leaves alone."""

import contextlib
import json
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from orch.cluster import environment
from orch.cluster.environment import ray_environment
from orch.daemon.options import UpOptions, make_plan, ray_token
from orch.errors import InputError
from tests.support.processes import end_tree, is_alive, orch, orch_json, wait_for
from tests.support.service import LightJob

RAY_OF_A_USER = """
import sys, ray
found = ray.init(address="local", num_cpus=1, include_dashboard=False, _temp_dir=sys.argv[1],
                 object_store_memory=80 << 20)
print(found.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("ORCH_STORE", str(tmp_path / "store"))
    yield tmp_path / "state"
    if list(tmp_path.glob("state/hosts/*/up.json")):
        orch("down")


def record_path(state):
    return state / "hosts" / socket.gethostname() / "up.json"


def started(state):
    supervisor = psutil.Process(json.loads(record_path(state).read_text())["pid"])
    return [supervisor, *supervisor.children(recursive=True)]


def test_up_runs_in_the_background_until_down(state, tmp_path):
    facts = orch_json("up", "--port", 0, "--ray-port", 0)
    everything = started(state)

    assert facts["address"].startswith("http://127.0.0.1:")
    api_token, nodes_token = (Path(facts[key]) for key in ("token_file", "ray_token_file"))
    assert (api_token.stat().st_mode | nodes_token.stat().st_mode) & 0o077 == 0
    assert orch_json("ready")["ready"]
    stranger = {"ORCH_STATE_DIR": str(tmp_path / "stranger"), "ORCH_RAY_TOKEN": "another"}
    assert "refused this node" in orch("up", "--join", facts["join"], env=stranger, status=1).stderr

    assert orch_json("down") == {"stopped": True}
    assert [process for process in everything if is_alive(process)] == []
    assert not orch_json("ready", status=1)["ready"]
    assert orch_json("down") == {"stopped": False}


@pytest.mark.slow
def test_a_node_that_joins_with_no_worker_only_adds_cores_for_the_merge(state, tmp_path):
    shared = {"ORCH_RAY_TOKEN": secrets.token_hex(16)}
    facts = orch_json("up", "--port", 0, "--ray-port", 0, env=shared)
    merger = shared | {"ORCH_STATE_DIR": str(tmp_path / "merger")}
    orch("up", "--join", facts["join"], "--no-worker", "--node-name", "merger", env=merger)
    try:
        with LightJob() as job:
            wait_for(lambda: job.name in orch("jobs").stdout, "the job")
            made = orch_json("profile", "--job", job.name, "--steps", 2, "--samplers", "cprofile")
        [raylet] = [p for p in started(tmp_path / "merger") if p.name() == "raylet"]

        assert re.search(r"--static_resource_list=\S*CPU,[1-9]", " ".join(raylet.cmdline()))
        assert not [p for p in started(tmp_path / "merger") if "Worker" in p.name()]
        assert {rank["node"] for rank in made["ranks"]} == {socket.gethostname()}
    finally:
        orch("down", env=merger)


@contextlib.contextmanager
def up_on_a_users_ray(**variables):
    """Yields a function that gives the names of that Ray's processes."""
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
    env = ray_environment(folder, token=secrets.token_hex()) | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    theirs = subprocess.Popen([sys.executable, "-c", RAY_OF_A_USER, folder], env=env, **pipes)

    def names():
        found = psutil.Process(theirs.pid).children(recursive=True)
        return " ".join(process.name() for process in found if is_alive(process))

    try:
        access = {name: env[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")} | variables
        orch("up", "--port", 0, "--ray-address", theirs.stdout.readline().strip(), env=access)
        yield names
    finally:
        end_tree(theirs)
        shutil.rmtree(folder)


@pytest.mark.slow
def test_an_existing_ray_is_used_and_then_left_as_it_was(state):
    with up_on_a_users_ray() as names:
        with LightJob() as job:
            wait_for(lambda: job.name in orch("jobs").stdout, "the job")
            orch("profile", "--job", job.name, "--steps", 2, "--samplers", "cprofile")
        assert "ray::Worker" in names()

        orch("down")

        wait_for(lambda: "ray::Worker" not in names(), "orch's worker to go")
        assert "raylet" in names()


@pytest.mark.slow
def test_an_idle_node_loses_its_worker_so_that_an_autoscaler_can_remove_it(state):
    # The list hides other tests' jobs, which would keep the node in use.
    with up_on_a_users_ray(ORCH_NAMESPACES="nobody") as names:
        assert orch_json("jobs")["jobs"] == []
        wait_for(lambda: "ray::Worker" not in names(), "an idle node to lose its worker", 120)

        assert orch_json("jobs")["jobs"] == []
        assert "ray::Worker" in names()


def test_down_spares_a_process_that_only_has_the_recorded_pid(state):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        record_path(state).parent.mkdir(parents=True)
        record = {"pid": bystander.pid, "identity": "an earlier process", "has_worker": True}
        record_path(state).write_text(json.dumps(record))

        assert orch_json("down") == {"stopped": False}
        assert bystander.poll() is None


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--join 127.0.0.1:1", "needs its head's secret"),
        ("--join 127.0.0.1:port", "takes HOST:PORT"),
        ("--join 127.0.0.1 --watch", "do not go together"),
        ("--node-name a/b", "--node-name takes"),
        ("--node-ip here", "takes an IP address"),
        ("--port TAKEN", "Change --host or --port"),
        ("--port 0 --ray-port TAKEN", "--ray-port"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(state, flags, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = flags.replace("TAKEN", str(taken.getsockname()[1])).split()

        assert said in orch("up", *words, status=2).stderr


@pytest.mark.parametrize("release", ["2.51.2", "2.62.0", "3.0.0.dev0"])
def test_a_ray_with_no_token_or_an_untried_one_is_not_started(state, monkeypatch, release):
    monkeypatch.setattr(environment, "version", lambda _: release)

    with pytest.raises(InputError, match=f"this is {release}. Give --ray-address"):
        make_plan(UpOptions(port=0, ray_port=0))


def test_rays_token_owes_nothing_to_the_apis(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_TOKEN", "secret")
    made = []
    for head in ("one", "other"):
        monkeypatch.setenv("ORCH_STATE_DIR", str(tmp_path / head))
        with pytest.raises(InputError, match="Set ORCH_RAY_TOKEN"):
            ray_token(is_head=False)
        made.append(ray_token(is_head=True))

    assert made[0] != made[1]
    assert ray_token(is_head=True) == ray_token(is_head=False) == made[1]
    monkeypatch.setenv("ORCH_RAY_TOKEN", " its own\r\n")
    assert ray_token(is_head=True) == ray_token(is_head=False) == "its own"


def test_schedules_are_refused_with_no_controller(state):
    assert "`orch up`" in orch("profile", "--job", "a", "--every", "1m", status=2).stderr
    assert "--every" in orch("profile", "--job", "a", "--keep", 1, status=2).stderr
