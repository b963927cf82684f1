"""The watcher on an in-process worker and real agents: the record, restarts and retention."""

import json
import os
import re
import secrets
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

import orch
from orch.api.app import create_app
from orch.daemon.options import UpOptions, make_plan
from orch.settings import WatchOptions
from orch.triggers.choices import Choices
from orch.triggers.watch import Watcher
from orch_analysis.schema.watch import WatchedJob
from orch_storage import watching
from tests.support.live import JOBS
from tests.support.processes import end_tree, wait_for
from tests.support.service import LightJob
from tests.support.watching import Receiver

CHART_FILES = Path(__file__).parents[3] / "helm" / "files"


class Watching:
    """A controller whose clock is hurried along while a test waits."""

    def __init__(self, service, **options):
        self.service, self.controller = service, service.controller()
        self.watcher = Watcher(self.controller, WatchOptions(**options), "http://head")
        app = create_app(self.controller, "token", None, self.watcher)
        self.api = TestClient(app, headers={"Authorization": "Bearer token"})

    def until(self, condition):
        return wait_for(lambda: self.service.clock.skip(0.5) or condition(), timeout_s=40)

    def launch_of(self, job):
        def stepping():
            own = (one for one in self.watcher.launches.all.values() if one.job == job.name)
            return next(
                (one for one in own if len(one.stepping) == job.size and one.step > 20), None
            )

        return self.until(stepping)

    def incidents(self, job):
        return self.api.get("/v1/incidents", params={"job": job.name}).json()

    def crash(self, job):
        self.launch_of(job)
        job.crash(rank=1)

    def wait_until_forgotten(self, job):
        """Until the job's end has been judged and stored, and the worker has dropped it."""
        launches = self.watcher.launches
        self.until(
            lambda: launches.answering and all(o.job != job.name for o in launches.all.values())
        )


@pytest.fixture
def job():
    with LightJob(step_s=0.01) as running:
        yield running


def test_a_crash_while_no_controller_runs_is_announced_once_by_those_that_follow(service, job):
    with Receiver() as receiver:
        first = Watching(service, webhook=receiver.url)
        first.api.post("/v1/watches", json={"job": job.name})
        first.launch_of(job)
        first.controller.close(10)
        job.crash(rank=1)

        second = Watching(service, webhook=receiver.url)
        second.until(lambda: any(one.is_announced for one in second.watcher.incidents.all()))
        second.until(lambda: not second.watcher.incidents.unsaved())
        second.controller.close(10)
        third = Watching(service, webhook=receiver.url)
        third.until(lambda: third.watcher.incidents.is_loaded)
        third.wait_until_forgotten(job)

    [incident] = third.incidents(job)
    assert incident["findings"][0]["title"].startswith("Rank 1 was ended by SIGSEGV")
    assert [call["incident"]["id"] for call in receiver.calls] == [incident["id"]]
    assert "is_announced" not in incident


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_rank_under_multiprocessing_gives_its_exception(service, tmp_path, method):
    job, up = SimpleNamespace(name=f"job-{secrets.token_hex(4)}", size=2), Watching(service)
    up.api.post("/v1/watches", json={"job": job.name})
    command = [sys.executable, JOBS / "spawned.py", method, tmp_path / "flag"]
    parent = subprocess.Popen(command, env=os.environ | {"ORCH_JOB": job.name})
    try:
        up.launch_of(job)
        (tmp_path / "flag").touch()
        [finding] = up.until(lambda: [f for one in up.incidents(job) for f in one["findings"]])
    finally:
        end_tree(parent)

    assert finding["title"].startswith("Rank 1 raised KeyError")
    assert finding["location"].endswith(" in train")


def test_a_job_started_again_under_the_same_run_id_keeps_both_histories(service, job, monkeypatch):
    up = Watching(service)
    old = up.launch_of(job)
    job.__exit__()
    up.wait_until_forgotten(job)
    wait_for(lambda: old.name[:15] < f"{datetime.now(UTC):%Y%m%d-%H%M%S}")
    monkeypatch.setattr(secrets, "token_hex", lambda _: job.name.removeprefix("light-"))
    with LightJob(step_s=0.01) as again:
        monkeypatch.undo()
        new = up.launch_of(again)
        up.until(lambda: len(watching.history_folders(service.archive.store, job.name)) == 2)
        live = up.api.post("/v1/history", json={"job": job.name}).json()
        ended = up.api.post("/v1/history", json={"job": job.name, "run": old.name}).json()

    assert new.run.id == old.run.id
    assert (live["is_running"], [run["run"] for run in live["earlier_runs"]]) == (True, [old.name])
    assert (ended["is_running"], ended["ranks"]) == (False, [0, 1])
    assert ended["steps"] >= old.step
    assert service.archive.search(job=job.name) == []


