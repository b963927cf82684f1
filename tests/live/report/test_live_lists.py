"""The live page's incidents, sessions and comparisons, from records that are put in the store."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from orch.sessions.publish import new_manifest, publish
from orch_analysis.history.run import moment
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.roles import IDLE
from orch_analysis.schema.summary import Summary
from orch_workers.spec import SessionSpec
from tests.support.browser import part
from tests.support.processes import wait_for
from tests.support.service import LightJob
from tests.support.service_fixtures import job, service
from tests.support.simulated_run import SLOW_LAYER, SimulatedRun
from tests.support.site import SCOPE, store_incident, store_launch, store_session

__all__ = ["job", "service"]

SLOW = Finding(
    cause="python",
    cost_ms=50,
    ranks=[1],
    title="Rank 1 is slow.",
    location="train.py:26 in gate",
    since_step=200,
    role="rollout",
)


def profile(site, job):
    """Records a moment of metrics, which come with the job's history."""
    run = site.controller.submit(SessionSpec(job=job, samplers=["system"], duration_s=0.3))
    assert run.finished.wait(60)
    return run.manifest.id


def find(page, text):
    part(page, "Jobs").get_by_label("Job", exact=True).fill(text)
    page.get_by_role("button", name="Filter").click()
    expect(page).to_have_url(re.compile("match="))


def test_an_incident_shows_its_line_and_role_and_is_compared_with_no_capture(site, service):
    run = SimulatedRun(extra=lambda step, rank: [(SLOW_LAYER, 50)] * (rank * (200 <= step < 400)))
    recovered = moment(run.advance(399).now_ns)
    launch = store_launch(service, "train", run.advance(1000))
    report = new_manifest("analysis", SCOPE, "train")
    publish(service.archive, report, Summary(findings=[SLOW]))
    notes = [f"Note {n}." for n in range(6)]
    store_incident(
        service, "train", SLOW, run=launch, closed=recovered, session=report.id, notes=notes
    )
    with site.open("incidents") as page:
        row, frame = page.locator("li"), page.frame_locator("iframe")
        expect(row.locator(".where")).to_have_text("train.py:26 in gate · role rollout")
        expect(row).to_contain_text("run 0a1b2c3d")
        expect(row.locator("p:visible", has_text="Note")).to_have_text(notes[-2:])

        row.get_by_role("link", name="Compare with the steps before 200").click()
        # The thousand steps after it was over are left out.
        expect(frame.locator("h1")).to_contain_text(re.compile(r"[Ss]lower by (4[6-9]|5[0-3])"))
        expect(frame.locator("body")).to_contain_text("in gate")

        page.go_back()
        row.get_by_role("link", name=SLOW.title).click()
        expect(page.locator(".heading")).to_contain_text("run 0a1b2c3d")
        page.get_by_label("Compare with").select_option(label="The steps before 200")
        expect(frame.locator("h1")).to_contain_text(re.compile("[Ss]lower by"))


def test_no_verdict_and_a_look_for_a_hang_are_listed_as_what_they_are(site, service, job):
    idle = new_manifest("profile", SCOPE, "serve")
    publish(service.archive, idle, Summary(warnings=[IDLE]))
    old = new_manifest("profile", SCOPE, "serve")
    publish(service.archive, old, Summary(warnings=[IDLE]))
    service.archive.save(old.model_copy(update={"headline": None}))
    look = site.controller.submit(SessionSpec(job=job), "hang")
    assert look.finished.wait(60)
    with site.open("sessions") as page:
        rows = [page.locator("li", has_text=one.id) for one in (idle, old, look.manifest)]
        expect(rows[0]).to_contain_text("No verdict: the job waited for work")
        expect(rows[1]).to_contain_text("Open its report")
        expect(rows[2]).to_contain_text("look for a hang")
        expect(rows[2]).to_contain_text("No hang: the job is advancing")
        expect(rows[2]).to_contain_text(f"run {look.manifest.run}")
        expect(page.get_by_text("No finding")).to_have_count(0)
        grey = page.locator("li small").first.evaluate("text => getComputedStyle(text).color")
        for row in rows:
            expect(row.locator(".status")).to_have_css("color", grey)


@pytest.mark.slow
def test_a_comparison_runs_forwards_from_either_session(site):
    def profile_at(step_s, name=None):
        with LightJob(1, step_s, name=name) as job:
            jobs = site.controller.jobs
            wait_for(lambda: any(one.name == job.name and (one.step or 0) > 60 for one in jobs()))
            return job.name, profile(site, job.name)

    name, earlier = profile_at(0.01)
    _, later = profile_at(0.03, name)
    for own, group, other_ms in (earlier, "Later", r"(29|30)\."), (later, "Earlier", r"(9|10)\."):
        with site.open(f"report?id={own}") as page:
            option = page.locator(f"optgroup[label^={group}] option")
            expect(option).to_have_text(re.compile(rf"UTC · {other_ms}\d+ ms · run \w{{8}} · \w+"))
            page.get_by_label("Compare with").select_option(index=1)
            headline = page.frame_locator("iframe[title=Comparison]").locator("h1")
            expect(headline).to_contain_text(re.compile("[Ss]lower by"))


def test_every_incident_is_reached_by_pages_and_any_part_of_a_name_finds_a_job(site, service):
    began, run = datetime.now(UTC) - timedelta(hours=1), SimulatedRun(ranks=1).advance(10)
    names = [f"Llama Über-paged-{n}" if n < 2 else f"paged-{n}" for n in range(45)]
    for n, name in enumerate(names):
        opened = began + timedelta(seconds=n)
        store_incident(service, name, SLOW, opened=opened)
        store_launch(service, name, run, started_ns=round(opened.timestamp() * 1e9))
    for name in names[:3]:
        store_session(service, name)
    with site.open("incidents") as page:
        listed = page.locator(".owner a")
        for first in 44, 24:
            expect(listed).to_have_text(names[first : first - 20 : -1])
            page.get_by_role("link", name="Older incidents").click()
        expect(listed).to_have_text(names[4::-1])
        expect(page.get_by_role("link", name="Older incidents")).to_have_count(0)

        page.get_by_role("link", name="Jobs").click()
        find(page, "paged")
        expect(page.locator("li b")).to_have_count(20)
        page.get_by_role("link", name="Older runs").click()
        expect(page.locator("li b")).to_have_text(names[24:4:-1])

        page.get_by_role("link", name="Jobs").click()
        find(page, "MA üB")
        expect(part(page, "Jobs").locator("li b")).to_have_text(names[1::-1])
        for title in "Incidents", "Sessions":
            expect(part(page, title).locator(".owner a")).to_have_text(names[1::-1])


def test_every_time_is_in_utc_wherever_the_browser_is(site, service):
    launch = store_launch(service, "train", SimulatedRun(step_ms=1000, noise=0).advance(60))
    store_incident(service, "train", SLOW, run=launch, opened=moment(1_700_000_030 * 10**9))
    store_session(service, "train", created_ns=1_700_000_040 * 10**9)
    with site.open("?match=train", timezone_id="Asia/Tokyo", locale="en-GB") as page:
        expect(part(page, "Jobs").locator("li", has_text=SCOPE)).to_contain_text(
            re.compile("finished .* 22:14:20 UTC.*Started 14 Nov 2023, 22:13:20 UTC")
        )
        expect(part(page, "Incidents").locator("time")).to_have_text("14 Nov 2023, 22:13:50 UTC")
        expect(part(page, "Sessions").locator("time")).to_have_text("14 Nov 2023, 22:14:00 UTC")
