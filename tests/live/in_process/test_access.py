"""What a token that is bound to a scope can get, on every route."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from orch.api import live
from orch.api.app import create_app
from orch.api.tokens import Tokens
from orch.errors import InputError
from orch.sessions import controller as controller_module
from orch.settings import WatchOptions
from orch.triggers.schedule import Scheduler
from orch.triggers.watch import Watcher
from orch_storage import watching
from orch_workers.discovery import find_ranks
from tests.support.processes import wait_for
from tests.support.service import LightJob

TOKENS = """
[[tokens]]
name = "bank"
token = "the-other-teams-token"
scopes = ["bank"]
may = "profile"

[[tokens]]
name = "viewer"
token = "a-token-that-only-reads"
scopes = ["{scope}"]
"""
OTHER, READER = "the-other-teams-token", "a-token-that-only-reads"
METRICS_ONLY = {"samplers": "system", "duration_s": 0.1}


@pytest.fixture
def scope(job):
    return next(process.scope for process in find_ranks("node") if job in process.names)


@pytest.fixture
def app(service, tmp_path, scope):
    (tmp_path / "tokens.toml").write_text(TOKENS.format(scope=scope))
    controller = service.controller()
    watcher = Watcher(controller, WatchOptions(), "http://head")
    return create_app(
        controller, "operator", Scheduler(controller), watcher, tmp_path / "tokens.toml"
    )


def client(app, token):
    return TestClient(app, headers={"Authorization": f"Bearer {token}"})


def routes(app):
    """Every method and path, those of the live page included."""
    listed = app.openapi()["paths"]
    found = [(method.upper(), path) for path in listed for method in listed[path]]
    page = [(method, route.path) for route in live.router.routes for method in route.methods]
    return [*found, *page, ("GET", "/openapi.json")]


def test_another_scopes_token_gets_nothing_on_any_route(app, service, job, scope):
    operator, other = client(app, "operator"), client(app, OTHER)
    done = operator.post("/v1/sessions", json={"job": job, **METRICS_ONLY}).json()["id"]
    operator.get(f"/v1/sessions/{done}/progress?wait_s=5")
    later = {"job": job, "start_time": "2999-01-01T00:00Z", **METRICS_ONLY}
    waiting = operator.post("/v1/sessions", json=later).json()["id"]
    schedule = operator.post("/v1/schedules", json={"spec": later, "every_s": 9999}).json()["id"]
    with LightJob() as crashed:
        operator.post("/v1/watches", json={"job": crashed.name, "scope": scope})
        wait_for(
            lambda: (
                service.clock.skip(0.5)
                or f'orch_step_seconds{{job="{crashed.name}' in operator.get("/metrics").text
            )
        )
        crashed.crash(rank=0)
        wait_for(lambda: service.clock.skip(0.5) or operator.get("/v1/incidents").json())
    wait_for(lambda: watching.history_folders(service.archive.store, crashed.name))
    secrets = [job, crashed.name, done, waiting, schedule]
    pid = next(process.pid for process in find_ranks("node") if job in process.names)
    bodies = [
        {"job": name} | extra
        for name in (job, crashed.name, "x")
        for extra in ({}, {"scope": scope})
    ]
    bodies += [{"pids": [pid]}, {"match": "light.py"}]

    tried = 0
    for method, template in routes(app):
        for session in (done, waiting, "latest", done[:4]) if "{session}" in template else [""]:
            path = template.format(session=session, schedule=schedule, key="summary.json")
            for body in bodies if method == "POST" and "{" not in template else [None]:
                is_watch = path == "/v1/watches"
                body = {"spec": body, "every_s": 9999} if body and "schedules" in path else body
                reply = other.request(method, f"{path}?first_step=0&end_step=999", json=body)
                if path.startswith("/page/"):
                    for name in (job, crashed.name):
                        aimed = other.get(path, params={"job": name, "scope": scope})
                        assert aimed.status_code in (400, 404) or name not in aimed.text, path
                asked = f"{path} {body}"
                tried += 1
                # It may choose any name in its own scope, and is then told its own choices.
                told = (
                    [] if is_watch else [s for s in secrets if s in reply.text and s not in asked]
                )
                assert told == [], (method, asked)
                assert f'"scope":"{scope}"' not in reply.text
                if "{" in template or (method == "POST" and not is_watch):
                    assert reply.status_code in (400, 404), (method, asked)

    assert tried > 80
    assert operator.get(f"/v1/sessions/{waiting}/progress").json()["status"] == "queued"
    assert [one["id"] for one in operator.get("/v1/schedules").json()] == [schedule]
    assert operator.get(f"/v1/sessions/{done}").status_code == 200
    # The same requests do show that scope to a token of its own.
    reader = client(app, READER)
    for path in (
        "/v1/jobs",
        "/v1/sessions",
        "/v1/schedules",
        "/page/stored",
        "/page/running",
        "/page/jobs",
    ):
        assert job in reader.get(path).text
    for path in ("/v1/incidents", "/v1/watches", "/metrics"):
        assert crashed.name in reader.get(path).text
    assert reader.post("/v1/history", json={"job": crashed.name}).json()["ending"]


def test_a_token_that_reads_changes_nothing(app, job):
    changing = [(m, path) for m, path in routes(app) if m != "GET" and "history" not in path]

    codes = {
        client(app, READER).request(m, path, json={"job": job}).status_code for m, path in changing
    }

    assert codes == {403}


def test_each_action_has_one_audit_line_and_no_token(app, job, scope, caplog):
    caplog.set_level(logging.INFO, "orch.api.access")

    session = client(app, "operator").post("/v1/sessions", json={"job": job, **METRICS_ONLY}).json()
    client(app, READER).get("/v1/sessions")
    client(app, READER).delete("/v1/sessions/a%0Ab")
    client(app, "a-wrong-token").get("/v1/jobs")

    prefix = f"{scope}/{job}/{session['id']}"
    assert [r.getMessage() for r in caplog.records if r.name == "orch.api.access"] == [
        f"audit: operator at testclient got 200 for POST /v1/sessions {prefix}",
        r"audit: viewer at testclient got 403 for DELETE /v1/sessions/a\nb",
        "audit: - at testclient got 401 for GET /v1/jobs",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_is_followed_as_it_changes_and_a_bad_one_opens_nothing(tmp_path, encoding):
    path = tmp_path / "tokens.toml"
    path.write_text(TOKENS, encoding, newline="\r\n")
    tokens = Tokens("operator", str(path))
    assert tokens.caller(OTHER.encode()).scopes == {"bank"}

    path.write_text(TOKENS.replace("scopes", "scope"))

    with pytest.raises(InputError, match="no file of tokens"):
        tokens.check()
    assert tokens.caller(OTHER.encode()) is None
    assert tokens.caller(b"operator").scopes is None


def test_submissions_at_one_moment_do_not_pass_the_cap(app, job, monkeypatch):
    monkeypatch.setattr(controller_module, "_MAX_OPEN_SESSIONS", 3)
    later = {"job": job, "start_time": "2999-01-01T00:00Z"}

    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(
            lambda _: client(app, "operator").post("/v1/sessions", json=later), range(12)
        )

    assert sum(reply.is_success for reply in replies) == 3
