"""The live page in a real browser, on a controller in this process and ranks with real agents."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect

from orch.sessions.publish import new_manifest, publish
from orch_analysis.schema.summary import RankSummary, Summary
from tests.support.browser import PHONE, fits_the_window, part
from tests.support.service import LightJob
from tests.support.service_fixtures import job, service
from tests.support.site import poll_now, store_session

__all__ = ["job", "service"]

LONG_NAME = "pretrain-" + "llama3_70b_" * 12 + "the-end"


def open_job(page, name):
    part(page, "Jobs").get_by_role("link", name=name).click()
    expect(page.get_by_role("button", name="Profile")).to_be_enabled()


def test_reports_open_one_after_another_and_survive_a_reload(site, service):
    titles = ["The first.", "The second."]
    for title in titles:
        store_session(service, "train", title)
    with site.open("sessions") as page:
        for title in (*titles, titles[0]):
            page.get_by_role("link", name=title).click()
            expect(page.frame_locator("iframe").locator("h1")).to_have_text(title)
            page.go_back()
        page.go_forward()
        page.reload()
        expect(page.frame_locator("iframe").locator("h1")).to_have_text(titles[0])


def test_every_session_is_reached_by_pages_and_by_job(site, service):
    # In one second, which a date could not page through.
    ids = sorted(
        store_session(service, f"job-{n % 5}", created_ns=1_790_000_000 * 10**9) for n in range(25)
    )
    with site.open("sessions", timezone_id="UTC", locale="en-GB") as page:
        listed = page.locator("li code")
        expect(listed).to_have_text(ids[:4:-1])
        expect(page.locator("li time").first).to_contain_text("2026, 14:13:20")
        expect(page.locator("li").first).to_contain_text("41.5 ms")
        page.get_by_role("link", name="Older sessions").click()
        expect(listed).to_have_text(ids[4::-1])
        expect(page.get_by_role("link", name="Older sessions")).to_have_count(0)
        page.get_by_label("Job", exact=True).fill("job-3")
        page.get_by_role("button", name="Filter").click()
        page.reload()
        expect(page.locator("li").get_by_role("link", name="job-")).to_have_text(["job-3"] * 5)


def test_a_double_click_starts_one_session_of_metrics_which_disables_nothing(site, service, job):
    with site.open() as page:
        open_job(page, job)
        page.get_by_label("Profile for").select_option(label="15 min, metrics only")
        page.get_by_role("button", name="Profile").dblclick(delay=120)
        expect(page.locator(".running figure", has_text="CPU")).to_be_visible()
        [session] = service.archive.search()
        expect(page.locator(".running")).to_contain_text(session.id)
        expect(page.locator(".running")).to_contain_text("min left")
        for name in "Profile", "Look for a hang":
            expect(page.get_by_role("button", name=name)).to_be_enabled()

        page.get_by_role("button", name="Stop", exact=True).click()

        expect(page.locator("li", has_text=session.id)).to_contain_text("complete")


@pytest.mark.slow
def test_a_job_is_profiled_and_looked_at_while_its_metrics_are_recorded(site, job):
    with site.open() as page:
        open_job(page, job)
        page.get_by_label("Profile for").select_option(label="15 min, metrics only")
        page.get_by_role("button", name="Profile").click()
        metrics = page.locator(".running", has_text="Recording the metrics")
        expect(metrics.locator("figure").first).to_be_visible()
        reports = part(page, "Sessions").locator(".what a")

        page.get_by_role("button", name="Look for a hang").click()
        expect(reports).to_have_count(1)
        page.get_by_label("Profile for").select_option(label="10 steps")
        page.get_by_role("button", name="Profile").click()

        expect(reports).to_have_count(2)
        expect(metrics).to_contain_text("min left")


def test_a_job_keeps_its_row_when_others_come_and_when_it_ends(site):
    def names():
        return part(page, "Jobs").locator("li b").all_text_contents()

    with site.open() as page, contextlib.ExitStack() as jobs:
        first = jobs.enter_context(LightJob())
        row = part(page, "Jobs").locator("li", has_text=first.name)
        expect(row).to_contain_text("stepping")
        before = names()
        expect(part(page, "Jobs")).to_contain_text(jobs.enter_context(LightJob()).name)
        expect(row.locator(".spark path")).to_have_count(1)

        for process in first.processes:
            process.terminate()

        expect(row).to_contain_text("It was stopped")
        assert names()[: len(before)] == before
        page.reload()
        expect(row).to_contain_text("ended")


def test_an_error_is_in_view_and_clears(site, job):
    with site.open(**PHONE) as page:
        open_job(page, job)
        problem = page.get_by_text("A comparison takes two profiles")
        for clear in ("Dismiss", "Watch"):
            page.get_by_role("button", name="Compare").click()
            page.mouse.wheel(0, 2000)
            expect(problem).to_be_in_viewport()
            page.get_by_role("button", name=clear).click()
            expect(problem).to_be_hidden()
        expect(page.get_by_role("button", name="Stop watching")).to_be_visible()


def test_an_error_goes_when_its_cause_has(site, service, job, tmp_path):
    with site.open() as page:
        open_job(page, job)
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        (tmp_path / "store").touch()
        with page.expect_response("**/page/ready"):
            page.get_by_role("button", name="Profile").click()
        expect(page.locator("#problem")).to_contain_text("Cannot write to the store")

        (tmp_path / "store").unlink()

        expect(page.locator(".notice:visible")).to_have_count(0)


def test_a_store_that_cannot_be_read_is_not_an_empty_one(site, service, tmp_path):
    with site.open("sessions") as page:
        expect(page.get_by_text("No session is stored yet.")).to_be_visible()
        shutil.rmtree(tmp_path / "store")
        (tmp_path / "store").touch()
        poll_now(page)
        expect(page.locator("#view .notice")).to_contain_text(str(tmp_path / "store"))
        expect(page.get_by_text("No session is stored yet.")).to_be_hidden()

        (tmp_path / "store").unlink()
        poll_now(page)
        expect(page.locator("#view .notice")).to_be_hidden()


def test_a_phone_shows_long_names_verdicts_and_buttons_whole(site, service, job):
    store_session(service, LONG_NAME)
    with site.open(**PHONE) as page:
        # Each list loads by itself, and moves those below it.
        expect(part(page, "Jobs")).to_contain_text(job)
        expect(part(page, "Incidents")).to_contain_text("No incident")
        for shown in LONG_NAME, "It is slow.":
            link = page.get_by_role("link", name=shown)
            link.scroll_into_view_if_needed()
            expect(link).to_be_in_viewport(ratio=1)
        assert fits_the_window(page)
        open_job(page, job)
        for button in page.locator("#view .actions button").all():
            expect(button).to_be_in_viewport(ratio=1)
        assert fits_the_window(page)


def test_a_problem_of_every_rank_is_not_put_on_the_first(service):
    manifest = new_manifest("profile", None, "train")
    ranks = [RankSummary(rank=rank, status="partial", reason="nvml: no GPU") for rank in range(8)]

    publish(service.archive, manifest, Summary(ranks=ranks))

    assert manifest.reason == "Ranks 0-7 are partial: nvml: no GPU."
