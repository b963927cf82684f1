"""`orch up` on one host: its API, its queue, its schedules and its restarts."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import orch
from benchmarks.traces.stored_job import store_large_job
from orch.api.access import MAX_REQUEST_BYTES
from orch.api.app import create_app
from orch_storage.archive import Archive
from orch_storage.store import Store
from tests.support import processes
from tests.support.processes import free_port, is_alive, orch_json, wait_for
from tests.support.service import LightJob, Up

LIGHT = {"samplers": "cprofile"}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    # `orch up` runs in this folder, and no worker may import from it.
    (folder / "pynvml.py").write_text("raise ImportError('from the working folder')")
    flags = ("--port", free_port(), "--ray-port", 0, "--store", folder / "store")
    with Up(folder, *flags) as running:
        yield running.wait_until_ready()


@pytest.fixture
def remote(up):
    return up.client()


@pytest.fixture
def api(up):
    headers = {"Authorization": f"Bearer {up.token}"}
    with httpx.Client(base_url=up.facts["address"], headers=headers, trust_env=False) as http:
        http.timeout = 60
        yield http


@pytest.fixture
def job(remote):
    with LightJob() as running:
        running.seen_by(remote)
        yield running


def routes_of(router, prefix=""):
    """Every method and path that the app answers, also those that OpenAPI leaves out."""
    for route in router.routes:
        if hasattr(route, "original_router"):
            yield from routes_of(route.original_router, prefix + route.include_context.prefix)
        else:
            yield from ((method, prefix + route.path) for method in route.methods)


def in_a_moment(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def window_ns(session):
    record = json.loads(session.read("rank-00000/capture.json"))
    return record["start_ns"], record["end_ns"]


def test_every_route_but_the_probes_refuses_a_missing_or_wrong_token(up, api):
    routes = set(routes_of(create_app(None, "unused")))
    described = api.get("/openapi.json").json()["paths"]
    assert {path.replace(":path", "") for _, path in routes} > set(described)
    wrong = ["Bearer wrong", "Bearer", up.token, f"Bearer {up.token}0", f"Bearer {up.token[:-1]}"]

    del api.headers["Authorization"]
    for method, path in routes:
        for headers in ({}, *({"Authorization": value} for value in wrong)):
            answer = api.request(method, re.sub(r"{.*?}", "x", path), headers=headers)
            assert answer.status_code == (200 if path in ("/healthz", "/readyz") else 401), path


def test_openapi_says_which_routes_need_the_token(api):
    paths = api.get("/openapi.json").json()["paths"]

    is_open = {path for path in paths if not all("security" in op for op in paths[path].values())}
    assert is_open == {"/healthz", "/readyz"}


def test_requests_are_limited_in_size(api):
    assert api.post("/v1/sessions", content=b" " * (MAX_REQUEST_BYTES + 1)).status_code == 413
    assert api.post("/v1/sessions", content=iter([b"{}"])).status_code == 411


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"pids": [1]}, "--any-process"),
        ({"match": "python"}, "--any-process"),
        ({"job": "a", "inject": True}, "orch up --allow-inject"),
        ({"job": "a", "inject": "agent.py"}, "valid boolean"),
        ({"pids": [1], "inject": True}, "--inject is for a job"),
        ({"job": "a", "kineto_config": "notes.txt"}, "no such option"),
        ({"job": "a", "samplers": ["sh"]}, "is not one of"),
        ([], "valid dictionary"),
    ],
)
def test_a_request_names_no_process_path_or_command(api, body, said):
    answer = api.post("/v1/sessions", json=body)

    assert answer.status_code == 400
    assert said in answer.json()["error"]


def test_a_jobs_own_ray_does_not_take_it_for_its_cluster(up):
    from ray._private.services import find_gcs_addresses

    assert up.facts["join"] not in find_gcs_addresses()


def test_commands_on_the_host_find_it_with_no_settings(up):
    checks = orch_json("doctor", env=up.env)["checks"]

    assert up.facts["address"] in checks[0]["detail"]
    assert "already running" in processes.orch("up", env=up.env, status=2).stderr


def test_sessions_on_the_same_ranks_queue_in_order_while_another_job_goes_ahead(remote, job):
    with LightJob() as other:
        other.seen_by(remote)
        first = remote.start(job.name, **LIGHT)
        queued = [remote.submit(job.name, steps=2, **LIGHT) for _ in range(4)]

        assert remote.profile(other.name, steps=2, **LIGHT).status == "complete"

    assert [s.progress().status for s in (first, *queued)] == ["running"] + ["queued"] * 4
    assert queued.pop(1).cancel().status == "cancelled"
    first.stop()
    edges = [edge for session in (first, *queued) for edge in window_ns(session.wait(90))]
    assert edges == sorted(edges)


def test_a_session_starts_at_its_step_or_its_time(remote, job):
    step = job.seen_by(remote).step + 80
    by_step = remote.profile(job.name, start_step=step, steps=2, **LIGHT)
    moment = in_a_moment(1.5)
    by_time = remote.profile(job.name, start_time=moment, steps=2, **LIGHT)

    assert [rank.steps for rank in by_step.summary.ranks] == [[step, step + 1]] * 2
    assert window_ns(by_time)[0] >= moment.timestamp() * 1e9


def test_a_schedule_repeats_and_keeps_only_its_own_last_sessions(up, remote, job):
    by_hand = remote.profile(job.name, steps=2, **LIGHT)
    flags = ("--job", job.name, "--steps", 2, "--samplers", "cprofile", "--every", "1s")
    made = orch_json("profile", *flags, "--keep", 2, env=up.client_env)["schedule"]
    seen = set()

    def finished():
        found = {s.id for s in remote.sessions(job=job.name, status="complete")}
        seen.update(found)
        return found

    wait_for(lambda: finished() and len(seen) >= 4, "three turns")
    wait_for(lambda: finished() == {by_hand.id, *sorted(seen)[-2:]}, "old sessions to go")
    assert made["id"] in processes.orch("schedules", env=up.client_env).stdout
    processes.orch("schedules", "--delete", made["id"], env=up.client_env)

    assert remote.schedules() == []
    with pytest.raises(orch.InputError, match="No schedule"):
        remote.unschedule(made["id"])


def test_a_schedule_waits_for_a_job_that_has_gone(remote):
    with LightJob() as gone:
        gone.seen_by(remote)
        made = remote.schedule(gone.name, every_s=1, start_time=in_a_moment(1), **LIGHT)

    wait_for(lambda: "No job" in (remote.schedules()[0].problem or ""), "a skipped turn")
    remote.unschedule(made.id)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"every_s": 0.1}, "--every"),
        ({"every_s": float("nan")}, "--every"),
        ({"every_s": 60, "keep": 0}, "--keep"),
        ({"every_s": 60, "start_step": 10**6}, "only once"),
        ({"every_s": 60, "duration_s": 60}, "longer than"),
        ({"every_s": 60, "ranks": 7}, "no rank 7"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(remote, job, options, said):
    with pytest.raises(orch.InputError, match=said):
        remote.schedule(job.name, **options)

    assert remote.schedules() == []


def test_schedules_and_open_sessions_survive_a_killed_controller(up, remote, job):
    schedule = remote.schedule(job.name, every_s=3600, start_time=in_a_moment(3600))
    kept, dropped = (remote.start(job.name, ranks=rank, **LIGHT) for rank in (0, 1))
    queued = remote.submit(job.name, steps=2, **LIGHT)
    tomorrow = remote.submit(job.name, start_time=in_a_moment(86_400))

    up.kill("controller_main")

    assert remote.schedules() == [schedule]
    assert dropped.cancel().status == "cancelled"
    assert kept.stop().status == "complete"
    assert queued.wait(90).status == "complete"
    assert tomorrow.progress().detail == "waiting for its start"
    assert tomorrow.cancel().status == "cancelled"
    remote.unschedule(schedule.id)


@pytest.mark.slow
def test_a_large_session_is_merged_in_processes_that_then_end(up, remote):
    def merge_processes():
        return set(up.processes("ray::")) - set(up.processes("ray::Worker"))

    # One node more than a controller merges by itself.
    stored = store_large_job(Archive(Store(str(up.folder / "store"))), 65 * 8, culprit=300)

    with ThreadPoolExecutor() as pool:
        merging = pool.submit(remote.session(stored.id).merge)
        wait_for(merge_processes, "a merge process")

    assert merging.result().status == "complete"
    assert merging.result().summary.findings[0].ranks == [300]
    wait_for(lambda: not merge_processes(), "the merge's processes to end")


@pytest.mark.slow
def test_a_frozen_worker_is_not_waited_for(up, remote):
    [worker] = up.processes("ray::WorkerActor")
    remote.jobs()

    worker.suspend()
    try:
        with pytest.raises(orch.OrchError, match="did not answer in 5 s"):
            remote.jobs()
    finally:
        worker.resume()

    up.wait_until_ready()


def test_a_killed_worker_is_replaced_unasked(up):
    [before] = up.processes("ray::WorkerActor")

    before.kill()

    wait_for(lambda: set(up.processes("ray::WorkerActor")) - {before}, "a new worker")


def test_a_worker_is_killed_in_mid_session_and_comes_back(up, remote, job):
    session = remote.start(job.name, samplers="cprofile,pyspy")
    spies = up.processes("py-spy")

    up.kill("ray::WorkerActor")

    assert session.wait(120).status == "failed"
    assert all("the worker on" in rank.reason for rank in session.summary.ranks)
    wait_for(lambda: spies and not any(map(is_alive, spies)), "py-spy to end")
    assert remote.profile(job.name, steps=2, **LIGHT).status == "complete"


def test_a_killed_head_is_started_again(up, remote, job):
    up.kill("gcs_server")

    wait_for(lambda: "Starting Ray again" in up.log.read_text(), "the supervisor to notice")
    up.wait_until_ready()
    assert remote.profile(job.name, steps=2, **LIGHT).status == "complete"
