"""Whole tasks on the live page of a real `orch up`, as someone on call would do them."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import live_page, part
from tests.support.live import EventfulJob
from tests.support.service import LightJob
from tests.support.watching import watching

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(s3, tmp_path_factory):
    with watching(tmp_path_factory.mktemp("up"), store=s3.new_store()) as running:
        yield running


@pytest.fixture
def page(browser, service):
    with live_page(browser, service.up.facts["address"], service.up.token) as opened:
        yield opened


def row_of(page, job):
    return part(page, "Jobs").locator("li", has_text=job.name)


def expect_even_after_a_reload(page, locator, text):
    expect(locator).to_contain_text(text)
    page.reload()
    expect(locator).to_contain_text(text)


def test_from_an_incident_to_its_report_to_a_comparison_and_back(page, service, tmp_path):
    with service.watch(EventfulJob(tmp_path, "--step-s=0.1", "--slow-s=0.06")) as job:
        job.wait_for_steps(120)
        job.begin("slow", 1)
        service.announced(job)
        expect_even_after_a_reload(page, row_of(page, job), "incident")
        expect(part(page, "Incidents").locator(".where")).to_contain_text("in gate")

        row_of(page, job).get_by_role("link", name=job.name).click()
        expect_even_after_a_reload(page, part(page, "History"), "in gate")
        part(page, "Incidents").locator(".what").get_by_role("link").first.click()
        report = page.frame_locator("iframe")
        expect_even_after_a_reload(page, report.locator(".where").first, "in gate")
        expect(report.locator("#coverage")).to_contain_text(service.only(job, "slowdown").id)
        page.get_by_label("Compare with").select_option(index=1)
        expect_even_after_a_reload(page, report.locator("h1"), "Slower by")
        expect(report.locator("table").first).to_contain_text("in gate")

        page.go_back()
        expect(report.locator(".where").first).to_contain_text("in gate")
        page.go_back()
        job.undo("slow")
        service.wait_until_closed(job)
        # A comparison takes the new speed for the job's own only once it has lasted.
        job.wait_for_steps(150)
        page.get_by_role("button", name="Profile").click()
        expect(part(page, "Sessions").locator(".status.complete")).to_have_count(2)
        page.get_by_role("button", name="Compare").click()
        expect(report.locator("h1")).to_contain_text("Faster by")
        page.go_back()
        page.go_back()
        expect(row_of(page, job)).to_contain_text("stepping")


def test_a_hung_job_says_what_to_do_next_even_before_its_first_step(page, tmp_path, request):
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "hang-1").touch()
    late = EventfulJob(tmp_path / "late")
    request.addfinalizer(late.end)
    with EventfulJob(tmp_path / "job", "--step-s=0.05") as job:
        job.wait_for_steps(20)
        job.begin("hang", 1)
        expect(row_of(page, late)).to_contain_text("No first step for")
        expect(row_of(page, job)).to_contain_text("No step for")
        expect(row_of(page, job)).not_to_contain_text("ms a step")

        row_of(page, job).get_by_role("link", name="Look for a hang").click()
        page.get_by_role("button", name="Look for a hang").click()
        part(page, "Sessions").locator(".what").get_by_role("link").click()

        expect(page.frame_locator("iframe").locator(".where")).to_contain_text("in wait_for_lock")


def test_a_frozen_stopped_or_crashed_controller_shows_and_the_page_carries_on(page, service):
    silence = page.get_by_text("The controller has not answered since")
    profile, stop = (page.get_by_role("button", name=n, exact=True) for n in ("Profile", "Stop"))
    with LightJob() as job:
        row_of(page, job).get_by_role("link").click()
        expect(profile).to_be_enabled()
        [controller] = service.up.processes("controller_main")
        controller.suspend()
        expect(silence).to_be_in_viewport(timeout=15_000)
        expect(profile).to_be_disabled()
        controller.resume()
        expect(silence).to_be_hidden()

        service.up.stop()
        expect(silence).to_be_in_viewport()
        expect(profile).to_be_disabled()
        service.up.start()
        expect(profile).to_be_enabled()

        page.get_by_label("Profile for").select_option(label="15 min, metrics only")
        profile.click()
        expect(page.locator(".running figure").first).to_be_visible()
        service.up.kill("controller_main")
        service.up.wait_until_ready()
        page.reload()
        expect(page.locator(".running figure").first).to_be_visible()
        stop.click()
        expect(part(page, "Sessions")).to_contain_text("complete")
        expect(profile).to_be_enabled()
