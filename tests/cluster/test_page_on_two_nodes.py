"""The live page of a cluster, in a browser that runs inside the cluster's network."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, live_page, part
from tests.support.hosts import HEAD_IP, can_make_hosts
from tests.support.service import LightJob
from tests.support.spread import spread_cluster

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root")
def test_a_job_on_several_nodes_is_profiled_into_s3(tmp_path):
    with (
        spread_cluster(tmp_path, 2) as cluster,
        LightJob(4, prefixes=[host.prefix for host in cluster.hosts]) as job,
        chromium(HEAD_IP) as browser,
        live_page(browser, cluster.head.facts["address"], cluster.head.token) as page,
    ):
        row = part(page, "Jobs").locator("li", has_text=job.name)
        expect(row).to_contain_text("4 ranks on 2 nodes")
        row.get_by_role("link").click()
        page.get_by_label("Profile for").select_option(label="15 min, metrics only")
        page.get_by_role("button", name="Profile").click()
        lines = page.locator(".running figure", has_text="CPU").locator("path")
        expect(lines).to_have_count(2)
        page.get_by_label("Node").select_option(cluster.hosts[1].name)
        expect(lines).to_have_count(1)
        page.get_by_role("button", name="Stop", exact=True).click()
        part(page, "Sessions").locator(".what").get_by_role("link").click()
        expect(page.frame_locator("iframe").locator("#coverage")).to_contain_text("0-3 (4 of 4)")