def test_what_is_over_is_deleted_only_once_it_is_old(service, job):
    up = Watching(service, retain_s=7 * 86_400)
    up.api.post("/v1/watches", json={"job": job.name})
    store = service.archive.store
    up.crash(job)

    def kept():
        return [
            len(watching.load_incidents(store, job.name, None)),
            len(service.archive.search(job=job.name)),
            len(watching.history_folders(store, job.name)),
        ]

    up.wait_until_forgotten(job)
    up.until(lambda: kept() == [1, 1, 1])
    service.clock.skip(2 * 86_400)
    up.until(lambda: up.incidents(job)[0]["closed"] and not up.watcher.incidents.unsaved())
    assert kept() == [1, 1, 1]

    service.clock.skip(6 * 86_400)
    up.until(lambda: kept() == [1, 1, 0])
    service.clock.skip(2 * 86_400)
    up.until(lambda: kept() == [0, 0, 0])


def test_metrics_follow_jobs_and_have_all_that_the_rules_and_the_dashboard_use(service, job):
    up = Watching(service)
    up.api.post("/v1/watches", json={"job": job.name})
    up.launch_of(job)

    def scraped():
        text = up.api.get("/metrics").text
        return f'orch_lost_time_ratio{{job="{job.name}"' in text and text

    text = up.until(scraped)

    step_s = re.search(rf'orch_step_seconds{{job="{job.name}",scope="[^"]+"}} (.+)', text)[1]
    assert float(step_s) == pytest.approx(0.01, rel=0.9)
    assert set(re.findall(r'[{,](\w+)="', text)) == {"job", "scope", "kind"}
    used = re.findall(
        r"orch_\w+",
        "".join((CHART_FILES / name).read_text() for name in ("rules.yaml", "dashboard.json")),
    )
    assert set(used) <= set(re.findall(r"# TYPE (\w+)", text))
    assert up.api.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_a_choice_outlasts_the_controller_and_never_follows_its_name_to_another_scope(service):
    Watching(service).api.post("/v1/watches", json={"job": "a/b", "off": True})
    choices = Choices(service.archive.store, by_default=True)
    assert [one.scope for one in choices.listed().jobs] == [None]

    choices.bind("a/b", "vision")
    choices.bind("a/b", "bank")

    assert [(one.job, one.scope) for one in choices.listed().jobs] == [("a/b", "vision")]
    assert (choices.is_watched("a/b", "vision"), choices.is_watched("a/b", "bank")) == (False, True)


def test_a_choice_for_a_job_that_has_just_started_replaces_the_one_from_before(service):
    choices = Choices(service.archive.store, by_default=False)
    choices.choose(WatchedJob(job="train", scope=None, is_watched=True), set(), None)

    listed = choices.choose(WatchedJob(job="train", scope=None, is_watched=False), {"vision"}, None)

    assert listed.jobs == [WatchedJob(job="train", scope="vision", is_watched=False)]


def test_no_request_sets_a_webhook(service):
    reply = Watching(service).api.post("/v1/watches", json={"job": "a", "webhook": "http://x"})

    assert reply.status_code == 400


def test_a_damaged_or_newer_incident_is_skipped(service):
    store = service.archive.store
    store.write(".orch/incidents/20260301-000000-0000000-a.json", b"\xff{")
    store.write(
        ".orch/incidents/20260301-000000-0000001-a.json", json.dumps({"schema_version": 2}).encode()
    )

    assert orch.Client(store=store.url).incidents() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"webhook": "hooks.example/SECRET"}, "takes an http"),
        ({"retain": 0.0}, "--retain must be over 0"),
        ({"join": "head", "watch": True}, "do not go together"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(orch.InputError, match=message) as caught:
        make_plan(UpOptions(**options))

    assert "SECRET" not in str(caught.value)
