"""The live page tells a job's runs apart, and keeps them once they have ended."""

import os
import secrets
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from orch_analysis.schema.watch import WatchedJob
from orch_storage import watching
from orch_storage.archive import Archive
from orch_storage.store import Store
from tests.support.browser import part
from tests.support.processes import end_tree, wait_for
from tests.support.roles import server
from tests.support.service import LightJob
from tests.support.service_fixtures import service
from tests.support.simulated_run import START_NS, SimulatedRun
from tests.support.site import SCOPE, Site, poll_now, store_launch

__all__ = ["service"]


def on_port(port):
    """The port only names the run. A light job opens none."""
    return lambda rank: {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def soon(site, condition):
    return wait_for(lambda: site.service.clock.skip(0.5) or condition())


def launch_of(site, job):
    """Returns the job's launch, once it has made steps and its record is stored."""

    def stored():
        folders = watching.history_folders(site.service.archive.store, job.name)
        for launch in site.watcher.launches.all.values():
            pids = {process.pid for process in launch.run.ranks.values()}
            is_stored = any(folder.endswith(launch.name) for folder in folders)
            if (
                pids == {process.pid for process in job.processes}
                and launch.step > 20
                and is_stored
            ):
                return launch
        return None

    return soon(site, stored)


def watch_it_crash(site, job, launch):
    site.watcher.choices.choose(
        WatchedJob(job=job.name, scope=launch.run.scope, is_watched=True), set(), None
    )
    job.crash(rank=1)
    stored = site.service.archive.store, job.name, None
    soon(site, lambda: any(one.findings for one in watching.load_incidents(*stored)))


@pytest.mark.slow
def test_ended_jobs_are_reached_in_s3_after_a_restart(browser, service, s3):
    service.archive = Archive(Store(s3.new_store()))
    with Site(browser, service) as site, LightJob() as crashed, LightJob() as stopped:
        launch_of(site, stopped)
        launch = launch_of(site, crashed)
        for process in stopped.processes:
            process.terminate()
        watch_it_crash(site, crashed, launch)
        names = {crashed.name, stopped.name}
        soon(site, lambda: all(one.job not in names for one in site.watcher.launches.all.values()))
        with site.open() as page:
            rows = [part(page, "Jobs").locator("li", has_text=j.name) for j in (crashed, stopped)]
            expect(rows[0]).to_be_visible()
            site.stop()
            expect(page.locator("#silence")).to_contain_text("orch up starts it")
            expect(page.locator("#silence")).to_be_visible()
            site.start()
            expect(page.locator("#silence")).to_be_hidden()
            page.reload()

            expect(rows[0].locator(".status")).to_have_text("failed")
            expect(rows[0]).to_contain_text("Rank 1 was ended by SIGSEGV")
            expect(rows[1].locator(".status")).to_have_text("ended")
            rows[1].get_by_role("link").click()
            expect(part(page, "Now")).to_contain_text("It was stopped at step")
            expect(part(page, "History").locator("figure").first).to_be_visible()
            expect(page.get_by_role("button", name="Profile")).to_be_disabled()


@pytest.mark.slow
def test_two_runs_of_one_name_share_no_state_incident_or_button(site, service):
    with LightJob(env=on_port(1)) as dying, LightJob(name=dying.name, env=on_port(2)) as living:
        dead, alive = launch_of(site, dying), launch_of(site, living)
        with site.open(f"?match={dying.name}") as page:
            rows = [part(page, "Jobs").locator("li", has_text=one.run.id) for one in (dead, alive)]
            profile, state = (
                page.get_by_role("button", name="Profile"),
                page.locator(".now .status"),
            )
            rows[0].get_by_role("link").click()
            expect(profile).to_be_enabled()

            watch_it_crash(site, dying, dead)

            expect(state).to_have_text("failed")
            expect(profile).to_be_disabled()
            expect(page.locator(".heading").first).to_contain_text(f"run {dead.run.id}")
            other = part(page, "Other runs").locator("li")
            expect(other.locator(".status")).to_have_text("stepping")

            other.get_by_role("link").click()
            expect(state).to_have_text("stepping")
            expect(part(page, "Now")).not_to_contain_text("SIGSEGV")
            expect(part(page, "Incidents")).to_contain_text("This run has none.")
            expect(other.locator(".status")).to_have_text("failed")
            page.get_by_label("Profile for").select_option(label="15 min, metrics only")
            profile.click()
            expect(page.locator(".running")).to_contain_text(f"run {alive.run.id}")

            page.get_by_role("link", name="Jobs").click()
            expect(rows[0]).to_contain_text("SIGSEGV")
            expect(rows[1].locator(".status")).to_have_text("stepping")
            expect(rows[1]).not_to_contain_text("SIGSEGV")


@pytest.mark.slow
def test_a_restart_with_the_same_run_id_is_another_run_and_shows_as_running(site):
    with LightJob(env=on_port(3)) as first:
        ended = launch_of(site, first)
    soon(site, lambda: ended.name not in site.watcher.launches.all)
    with LightJob(name=first.name, env=on_port(3)) as second:
        assert launch_of(site, second).run.id == ended.run.id
        with site.open(f"job?job={first.name}&scope={ended.run.scope}&run={ended.name}") as page:
            expect(part(page, "Other runs").locator(".status")).to_have_text("stepping")
            expect(part(page, "History").locator("figure").first).to_be_visible()
            expect(page.locator(".now .status")).not_to_have_text("stepping")
            expect(page.get_by_role("button", name="Profile")).to_be_disabled()

            part(page, "Now").get_by_role("link", name=f"run {ended.run.id}").click()

            expect(page.locator(".now .status")).to_have_text("stepping")
            expect(page.get_by_role("button", name="Profile")).to_be_enabled()


def test_a_run_from_before_many_restarts_still_has_its_page(site, service):
    run = SimulatedRun(ranks=1).advance(10)
    first, *_ = (
        store_launch(service, "loop", run, started_ns=START_NS + n * 3600 * 10**9, exit_code=code)
        for n, code in enumerate([-11] + [0] * 24)
    )
    with site.open(f"job?job=loop&scope={SCOPE}&run={first}") as page:
        expect(page.locator(".now .status")).to_have_text("failed")
        expect(part(page, "Other runs").locator("li")).to_have_count(20)
        page.get_by_role("link", name="Older runs").click()
        expect(page.locator("li .status")).to_have_text(["ended"] * 4 + ["failed"])


def test_a_job_that_is_still_importing_is_starting_and_then_steps(site):
    name = f"late-{secrets.token_hex(4)}"
    script = "input(); import orch_agent, time\nwhile True: orch_agent.step(); time.sleep(0.02)"
    env = os.environ | {"ORCH_JOB": name, "RANK": "0", "WORLD_SIZE": "1"}
    process = subprocess.Popen([sys.executable, "-c", script], env=env, stdin=subprocess.PIPE)
    try:
        with site.open(f"?match={name}") as page:
            expect(page.locator("li .status")).to_have_text("starting")
            page.get_by_role("link", name=name).click()
            expect(part(page, "Now")).to_contain_text("once it has imported torch")
            expect(part(page, "History")).to_contain_text("No step of this run is on record.")
            expect(page.locator("#view")).not_to_contain_text("no agent")

            process.stdin.write(b"\n")
            process.stdin.close()

            expect(page.locator(".now .status")).to_have_text("stepping")
            expect(part(page, "History").locator(".card")).to_be_visible()
    finally:
        end_tree(process)


def test_roles_are_in_a_jobs_row_and_on_its_page(site):
    roles = "learner", "rollout", "rollout"
    with (
        LightJob(3, env=lambda rank: {"ORCH_ROLE": roles[rank]}) as job,
        site.open(f"?match={job.name}") as page,
    ):
        expect(page.locator("li")).to_contain_text("1 learner + 2 rollout")
        poll_now(page)
        expect(page.locator(".spark path")).to_have_count(1)
        page.get_by_role("link", name=job.name).click()
        expect(part(page, "History")).to_contain_text("learner 0, rollout 1-2")


@pytest.mark.slow
def test_a_server_with_no_requests_is_idle(site, tmp_path):
    job = server(tmp_path, "flooded")
    try:
        with site.open(f"?match={job.name}") as page:
            expect(page.locator("li")).to_contain_text("1 inference")
            expect(page.locator("li .status")).to_have_text("serving")
            (tmp_path / "idle").touch()
            expect(page.locator("li .status")).to_have_text("idle")
            expect(page.locator("li")).not_to_contain_text("ms a step")
    finally:
        job.end()
