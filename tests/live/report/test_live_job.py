"""A faulty job, profiled from the live page into S3, and everything that then works on it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

import orch as sdk
from orch.daemon.embedded import Embedded
from orch.sessions import merge as merge_job
from orch.sessions.publish import new_manifest, publish
from orch_analysis.schema.summary import Summary
from orch_storage.archive import Archive
from orch_storage.store import Store
from tests.support.browser import Tab, offline_page, part, sign_in
from tests.support.live import LiveJob
from tests.support.nvml import build_library
from tests.support.processes import orch, orch_json


@pytest.fixture(scope="module")
def controller(s3, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(build_library(tmp_path_factory.mktemp("nvml"))))
        embedded = Embedded(s3.new_store())
    yield embedded.address
    embedded.close()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("job"), "--slow-rank", 1, "--slow-s", 0.2) as running:
        yield running


@pytest.fixture(scope="module")
def remote(controller):
    return sdk.Client(controller.url, token=controller.token)


@pytest.fixture(scope="module")
def session(remote, job):
    return remote.profile(job.name, steps=12)


def test_the_report_opens_from_a_presigned_link(browser, controller, session):
    link = orch("link", session.id[:-2], "--store", controller.store_url).stdout.strip()
    assert link.startswith(os.environ["AWS_ENDPOINT_URL"]) and "Signature" in link
    with offline_page(browser, link) as page:
        expect(page.locator("h1")).to_have_text(session.verdict)
        expect(page.locator(".where").first).to_contain_text("decode")
        expect(page.locator(".heat").first.locator("i")).to_have_count(12)
        expect(page.locator("#flames [aria-pressed=true]")).to_have_text("Rank 1 against peers")
        expect(page.locator(".flame")).to_contain_text("decode")
        for chart in "CPU", "GPU power":
            expect(page.locator("figure", has_text=chart).locator(".window")).to_have_count(1)
        expect(page.locator("#coverage")).to_contain_text("What the capture cost")


def test_the_report_works_in_the_controllers_sandbox(browser, controller, session):
    url = f"{controller.url}/v1/sessions/{session.id}/files/report.html"
    headers = {"Authorization": f"Bearer {controller.token}"}
    with offline_page(browser, url, extra_http_headers=headers) as page:
        assert page.evaluate("origin") == "null"
        expect(page.locator(".flame")).to_contain_text("decode")


def test_the_bucket_has_readable_keys_and_content_types(s3, controller, session):
    bucket, _, prefix = session.url.removeprefix("s3://").partition("/")
    assert prefix.endswith(f"/{session.job}/{session.id}")
    client = s3.client()
    types = {
        Path(key).name: client.head_object(Bucket=bucket, Key=f"{prefix}/{key}")["ContentType"]
        for key in [*session.files, "manifest.json"]
    }
    assert types["report.html"] == "text/html; charset=utf-8"
    assert types["summary.json"] == types["manifest.json"] == "application/json"
    assert types["timeline.json.gz"] == types["rank-1.pt.trace.json.gz"] == "application/gzip"
    assert types["system-00000.parquet"] == "application/vnd.apache.parquet"
    assert not any("octet-stream" in kind for kind in types.values())


def test_some_ranks_download_through_the_controller_and_open(controller, session, tmp_path):
    env = {"ORCH_ADDRESS": controller.url, "ORCH_TOKEN": controller.token, "AWS_ACCESS_KEY_ID": "x"}
    folder = Path(orch_json("download", session.id, "--ranks", 1, env=env, cwd=tmp_path)["path"])
    assert [path.name for path in folder.glob("rank-*")] == ["rank-00001"]
    assert orch_json("show", folder)["findings"][0]["ranks"] == [1]
    report = tmp_path / "again.html"
    ranks = orch_json("analyze", folder, "--report", report, status=3)["ranks"]
    assert [rank["status"] for rank in ranks] == ["missing", "ok"]
    assert 'id="flames"' in report.read_text()
    with pytest.raises(sdk.InputError, match="only some ranks"):
        sdk.Client().session(folder).merge()
    session.download(folder, [0])
    assert sdk.analyze(folder).findings == session.summary.findings


def test_merging_again_through_the_controller_gives_the_same_report(controller, remote, session):
    before = session.read("report.html")
    env = {"ORCH_ADDRESS": controller.url, "ORCH_TOKEN": controller.token}
    assert orch_json("merge", session.id, env=env)["findings"][0]["title"] == session.verdict
    assert remote.session(session.id).read("report.html") == before


@pytest.mark.parametrize("broken", ["render_report", "make_figures"])
def test_a_report_that_fails_does_not_fail_the_session(session, tmp_path, monkeypatch, broken):
    archive = Archive(Store(str(tmp_path)))
    session.download(tmp_path.joinpath(*session.url.split("/")[-3:]))
    monkeypatch.setattr(merge_job, broken, lambda *_: 1 / 0)
    with ThreadPoolExecutor() as threads:
        merge_job.merge_session(archive, archive.find(session.id), threads)
    merged = sdk.Client(store=tmp_path).session(session.id)
    assert (merged.status, merged.verdict) == ("complete", session.verdict)
    assert "ZeroDivisionError" in merged.summary.warnings[-1]
    assert ("report.html" in merged.files) == (broken == "make_figures")


def test_a_check_for_a_hang_has_a_report_too(browser, remote, job):
    with offline_page(browser, remote.hang(job.name).link()) as page:
        expect(page.locator("#stacks")).to_contain_text("train.py")


def test_the_live_page_runs_a_session_and_keeps_its_token_to_itself(
    browser, controller, remote, job
):
    named = new_manifest("analysis", None, "</script><b>")
    publish(Archive(Store(controller.store_url)), named, Summary())
    tab = Tab(browser, controller.url)
    page = tab.page
    assert tab.response.status == 401
    sign_in(page, "a guess")
    expect(page.get_by_role("alert")).to_contain_text("not this controller's token")
    expect(page.locator("#view")).to_be_empty()
    assert all("401" in error for error in tab.errors)
    tab.errors.clear()

    sign_in(page, controller.token)
    expect(part(page, "Sessions").locator("li", has_text=named.id)).to_contain_text(named.job)
    row = part(page, "Jobs").locator("li", has_text=job.name)
    expect(row).to_contain_text(" ms a step")
    row.get_by_role("link", name=job.name).click()
    page.get_by_label("Profile for").select_option(label="15 min, metrics only")
    page.get_by_role("button", name="Profile").click()
    for chart in "CPU", "GPU power":
        line = page.locator(".running figure", has_text=chart).locator("path").first
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))
    (running,) = remote.sessions(status="running")
    assert running.id not in [old.id for old in remote.prune(keep=0, dry_run=True)]
    with pytest.raises(sdk.InputError, match="still running"):
        running.delete()

    page.get_by_role("button", name="Stop", exact=True).click()
    page.locator("li", has_text=running.id).locator(".what").get_by_role("link").click()
    report = page.frame_locator("iframe")
    report.get_by_role("link", name="Machines").click()
    expect(report.locator("figure", has_text="CPU")).to_be_visible()
    assert report.locator("body").evaluate("() => origin") == "null"

    assert tab.errors == []
    assert all(url.startswith(controller.url) for url in tab.requests)
    assert controller.token not in json.dumps([tab.requests, page.context.storage_state()])
    assert page.context.cookies() == []
    page.get_by_role("button", name="Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0
    page.close()

    remote.session(running.id).delete()
    assert running.id not in [left.id for left in remote.sessions()]
    job.assert_unharmed()
